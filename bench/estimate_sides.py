"""The two sides of `estimate.py`. Each turns a step's examples into a function that takes that step."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import peer_attention
from frictive.config import Settings
from frictive.data.example import Example
from frictive.methods import Method
from frictive.models import loading, lora
from frictive.models.layers import liger
from frictive.models.size import Size
from frictive.parallel import deepspeed_config, plan, planner
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.engine import Engine
from frictive.parallel.sharding import Root
from frictive.trainer.balance import BalanceLoss
from frictive.trainer.loop import Loop, Step
from frictive.trainer.policy import Policy
from frictive.tree.batch import on_device, tree_size
from frictive.tree.probe import probe
from frictive.tree.scores import sequences_of
from frictive.tree.scoring import Head, ModelScorer, language_model
from shapes import config_of
from simulated_gpu import dry_run
from simulated_gpu.placement import CUDA, memory


@dataclass(frozen=True)
class Setup:
    config: Any
    method: Method
    settings: Settings
    gpus: int


def in_new_process(function: Callable, *arguments: Any) -> Any:
    """Each side needs one, since Liger changes the classes of `transformers` and DeepSpeed keeps its process group."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def join_fake_group(gpus: int) -> None:
    """This process becomes the first of that many ranks. The others do not exist."""
    os.environ["LOCAL_RANK"] = "0"
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)


def _model(setup: Setup, **options: Any) -> nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(setup.config, dtype=torch.bfloat16, **options)
        model = lora.add(model, setup.settings, scalar_head=False) if setup.settings.lora_r else model
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model.to_empty(device=CUDA)


def scorer_for(config: Any) -> ModelScorer:
    """What the probe would find. It needs values, so a hybrid's mixers are found in a small model of its family."""
    if not config.model_type.startswith("qwen3_5"):
        return ModelScorer("tree", Head(1.0, None))
    return probe(AutoModelForCausalLM.from_config(config_of("qwen3.5-toy", layers=4)), 100, torch.device("cpu"))


class Frictive:
    """The product's own plan, engine and loop, put together as a run does it. Only the probe is left out."""

    def __init__(self, setup: Setup, steps: list[list[Example]]) -> None:
        ds, size = deepspeed_config.read(None), Size.of(setup.config, setup.settings)
        largest_row = max(tree_size(sequences_of([example])) for step in steps for example in step)
        blank = plan.Plan(size, plan.Machine(setup.gpus, memory.capacity), ds, itemsize=2)
        self.plan = planner.choose(blank, largest_row, largest_row * len(steps[0]), None, None)
        shape = {"ranks": setup.gpus, "hidden": size.hidden, "device": "cuda"}
        ds = deepspeed_config.complete(ds, setup.settings, replicated=self.plan.replicated, steps=len(steps), **shape)
        with dry_run.without_values():
            model = _model(setup).eval()
            loading.checkpoint_layers(model, self.plan.checkpointed_layers)
            root = Root(model, torch.bfloat16, ds, replicated=self.plan.replicated)
            engine = Engine(root, ds, setup.settings, len(steps))
        for patch in liger.patches(language_model(model).get_decoder(), CUDA):
            patch.apply()
        scorer = replace(scorer_for(setup.config), planned_tokens=self.plan.max_tokens)
        balance = BalanceLoss(0.001, setup.config.num_experts_per_tok) if size.router_logits else None
        policy = Policy(engine, scorer, self.plan.max_tokens, balance)
        self._loop = Loop(setup.method.objective, engine, policy, feed=None, meter=None)

    def prepare(self, examples: list[Example]) -> tuple[Callable[[], Any], int]:
        """The step, and its number of micro-batches. A run prepares them while the step before is on the GPU."""
        loop = self._loop
        batches = loop.policy.split(examples, lambda sequence: np.zeros(sequence.scored_count, np.float32))
        return lambda: (loop.forward_backward(Step(batches, len(examples)), learn=True), loop.engine.step()), len(
            batches
        )


