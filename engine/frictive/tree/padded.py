"""The tree for another trainer's padded batch."""

import warnings
from dataclasses import replace
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from frictive.data.example import TokenSequence
from frictive.tree.batch import collate, on_device
from frictive.tree.patches import PATCH_LOCK
from frictive.tree.probe import depends_on_length, has_foreign_head, probe
from frictive.tree.scoring import ModelScorer, head_of, is_reward_model, language_model
from frictive_kernels.logprobs import UNSCORED

_probed: WeakKeyDictionary[nn.Module, dict[tuple, ModelScorer]] = WeakKeyDictionary()


def tree_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Any:
    """log p(input_ids[b, t] | the tokens before it), and 0 where unscored. [B, T] -> fp32 [B, T], with gradients.

    `labels` are as in `transformers`: not shifted, and -100 where unscored. Padding may be on either side.
    With `entropy`, each of those distributions' entropy comes second.
    """
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if is_reward_model(language_model(model)):
        raise TypeError("expected a causal language model, not a sequence classifier")
    tokens, real, scored = _checked(language_model(model), input_ids, labels, attention_mask)
    with PATCH_LOCK:
        scorer = _scorer(model, int(real.sum(1).max()), input_ids.device)
    if scorer.layout != "alone":  # what follows a row's last scored token changes nothing
        real = real & (scored[:, ::-1].cumsum(1)[:, ::-1] > 0)
    sequences = [_sequence(row[kept], mask[kept]) for row, mask, kept in zip(tokens, scored, real, strict=True)]
    scorer = replace(scorer, temperature=temperature, entropy=entropy)
    packed_batches = collate(sequences, scorer.layout, input_ids.device)
    with PATCH_LOCK:
        outputs = scorer(model, packed_batches)
    scored_index = on_device(np.flatnonzero(scored), input_ids.device)

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(scored.size).index_copy(0, scored_index, values).view(scored.shape)

    if outputs.entropy is None:
        return padded(outputs.logprobs)
    return padded(outputs.logprobs), padded(outputs.entropy)


def _checked(
    model: Any, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens, which of them are real, and which are scored."""
    attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    shapes = [list(tensor.shape) for tensor in (input_ids, labels, attention_mask)]
    if input_ids.dim() != 2 or not input_ids.numel() or shapes.count(shapes[0]) != 3:
        raise ValueError(f"input_ids, labels and attention_mask must all be [B, T], not {shapes}")
    tokens, label_ids, mask = (tensor.long().cpu().numpy() for tensor in (input_ids, labels, attention_mask))
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("attention_mask must hold only 0 and 1: a row is one sequence")
    real = mask == 1
    scored = real & (label_ids != UNSCORED) & (real.cumsum(1) > 1)
    if (label_ids != tokens)[scored].any():
        raise ValueError(f"each label must be {UNSCORED} or the input id at the same position; do not shift them")
    vocab_size = model.config.get_text_config().vocab_size
    wrong = tokens[real & ((tokens < 0) | (tokens >= vocab_size))]
    if len(wrong):
        raise IndexError(f"input_ids must be from 0 to {vocab_size - 1}, but one is {wrong[0]}")
    return tokens.astype(np.int32), real, scored


def _sequence(tokens: np.ndarray, scored: np.ndarray) -> TokenSequence:
    """A row with nothing to score still gives the model a token, since sharded ranks wait for each other's calls."""
    return TokenSequence(tokens, scored) if scored.any() else TokenSequence(np.zeros(2, np.int32), np.zeros(2, bool))


def _scorer(model: nn.Module, longest: int, device: torch.device) -> ModelScorer:
    inner = language_model(model)
    known = _probed.setdefault(inner, {})
    case = (_what_the_probe_saw(model), depends_on_length(inner.config.get_text_config(), longest))
    if case not in known:
        known[case] = probe(model, longest, device)
        if why := known[case].why_unshared:
            warnings.warn(f"tree_logprobs scores this model without sharing tokens, because {why}.", stacklevel=3)
    return known[case]


def _what_the_probe_saw(model: nn.Module) -> tuple:
    """A soft cap or a scale is a number of the config, the model or its head. If one changes, it is probed again."""
    inner = language_model(model)
    numbers = tuple(
        (name, value)
        for owner in (inner.config, inner.config.get_text_config(), inner, head_of(inner))
        for name, value in vars(owner).items()
        if isinstance(value, Real) and name != "training" and not name.startswith(("_", "ds_"))
    )
    forward = vars(inner).get("forward")  # by its id, as it refers to the model, which the cache must not keep alive
    return type(inner), type(head_of(inner)), id(forward), has_foreign_head(model), numbers
