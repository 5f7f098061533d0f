"""Liger's kernels for a model's RMSNorms, RoPE and gated MLPs, on CUDA.

Liger's own patching changes the classes of `transformers` for the whole process, so the kernels are put into this one
model's modules here. Families differ in small ways, such as a norm that scales by 1 + weight. So each kind of module
gets the first variant of a kernel that reproduces its own output on random inputs, and stays plain if none does.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from liger_kernel import ops
from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
from torch import Tensor, nn

from frictive.models import private_names
from frictive.overrides import replaced

PARTS = ("RMSNorm", "RoPE", "gated MLP")
SIZE = 16  # of the random inputs' last dimension
RandomTensor = Callable[..., Tensor]  # a shape in, a random fp32 tensor out


@dataclass(frozen=True)
class Patch:
    """`module.method` becomes `function`, which takes the module first."""

    part: str  # one of PARTS
    module: nn.Module
    function: Callable
    method: str = "forward"

    def apply(self) -> None:
        setattr(self.module, self.method, partial(self.function, self.module))

    def undo(self) -> None:
        delattr(self.module, self.method)


def supports(family: str) -> bool:
    """`family` is the `model_type` of the language model's config."""
    return family in MODEL_TYPE_TO_APPLY_LIGER_FN


@torch.no_grad()
def patches(decoder: nn.Module, device: torch.device) -> list[Patch]:
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    # Trying a variant waits for the device, so modules of one class with the same settings are tried once.
    known: dict[tuple, Patch | None] = {}
    found = []
    for module in decoder.modules():
        settings = sorted((name, value) for name, value in vars(module).items() if isinstance(value, float | bool))
        key = (type(module), *settings, *(type(child) for child in module.children()))
        if key not in known:
            known[key] = next(_matching_variants(module, sample), None)
        if patch := known[key]:
            found.append(Patch(patch.part, module, patch.function, patch.method))
    return found


def _matching_variants(module: nn.Module, sample: RandomTensor) -> Iterator[Patch]:
    name = type(module).__name__
    if name.endswith("RMSNorm"):
        return _norm_variants(module, sample)
    if name.endswith("Attention"):
        return _rope_variants(module, sample)
    if name.endswith("MLP"):
        return _mlp_variants(module, sample)
    return _expert_variants(module, sample) if hasattr(module, private_names.expert_gate_name()) else iter(())


def _agree(own: Callable, fused: Callable, *inputs: Tensor) -> bool:
    try:
        expected = own(*inputs)
    except (TypeError, RuntimeError):  # the model's code takes other arguments or shapes than this variant
        return False
    outputs = fused(*(tensor.clone() for tensor in inputs))  # some kernels work in place
    pairs = zip(outputs, expected, strict=True) if isinstance(expected, tuple) else [(outputs, expected)]
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in pairs)


def _norm_variants(norm: Any, sample: RandomTensor) -> Iterator[Patch]:
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not isinstance(eps, float):
        return
    for offset in (0.0, 1.0):
        function = partial(_rms_norm, eps=eps, offset=offset)
        with replaced(norm, "weight", sample(SIZE) if getattr(norm, "weight", None) is not None else None):
            agrees = _agree(norm.forward, partial(function, norm), sample(1, 2, SIZE) * eps**0.5)  # so that eps counts
        if agrees:
            yield Patch("RMSNorm", norm, function)


def _rms_norm(norm: Any, hidden: Tensor, *, eps: float, offset: float) -> Tensor:
    if hidden.dim() == 4 and not hidden.is_contiguous() and hidden.transpose(1, 2).is_contiguous():
        # Gemma normalises queries and keys with the heads first. Liger would copy them into that order, and back.
        return _rms_norm(norm, hidden.transpose(1, 2), eps=eps, offset=offset).transpose(1, 2)
    # The "gemma" mode computes in fp32 throughout. The gradient is not written in place, as a residual may share it.
    return ops.LigerRMSNormFunction.apply(hidden, getattr(norm, "weight", None), eps, offset, "gemma", False)