class Peer:
    """A plain `transformers` model with Liger's layers, on padding-free batches, with a head on scored tokens only.

    The head is Liger's for SFT and TRL's for pairs. LoRA is PEFT's in bf16, with fused AdamW and no DeepSpeed. All
    weights train under ZeRO-2, the fastest stage that fits. The reference's log-probabilities are precomputed.
    """

    def __init__(self, setup: Setup, max_tokens: int) -> None:
        self._setup, self._max_tokens = setup, max_tokens
        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
        with dry_run.without_values():
            model = _model(setup, attn_implementation=peer_attention.NAME).train()
            self._model, self._engine = language_model(model), None
            self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._optimizer = torch.optim.AdamW(self._trained, fused=True)
            if setup.gpus > 1:
                self._engine = _zero2(_Call(model), self._optimizer)

    def prepare(self, examples: list[Example]) -> tuple[Callable[[], Any], int]:
        groups: list[list[Example]] = []
        for example in sorted(examples, key=_length, reverse=True):  # first fit, so that there are few
            group = next((g for g in groups if sum(map(_length, [*g, example])) <= self._max_tokens), None)
            groups.append([example]) if group is None else group.append(example)
        return partial(self._step, [_flatten(group) for group in groups]), len(groups)

    def _step(self, batches: list[dict[str, Any]]) -> None:
        for batch in batches:
            if self._engine:
                self._engine.backward(self._engine(partial(self._loss, **batch)))
            else:
                self._loss(**batch).backward()
        if self._engine:
            self._engine.step()
        else:
            norm = nn.utils.clip_grad_norm_(self._trained, 1.0, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            norm.item()  # for the log

    def _loss(self, inputs: dict[str, Any], scored: Tensor, targets: Tensor, signs: Tensor, owners: Tensor) -> Tensor:
        hidden = self._model.model(**inputs, use_cache=False).last_hidden_state[0].index_select(0, scored)
        weight = self._model.lm_head.weight
        if not self._setup.method.uses_reference:
            return liger_fused_linear_cross_entropy(hidden, weight, targets, chunk_mem_const=16)  # in few, large chunks
        logprobs = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, ())[0]
        margins = logprobs.new_zeros(self._setup.settings.batch_size).index_add(0, owners, signs * logprobs)
        return -nn.functional.logsigmoid(margins).mean()


class _Call(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


def _zero2(model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    config = {
        "zero_optimization": {"stage": 2},
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _length(example: Example) -> int:
    return sum(len(sequence.tokens) - 1 for sequence in example.sequences.values())


def _flatten(examples: list[Example]) -> dict[str, Any]:
    """All sequences end to end, each without its last token, which is predicted and never read."""
    named = [(row, name, sequence) for row, e in enumerate(examples) for name, sequence in e.sequences.items()]
    lengths = [len(sequence.tokens) - 1 for *_, sequence in named]

    def joined(column: Callable[[int, str, Any], Any], dtype: type = np.int64) -> Tensor:
        return on_device(np.concatenate([column(*entry) for entry in named]).astype(dtype), CUDA)

    offsets = on_device(np.array([0, *accumulate(lengths)], np.int32), CUDA)
    scored = np.flatnonzero(np.concatenate([sequence.scored[1:] for *_, sequence in named]))
    return {
        "inputs": {
            "input_ids": joined(lambda _, __, sequence: sequence.tokens[:-1])[None],
            "position_ids": joined(lambda _, __, sequence: np.arange(len(sequence.tokens) - 1))[None],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
        },
        "scored": on_device(scored, CUDA),
        "targets": joined(lambda _, __, sequence: sequence.tokens[sequence.scored]),
        "signs": joined(lambda _, name, s: np.full(s.scored_count, 1 if "chosen" in name else -1), np.float32),
        "owners": joined(lambda row, _, sequence: np.full(sequence.scored_count, row)),
    }
