"""The one scoring path: packed batches in, the log-probability of each scored token out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frictive.tree.attention import attend
from frictive.tree.audit import audited_attend, audited_head_logprobs
from frictive.tree.batch import Layout, PackedBatch
from frictive.tree.mixers.forward import Mixers, instances, mixers_on_paths
from frictive.tree.mixers.paths import Paths
from frictive.tree.patches import head_as_logits, is_checkpointed, replaced_forward, tree_attention
from frictive_kernels.backend import matmul_fp32
from frictive_kernels.gather import gather_rows
from frictive_kernels.head import head_logprobs
from frictive_kernels.truncation import Truncation, kept_logprobs


class TokenOutputs(NamedTuple):
    """Each is fp32 [M], or None if the scorer was not asked for it. As a tuple, ZeRO-3's hooks can look into it."""

    logprobs: Tensor
    entropy: Tensor | None = None
    kept_logprobs: Tensor | None = None  # normalised over the tokens that top-p and top-k keep
    values: Tensor | None = None

    def select(self, index: Tensor | slice) -> "TokenOutputs":
        return TokenOutputs._make(None if output is None else output[index] for output in self)

    @classmethod
    def joined(cls, parts: list["TokenOutputs"]) -> "TokenOutputs":
        return cls._make(None if outputs[0] is None else torch.cat(outputs) for outputs in zip(*parts, strict=True))


@dataclass(frozen=True)
class Head:
    """What a model does to its linear head's output: cap(scale · logits)."""

    scale: float
    softcap: float | None

    def transformed(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits * self.scale / self.softcap) * self.softcap if self.softcap else logits * self.scale


@dataclass(frozen=True)
class ModelScorer:
    """How one model is scored. `frictive.tree.probe` finds that out."""

    layout: Layout
    head: Head | None  # None: the model's own head, as it is more than we can fuse, or a reward model's
    why_unshared: str = ""
    temperature: float = 1.0
    entropy: bool = False
    truncation: Truncation | None = None  # the sampler's, which decides the kept tokens
    values: bool = False  # from the model's `value_head`
    audited: bool = False  # checks our kernels against their formulas, which is slow
    mixers: Mixers = field(default_factory=dict)  # recurrent and convolutional modules, which run on the tree's paths
    planned_tokens: int = 0  # the size of tree that memory is planned for, if there is a plan

    def __call__(self, model: nn.Module, packed_batches: list[PackedBatch]) -> TokenOutputs:
        """The outputs for the scored tokens, sequence after sequence.

        A reward model gives, for a scored token, its reward for all that comes before.
        `model` may be wrapped, by PEFT or DDP for example.
        """
        return TokenOutputs.joined([self._score(model, batch) for batch in packed_batches])

    def _score(self, model: nn.Module, batch: PackedBatch) -> TokenOutputs:
        inner = language_model(model)
        values: list[Tensor] = []

        def estimate_values(_: nn.Module, head_inputs: tuple[Tensor]) -> None:
            hidden = head_inputs[0].flatten(0, 1)[batch.logits_to_keep]
            values.append(_per_target(inner.value_head(hidden).flatten(), batch))

        with ExitStack() as stack:
            if self.values:
                stack.enter_context(head_of(inner).register_forward_pre_hook(estimate_values))
            if batch.metadata is not None:
                stack.enter_context(_on_tree(inner, batch, self.mixers))
                if self.mixers:
                    paths = Paths.of(batch.metadata, self.planned_tokens)
                    stack.enter_context(mixers_on_paths(inner, self.mixers, paths))
            outputs = self._logprobs(model, inner, batch)
        return outputs._replace(values=values[0] if values else None).select(batch.sequence_order)

    def _logprobs(self, model: nn.Module, inner: Any, batch: PackedBatch) -> TokenOutputs:
        """Calls the model with one of three heads: a reward model's, the fused one, or its own."""
        linear = head_of(inner)
        inputs = self._model_inputs(batch)
        if is_reward_model(inner):
            head_forward = partial(_rewards, linear.forward, batch)
        elif self.head:
            head_forward = partial(self._fused_logprobs, linear, self.head, batch)
        else:
            return self._logprobs_from_logits(model(**inputs).logits, batch)
        with head_as_logits(inner, linear, head_forward, batch.input_ids.shape):
            return model(**inputs).logits

    def _model_inputs(self, batch: PackedBatch) -> dict[str, Any]:
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "use_cache": False}
        if batch.metadata is not None:
            inputs["position_ids"] = batch.position_ids
            inputs["attend"] = partial(audited_attend if self.audited else attend, metadata=batch.metadata)
        return inputs

    def _fused_logprobs(self, linear: nn.Linear, head: Head, batch: PackedBatch, hidden: Tensor) -> TokenOutputs:
        fused_head = audited_head_logprobs if self.audited else head_logprobs
        hidden = hidden.flatten(0, 1).index_select(0, batch.logits_to_keep)

        def logits_at(rows: Tensor) -> Tensor:
            logits = matmul_fp32(hidden[rows].to(linear.weight.dtype), linear.weight.T)
            return head.transformed(logits if linear.bias is None else logits + linear.bias) / self.temperature

        kept = self._among_kept(logits_at, linear.out_features, batch)  # first, so that its memory is free again
        logprobs, entropy = fused_head(
            hidden,
            linear.weight,
            batch.target_ids,
            batch.hidden_index,
            bias=linear.bias,
            scale=head.scale,
            softcap=head.softcap,
            temperature=self.temperature,
            entropy=self.entropy,
        )
        return TokenOutputs(logprobs, _per_target(entropy, batch) if self.entropy else None, kept)

    def _logprobs_from_logits(self, logits: Tensor, batch: PackedBatch) -> TokenOutputs:
        logits = logits.flatten(0, 1)[batch.logits_to_keep].float() / self.temperature
        logprobs = logits.log_softmax(-1)[batch.hidden_index, batch.target_ids]
        kept = self._among_kept(lambda rows: logits[rows], logits.shape[1], batch)
        entropy = _per_target(torch.special.entr(logits.softmax(-1)).sum(-1), batch) if self.entropy else None
        return TokenOutputs(logprobs, entropy, kept)

    def _among_kept(self, logits_at: Callable[[Tensor], Tensor], vocab_size: int, batch: PackedBatch) -> Tensor | None:
        if self.truncation is None:
            return None
        return kept_logprobs(logits_at, batch.hidden_index, batch.target_ids, vocab_size, self.truncation)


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


