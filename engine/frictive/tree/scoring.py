"""The one scoring path: passes in, the log-probability of each scored token out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frictive.tree.attention import attend
from frictive.tree.audit import audited_attend, audited_head_logprobs
from frictive.tree.batch import Layout, PackedBatch
from frictive.tree.patches import CHECKPOINTERS, replaced, tree_attention
from frictive_kernels.gather import gather_rows
from frictive_kernels.head import head_logprobs

Columns = tuple[Tensor, ...]  # each [M]


@dataclass(frozen=True)
class Head:
    """What a model does to its linear head's output: cap(scale · logits)."""

    scale: float
    softcap: float | None


@dataclass(frozen=True)
class ModelScorer:
    """How one model is scored. `frictive.tree.probe` finds that out."""

    layout: Layout
    head: Head | None  # None: the model's own head, as it is more than we can fuse, or a reward model's
    why_unshared: str = ""
    temperature: float = 1.0
    entropy: bool = False
    values: bool = False  # from the model's `value_head`
    audited: bool = False  # checks our kernels against their formulas, which is slow

    def __call__(self, model: nn.Module, packed_batches: list[PackedBatch]) -> Columns:
        """The log-probabilities, then entropies and values if asked for: fp32 [scored tokens], sequence after sequence.

        A reward model gives, for a scored token, its reward for all that comes before.
        `model` may be wrapped, by PEFT or DDP for example.
        """
        parts = ([column[one.sequence_order] for column in self._score(model, one)] for one in packed_batches)
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _score(self, model: nn.Module, one: PackedBatch) -> Columns:
        if not self.values:
            return self._logprobs(model, one)
        inner, values = language_model(model), []

        def estimate(_: nn.Module, hidden: tuple[Tensor]) -> None:
            values.append(
                _take(inner.value_head(hidden[0].flatten(0, 1)[one.logits_to_keep]).flatten(), one.hidden_index)
            )

        with head_of(inner).register_forward_pre_hook(estimate):
            return *self._logprobs(model, one), *values

    def _logprobs(self, model: nn.Module, one: PackedBatch) -> Columns:
        inner = language_model(model)
        linear, head = head_of(inner), self.head
        inputs: dict[str, Any] = {"input_ids": one.input_ids, "attention_mask": one.attention_mask, "use_cache": False}
        if one.metadata is not None:
            inputs |= {
                "position_ids": one.depths,
                "attend": partial(audited_attend if self.audited else attend, metadata=one.metadata),
            }

        def fused(hidden: Tensor) -> Columns:
            assert head
            logprobs, entropy = (audited_head_logprobs if self.audited else head_logprobs)(
                hidden.flatten(0, 1).index_select(0, one.logits_to_keep),
                linear.weight,
                one.target_ids,
                one.hidden_index,
                bias=linear.bias,
                scale=head.scale,
                softcap=head.softcap,
                temperature=self.temperature,
                entropy=self.entropy,
            )
            return (logprobs, _take(entropy, one.hidden_index)) if self.entropy else (logprobs,)

        with ExitStack() as stack:
            if one.metadata is not None:
                stack.enter_context(tree_attention(inner))
                if mlp := _last_mlp(inner):
                    stack.enter_context(replaced(mlp, "forward", partial(_on_places, mlp.forward, one.logits_to_keep)))
            if is_reward_model(inner):
                reward = linear.forward
                return _through_head(
                    model, inputs, lambda x: (_take(reward(x).flatten()[one.logits_to_keep], one.hidden_index),)
                )
            if head:
                return _through_head(model, inputs, fused)
            logits = model(**inputs).logits.flatten(0, 1)[one.logits_to_keep].float() / self.temperature
        logprobs = logits.log_softmax(-1)[one.hidden_index, one.target_ids]
        return (
            (logprobs, _take(torch.special.entr(logits.softmax(-1)).sum(-1), one.hidden_index))
            if self.entropy
            else (logprobs,)
        )


def language_model(model: nn.Module) -> Any:
    """The `transformers` model inside any wrappers."""
    for module in model.modules():
        adapter: Any = module.active_peft_config if hasattr(type(module), "active_peft_config") else None
        if adapter and adapter.is_prompt_learning:
            raise ValueError("prompt and prefix tuning add tokens that the tree does not hold")
        if getattr(adapter, "alora_invocation_tokens", None):
            raise ValueError("activated LoRA depends on a row's later tokens, so rows cannot share their earlier ones")
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise TypeError(f"expected a transformers causal language model, got {type(model).__name__}")


def is_reward_model(inner: Any) -> bool:
    return hasattr(inner, "score")


def head_of(inner: Any) -> Any:
    return inner.score if is_reward_model(inner) else inner.get_output_embeddings()


def _last_mlp(inner: Any) -> Any:
    """Nothing reads what it gives for an unscored token. Not in a layer that is to be recomputed without us."""
    layers = getattr(inner.get_decoder(), "layers", None)
    if not layers or any(name in vars(module) for module in layers[-1].modules() for name in CHECKPOINTERS):
        return None
    return mlp if hasattr(mlp := getattr(layers[-1], "mlp", None), "down_proj") else None


def _on_places(forward: Callable[[Tensor], Tensor], logits_to_keep: Tensor, hidden: Tensor) -> Tensor:
    """[1, nodes, H] -> [1, nodes, H], with zeros elsewhere."""
    outputs = forward(hidden.index_select(1, logits_to_keep))
    return outputs.new_zeros(hidden.shape).index_copy(1, logits_to_keep, outputs)


def _take(values: Tensor, hidden_index: Tensor) -> Tensor:
    return gather_rows(values.float()[:, None], hidden_index)[:, 0]


def _through_head(model: nn.Module, inputs: dict[str, Any], forward: Callable[[Tensor], Columns]) -> Columns:
    """Calls the model with `forward` as its head's forward, and returns that result untouched by what follows.

    Every module is still entered and left as usual, so ZeRO-3 and FSDP gather the head's weight, and the hooks
    that they hang on outputs lie on the gradient's path.
    """
    inner, results = language_model(model), []
    head = head_of(inner)

    def set_aside(module: nn.Module, args: tuple, output: Columns) -> Tensor:
        results.append(output)
        return output[0].new_zeros(*inputs["input_ids"].shape, 1)

    def hand_back(*args: Any, **kwargs: Any) -> Any:
        output = whole(*args, **kwargs)
        output.logits = results.pop()
        return output

    whole = inner.forward
    with (
        replaced(head, "forward", forward),
        head.register_forward_hook(set_aside),
        replaced(inner, "forward", hand_back),
    ):
        return model(**inputs).logits
