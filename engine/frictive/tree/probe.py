"""Finds the fastest way to score a model that gives the model's own answer.

The config rules out what a short input cannot show. Then a probe compares each way with the plain one.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frictive.data.example import TokenSequence
from frictive.errors import UserError
from frictive.tree.batch import collate
from frictive.tree.interface import CannotShare
from frictive.tree.mixers.discovery import find_mixers
from frictive.tree.mixers.forward import Mixers
from frictive.tree.patches import eval_mode, forward_hooks, replaced_forward, uses_attention_interface
from frictive.tree.scoring import Head, ModelScorer, head_of, is_reward_model, language_model

# The mean difference in log-probability that rounding can explain.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}
# Packages whose hooks only move or gather weights.
LEAVE_LOGITS_ALONE = ("deepspeed.", "torch.distributed.", "accelerate.", "frictive.")
# What a model's own code raises on an input that it was not written for.
MODEL_ERRORS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError)


def probe(model: nn.Module, longest: int, device: torch.device) -> ModelScorer:
    """The scorer for sequences of up to `longest` tokens. `model` may be wrapped."""
    with torch.no_grad(), eval_mode(model):
        return _probe(model, longest, device)


@torch.no_grad()
def objection_to_change(model: nn.Module, scorer: ModelScorer, device: torch.device, change: Callable[[], None]) -> str:
    """Calls `change`, which alters the model, and says how if that moved its answer by more than rounding."""
    inner = language_model(model)
    packed_batches = collate(
        _forking_sequences(inner.config.get_text_config(), is_reward_model(inner)), scorer.layout, device
    )
    before, tolerance = _with_tolerance(inner, lambda: scorer(model, packed_batches).logprobs)
    change()
    return _moved(scorer(model, packed_batches).logprobs, before, tolerance)


def _probe(model: nn.Module, longest: int, device: torch.device) -> ModelScorer:
    inner = language_model(model)
    config = inner.config.get_text_config()
    head = _read_head(model, device)
    sequences = _forking_sequences(config, is_reward_model(inner))
    plain, tolerance = _with_tolerance(
        inner, lambda: torch.cat([_plain(model, sequence.tokens, device) for sequence in sequences])
    )

    def objection(scorer: ModelScorer) -> str:
        packed_batches = collate(sequences, scorer.layout, device)
        try:
            why = _moved(scorer(model, packed_batches).logprobs, plain, tolerance)
        except CannotShare as reason:
            return str(reason)
        except MODEL_ERRORS as error:
            if not scorer.mixers:
                raise
            replace(scorer, mixers={}, audited=True)(model, packed_batches)  # raises if our attention or head failed
            return f"its recurrent or convolutional layers fail on the tree's paths ({error!r:.200})"
        if why:
            replace(scorer, audited=True)(model, packed_batches)  # raises if the fault is ours
        return why

    if why := depends_on_length(config, longest):
        return ModelScorer("alone", head, why)
    mixers, why = _mixers(model, longest, device)
    on_tree = ModelScorer("tree", head, mixers=mixers)
    why = why or objection(on_tree) or _positions_differ(model, sequences[0].tokens, device)
    if not why:
        return on_tree
    if not objection(ModelScorer("padded", head)):
        return ModelScorer("padded", head, why)
    if is_reward_model(inner) or (_plain(model, sequences[0].tokens[:4], device) - plain[:3]).abs().mean() > tolerance:
        raise UserError(f"{type(inner).__name__} is not a causal language model: its tokens see those after them.")
    return ModelScorer("alone", None if objection(ModelScorer("alone", head)) else head, why)


def _with_tolerance(inner: Any, score: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """score(), and the rounding to expect in the precision that it ran in."""
    tolerances = [TOLERANCE.get(inner.dtype, 1e-4)]
    with inner.get_decoder().register_forward_hook(lambda _, __, output: tolerances.append(_tolerance(output[0]))):
        return score(), max(tolerances)


def _moved(logprobs: Tensor, expected: Tensor, tolerance: float) -> str:
    error = (logprobs - expected).abs().mean()
    return "" if error <= tolerance else f"a probe's log-probabilities moved by {error:.2g}"


def _positions_differ(model: nn.Module, ids: np.ndarray, device: torch.device) -> str:
    """Whether the model's own position ids are not the tree's. Exact, so that 16-bit rounding cannot hide it."""
    tokens = torch.from_numpy(ids).long().to(device)[None]
    depths = torch.arange(len(ids), device=device)[None]
    call = partial(model, input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    default = call().logits
    noise = (call().logits - default).abs().max()
    difference = (call(position_ids=depths).logits - default).abs().max()
    return "" if difference <= 4 * noise else "its positions do not count from 0"


def _tolerance(hidden: Tensor) -> float:
    """Asked from inside the model, where a wrapper's autocast or mixed precision is in force."""
    if torch.is_autocast_enabled(hidden.device.type):
        return TOLERANCE[torch.get_autocast_dtype(hidden.device.type)]
    if hidden.dtype == torch.float32 and hidden.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return TOLERANCE[torch.float16]
    return TOLERANCE.get(hidden.dtype, TOLERANCE[torch.float32])


