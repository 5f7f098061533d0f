"""The one scoring path: passes in, the log-probability of each scored token out."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from frictive.tree.batch import Layout, Pass
from frictive.tree.interface import replaced, tree_attention
from frictive_kernels.head import MAX_MEMORY, head_logprobs


@dataclass(frozen=True)
class Head:
    """What a model does to its linear head's output: cap(scale · logits)."""

    scale: float
    softcap: float | None


@dataclass(frozen=True)
class Scorer:
    """How one model is scored. `frictive.tree.probe` finds that out."""

    layout: Layout
    head: Head | None  # None: the model's own logits, as its head is more than we can fuse
    why_unshared: str = ""
    head_memory: int = MAX_MEMORY

    def __call__(self, model: nn.Module, passes: list[Pass]) -> Tensor:
        """fp32 [scored tokens], sequence after sequence. `model` may be wrapped, by PEFT or DDP for example."""
        return torch.cat([self._score(model, one)[one.order] for one in passes])

    def _score(self, model: nn.Module, one: Pass) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": one.input_ids, "attention_mask": one.attention_mask, "use_cache": False}
        if one.runs is not None:
            inputs |= {"position_ids": one.depths, "runs": one.runs}
        with nullcontext() if one.runs is None else tree_attention(language_model(model)):
            if (head := self.head) is None:
                logits = model(**inputs).logits.flatten(0, 1)[one.places]
                return logits.log_softmax(-1, dtype=torch.float32)[one.rows, one.words]
            linear = language_model(model).get_output_embeddings()

            def fused(hidden: Tensor) -> Tensor:
                return head_logprobs(
                    hidden.flatten(0, 1).index_select(0, one.places),
                    linear.weight,
                    one.words,
                    one.rows,
                    bias=linear.bias,
                    scale=head.scale,
                    softcap=head.softcap,
                    max_memory=self.head_memory,
                )[0]

            return _through_head(model, inputs, fused)


def language_model(model: nn.Module) -> Any:
    """The `transformers` model inside any wrappers."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise TypeError(f"expected a transformers causal language model, got {type(model).__name__}")


def _through_head(model: nn.Module, inputs: dict[str, Any], forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Calls the model with `forward` as its head's forward, and returns that result untouched by what follows.

    Every module is still entered and left as usual, so ZeRO-3 and FSDP gather the head's weight, and the hooks
    that they hang on outputs lie on the gradient's path.
    """
    inner, results = language_model(model), []
    head = inner.get_output_embeddings()

    def set_aside(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        results.append(output)
        return output.new_zeros(1, 1, 1)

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
