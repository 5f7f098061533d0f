"""TRL's side of a race: the script that one of its users would write, at its fastest. `race.py` starts it."""

# ruff: noqa: E402
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from frictive.cli import collect_rarely, use_expandable_segments

# As our commands do, before the slow imports.
collect_rarely()
use_expandable_segments()
os.environ["USE_HUB_KERNELS"] = "NO"  # they would be downloaded; Liger's take their place

import torch
import trl
import tyro
from datasets import Dataset, load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

import local_vllm
import machine
import online
import peer_attention
import peer_episodes
from frictive import allocator, distributed
from frictive.inference.requests import NO_THINKING
from frictive.integrations.trl import TreeDPOTrainer
from frictive.tree.attention.cuda import FLASH_ATTN

ON_GPU = machine.DEVICE.type == "cuda"
KINDS = {"sft": "SFT", "reward": "Reward", "kto": "KTO", "simpo": "CPO", "orpo": "ORPO"}


@dataclass(frozen=True)
class Run:
    method: str
    model: str
    data: str
    output_dir: Path
    cache_dir: str
    batch_size: int
    max_length: int
    learning_rate: float
    lora_r: int
    micro_batch: int
    beta: float = 0.0
    max_new_tokens: int = 0  # for a method that samples
    turns: int = 1
    vllm: bool = False
    checkpointing: bool = False
    change: Literal["none", "live-reference", "subclass", "continuous-batching", "kept-cache"] = "none"


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.sampling_seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.get_device_module(machine.DEVICE).synchronize()
        self.seconds.append(time.perf_counter() - self.began)

    def sample(self, generate: Callable, prompts: list) -> Any:
        began = time.perf_counter()
        completions = generate(prompts)  # as lists, so the device has finished
        self.sampling_seconds.append(time.perf_counter() - began)
        return completions


def fastest_arguments(folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "use_liger_kernel": ON_GPU,
        "bf16": distributed.usual_precision() == "bf16",
        "optim": "adamw_torch_fused",
        "use_cpu": machine.DEVICE.type == "cpu",
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def in_order_once_shuffled(rows: Dataset, seed: int) -> Dataset:
    """TRL's KTO always shuffles its rows once, which would undo their sorting by length."""
    shuffled = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=seed)["row"]
    return rows.select(sorted(range(len(rows)), key=list(shuffled).__getitem__))


def main(run: Run) -> None:
    half = run.lora_r and distributed.usual_precision() == "bf16"  # what trains needs fp32 masters
    loader = AutoModelForSequenceClassification if run.method == "reward" else AutoModelForCausalLM
    model = loader.from_pretrained(
        run.model, dtype=torch.bfloat16 if half else torch.float32, device_map=distributed.device()
    )
    if ON_GPU and FLASH_ATTN:
        model.set_attn_implementation("flash_attention_2")
    elif ON_GPU and not run.max_new_tokens:  # sampling pads on the left, and stays on SDPA
        model.set_attn_implementation(peer_attention.NAME)
    allocator.keep_freed_memory()
    arguments = fastest_arguments(run.output_dir) | {
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.batch_size // run.micro_batch // distributed.world_size(),
        "train_sampling_strategy": "sequential",
        "learning_rate": run.learning_rate,
        "gradient_checkpointing": run.checkpointing,
    }
    kind = "GRPO" if run.max_new_tokens else KINDS.get(run.method, "DPO")
    if kind == "GRPO":  # TRL has no PPO, so GRPO with the same KL penalty stands in for it
        arguments |= {"num_generations": online.GROUP, "max_completion_length": run.max_new_tokens, "beta": run.beta}
        arguments |= {"shuffle_dataset": False, "chat_template_kwargs": NO_THINKING if run.method == "retas" else None}
        arguments |= {"use_transformers_continuous_batching": run.change == "continuous-batching"}
        arguments |= local_vllm.for_trl(run.max_length) if run.vllm else {}
        settings = online.options(run.method, run.max_new_tokens, run.turns)
        inputs = online.for_trl(run.method, run.model, run.data, run.max_length, settings, run.cache_dir)
        if run.turns > 1:
            keeps_cache = run.change == "kept-cache"
            inputs["rollout_func"] = partial(peer_episodes.rollout, turns=run.turns, keeps_cache=keeps_cache)
    else:
        # The rows fit. With a limit, TRL's reference cache is keyed on all its arguments, and another β misses it.
        arguments |= {"max_length": None}
        inputs = {"train_dataset": load_dataset("json", data_files=run.data, split="train", cache_dir=run.cache_dir)}
    if kind == "SFT":  # TRL's other trainers have no such batches
        arguments |= {"padding_free": ON_GPU}
    if kind == "DPO":
        arguments |= {"loss_type": ["ipo" if run.method in ("ipo", "faaf") else "sigmoid"]}
    if kind in ("DPO", "KTO"):
        arguments |= {"precompute_ref_log_probs": run.change != "live-reference", "beta": run.beta}
    if kind == "KTO":
        inputs["train_dataset"] = in_order_once_shuffled(inputs["train_dataset"], trl.KTOConfig.seed)
    if kind == "CPO":
        arguments |= {"loss_type": "simpo", "cpo_alpha": 0}
    home = trl
    if kind in ("CPO", "ORPO"):
        arguments |= {"beta": run.beta}
        inputs["processing_class"] = AutoTokenizer.from_pretrained(run.model)
        home = import_module(f"trl.experimental.{kind.lower()}")
        getattr(home, f"{kind}Trainer").tokenize_row = lambda *_: {}  # the rows come with their tokens
    trains = TreeDPOTrainer if run.change == "subclass" else getattr(home, f"{kind}Trainer")
    lora = {"r": run.lora_r, "lora_alpha": 2 * run.lora_r, "target_modules": "all-linear"}
    trainer = trains(
        model,
        args=getattr(home, f"{kind}Config")(**arguments),
        callbacks=[stopwatch := Stopwatch()],
        peft_config=LoraConfig(**lora, task_type="SEQ_CLS" if kind == "Reward" else None) if run.lora_r else None,
        **inputs,
    )
    if kind == "GRPO":
        trainer._generate = partial(stopwatch.sample, trainer._generate)
    trainer.train()
    trainer.save_model()
    if os.environ.get("RANK", "0") == "0":
        logs = [log for log in trainer.state.log_history if "loss" in log]
        sampling = stopwatch.sampling_seconds or [None] * len(logs)
        lines = [
            {"seconds": seconds, "loss": log["loss"], "peak_memory_bytes": distributed.peak_bytes()}
            | {"completion_length": log.get("completions/mean_length"), "sampling_seconds": sampled}
            for seconds, sampled, log in zip(stopwatch.seconds, sampling, logs, strict=True)
        ]
        (run.output_dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    try:
        main(tyro.cli(Run, description=__doc__))
    except torch.OutOfMemoryError:
        sys.exit(machine.OUT_OF_MEMORY)