def _plain(model: nn.Module, ids: np.ndarray, device: torch.device) -> Tensor:
    tokens = torch.from_numpy(ids).long().to(device)
    if is_reward_model(language_model(model)):
        return model(input_ids=tokens[None, :-1], use_cache=False).logits[0].float()
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[1:, None])[:, 0]


def _mixers(model: nn.Module, longest: int, device: torch.device) -> tuple[Mixers, str]:
    """The modules that must run on paths, or else why the tree cannot hold this model."""
    if not uses_attention_interface(language_model(model)):
        return {}, "its attention does not go through transformers' AttentionInterface"
    try:
        return find_mixers(model, language_model(model), longest, device), ""
    except CannotShare as reason:
        return {}, str(reason)
    except MODEL_ERRORS as error:  # none of our kernels has run
        return {}, f"it fails with an attention function other than its own ({error!r:.200})"


def depends_on_length(config: Any, longest: int) -> str:
    """Why a sequence's result would change with the others in its batch, if it would."""
    if longest > (kept := _keys_kept(config)):
        return f"it attends to the best {kept} keys, and padding can change which those are"
    return "its RoPE changes with the longest position in a batch" if _rope_switches(config, longest) else ""


def _keys_kept(config: Any) -> float:
    """By sparse attention. Among keys that score the same, `topk` chooses by the length of the batch."""
    limits = [getattr(config, name, None) for name in ("keep_window_size", "index_topk", "indexer_budget")]
    if blocks := getattr(config, "index_topk_blocks", None):
        limits.append(blocks * config.index_block_size)
    return min(filter(None, limits), default=math.inf)


def _rope_switches(config: Any, longest: int) -> bool:
    """LongRoPE switches frequencies for the whole batch once one position passes a limit."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "dynamic" and longest > config.max_position_embeddings:
            raise UserError(
                f"Sequences may be up to {config.max_position_embeddings} tokens long, not {longest}: past that, "
                "this model's dynamic RoPE makes each answer depend on the inputs before it."
            )
        if rope.get("rope_type") != "dynamic" and (rope.get("rope_type") == "longrope" or "long_mscale" in rope):
            return longest > rope.get("original_max_position_embeddings", config.max_position_embeddings)
    return False


def _forking_sequences(config: Any, last_only: bool) -> list[TokenSequence]:
    """Unequal lengths, two roots and a fork within a fork."""
    pad_token_id = getattr(config, "pad_token_id", None)
    token_ids = [token for token in range(min(config.vocab_size // 2, 5000)) if token != pad_token_id]
    trunk, left, right, twig, other = np.random.default_rng(0).choice(token_ids, size=(5, 6)).astype(np.int32)
    paths = map(np.concatenate, [(trunk, left), (trunk, right, other), (trunk, right[:3], twig), (other,)])
    return [TokenSequence(path, np.arange(len(path)) >= (len(path) - 1 if last_only else 1)) for path in paths]


def has_foreign_head(model: nn.Module) -> bool:
    """Whether other code has a hand in the logits. No probe can say what it will do in a later call."""
    inner = language_model(model)
    head = head_of(inner)
    functions = [hook for module in (head, inner, model) for hook in forward_hooks(module)]
    functions += filter(None, [vars(head).get("forward")])
    packages = (getattr(getattr(function, "func", function), "__module__", None) or "" for function in functions)
    own_tensors = [*inner.parameters(recurse=False), *inner.buffers(recurse=False)]  # such as a learnt scale
    return bool(own_tensors) or not all(package.startswith(LEAVE_LOGITS_ALONE) for package in packages)


def _read_head(model: nn.Module, device: torch.device) -> Head | None:
    """Has the head emit known logits, and reads the scale and the cap from what the model makes of them."""
    inner = language_model(model)
    linear = head_of(inner)
    if is_reward_model(inner) or not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
        return None
    if has_foreign_head(model):
        return None
    known = torch.linspace(-100, 100, linear.out_features, device=device)
    known[:2] = torch.tensor([2.0**-12, 2.0**30])  # too small for any cap to bend, and large enough to reach it

    def emit(hidden: Tensor) -> Tensor:
        return known.repeat(*hidden.shape[:-1], 1)

    with replaced_forward(linear, emit):
        seen = model(input_ids=torch.ones(1, 2, dtype=torch.long, device=device), use_cache=False).logits[0, -1].float()
    scale = seen[0].item() * 2.0**12
    ceiling = seen[1].item()
    if seen.shape != known.shape or not 0 < scale < math.inf:
        return None
    head = Head(scale, ceiling if ceiling < scale * 2.0**29 else None)
    return head if torch.allclose(seen, head.transformed(known), rtol=1e-5, atol=1e-5) else None