def _rope_variants(attention: nn.Module, sample: RandomTensor) -> Iterator[Patch]:
    """Attention calls a function of its file. It gets a copy of its `forward` in which that name means Liger's."""
    forward = inspect.unwrap(type(attention).forward)
    query = sample(1, 4, 3, SIZE)
    key = sample(1, 2, 3, SIZE)
    angles = sample(1, 3, SIZE // 2)
    doubled = torch.cat([angles, angles], dim=-1)
    variants: list[tuple[str, Callable, tuple[Tensor, ...]]] = [
        ("apply_rotary_pos_emb", _rope, (query, key, doubled.cos(), doubled.sin())),
        ("apply_rotary_pos_emb", partial(_rope, halved=True), (query, key, angles.cos(), angles.sin())),
        ("apply_rotary_emb", _complex_rope, (query.transpose(1, 2), key.transpose(1, 2), torch.exp(1j * angles))),
    ]
    for name, function, inputs in variants:
        if name in forward.__code__.co_names and _agree(forward.__globals__[name], function, *inputs):
            scope = forward.__globals__ | {name: function}
            copy = FunctionType(forward.__code__, scope, argdefs=forward.__defaults__, closure=forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            yield Patch("RoPE", attention, copy)


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, halved: bool = False) -> tuple[Tensor, Tensor]:
    """[B, heads, T, D]. `cos` and `sin` hold each angle twice, or once if they are `halved`, as in gpt-oss."""
    batch = len(query)
    if batch > 1:  # Liger would compile a kernel for each batch size, so they become one sequence
        heads = (tensor.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for tensor in (query, key))
        angles = (tensor.expand(batch, -1, -1).flatten(0, 1)[None] for tensor in (cos, sin))
        query, key = (tensor[0].unflatten(1, (batch, -1)) for tensor in _rope(*heads, *angles, halved=halved))
        return query.transpose(0, 1), key.transpose(0, 1)
    return ops.LigerRopeFunction.apply(query, key, cos, sin, None, 1, query.shape[-1] if halved else None)


def _complex_rope(query: Tensor, key: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's: [B, T, heads, D], and complex [B or 1, T, D / 2]. Liger's kernel takes one row of positions."""
    rotations = rotations.expand(len(query), -1, -1).flatten(0, 1)
    outputs = ops.LigerLlama4RopeFunction.apply(query.flatten(0, 1)[None], key.flatten(0, 1)[None], rotations)
    return outputs[0].view(query.shape), outputs[1].view(key.shape)


def _mlp_variants(mlp: nn.Module, sample: RandomTensor) -> Iterator[Patch]:
    gate_up = 10 * sample(1, 2, 2 * SIZE)  # large enough to show a clamp
    gate, up = gate_up.chunk(2, dim=-1)
    mocks = {
        "gate_up_proj": lambda _: gate_up.clone(),
        "gate_proj": lambda _: gate.clone(),
        "up_proj": lambda _: up.clone(),
        "down_proj": lambda hidden: hidden,
    }
    projections = {name for name, child in mlp.named_children() if any(True for _ in child.parameters())}
    functions = {
        frozenset({"gate_proj", "up_proj", "down_proj"}): [_swiglu_mlp, _geglu_mlp],
        frozenset({"gate_up_proj", "down_proj"}): [_packed_swiglu_mlp],
    }
    for function in functions.get(frozenset(projections), []):
        with ExitStack() as stack:
            for name in projections:
                stack.enter_context(replaced(mlp, name, mocks[name]))
            agrees = _agree(mlp.forward, partial(function, mlp), gate)
        if agrees:
            yield Patch("gated MLP", mlp, function)


def _swiglu_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    gate_multiplier = getattr(mlp, "gate_multiplier", 1.0)  # Falcon-H1 has these two
    down_multiplier = getattr(mlp, "down_multiplier", 1.0)
    output = mlp.down_proj(ops.LigerSiLUMulFunction.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden), gate_multiplier))
    return output if down_multiplier == 1 else output * down_multiplier


def _geglu_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(ops.LigerGELUMulFunction.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _packed_swiglu_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(_packed_swiglu(mlp, mlp.gate_up_proj(hidden)))


def _packed_swiglu(_: nn.Module, gate_up: Tensor) -> Tensor:
    output = ops.LigerFusedGateUpSiLUMulFunction.apply(gate_up.flatten(0, -2), False)  # its backward needs a matrix
    return output.unflatten(0, gate_up.shape[:-1])


def _expert_variants(experts: Any, sample: RandomTensor) -> Iterator[Patch]:
    """The experts' matmuls stay grouped ones. Only the gate between them is replaced."""
    gate = private_names.expert_gate_name()
    if _agree(getattr(experts, gate), partial(_packed_swiglu, experts), 10 * sample(2, 2 * SIZE)):
        yield Patch("gated MLP", experts, _packed_swiglu, gate)