@contextmanager
def _on_tree(inner: Any, batch: PackedBatch, mixers: Mixers) -> Iterator[None]:
    """Tree attention, with the last layer's MLP run only on the nodes whose hidden states the head reads."""
    with tree_attention(inner), ExitStack() as stack:
        if (mlp := _last_mlp(inner)) and not _may_mix_last(inner.get_decoder(), mixers):
            stack.enter_context(replaced_forward(mlp, partial(_forward_only_at, batch.logits_to_keep, mlp.forward)))
        yield


def _last_mlp(inner: Any) -> Any:
    """The last layer's dense MLP. None under checkpointing, since the layer would be recomputed without the patch."""
    layers = getattr(inner.get_decoder(), "layers", None)
    if not layers or is_checkpointed(layers[-1]):
        return None
    mlp = getattr(layers[-1], "mlp", None)
    return mlp if hasattr(mlp, "down_proj") else None


def _may_mix_last(decoder: Any, mixers: Mixers) -> bool:
    """Whether a mixer could read the last MLP's output at the nodes that the head does not read."""
    ending = [decoder.layers[-1], *(child for child in decoder.children() if child is not decoder.layers)]
    return any(next(instances(module, mixers), None) for module in ending)


def _forward_only_at(nodes: Tensor, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """[1, nodes, H] -> [1, nodes, H], with zeros at the other nodes."""
    outputs = forward(hidden.index_select(1, nodes))
    return outputs.new_zeros(hidden.shape).index_copy(1, nodes, outputs)


def _rewards(score: Callable[[Tensor], Tensor], batch: PackedBatch, hidden: Tensor) -> TokenOutputs:
    return TokenOutputs(_per_target(score(hidden).flatten()[batch.logits_to_keep], batch))


def _per_target(values: Tensor, batch: PackedBatch) -> Tensor:
    """From a value for each kept hidden state to one for each target that it predicts. [R] -> fp32 [M]"""
    return gather_rows(values.float()[:, None], batch.hidden_index)[:, 0]
