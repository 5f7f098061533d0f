"""Many small parameters that DeepSpeed sees as one.

DeepSpeed spends a few kernels and over a tenth of a millisecond of Python on each parameter in each step, whatever its
size. A LoRA adapter has hundreds, and with a small batch the GPU would wait for that.

The weights that `transformers` keeps in fp32 are joined too, because most of DeepSpeed's optimisers cannot hold two
types. It sees a 16-bit parameter that only takes their gradients, and the model computes with the fp32 master weights.
"""

from dataclasses import dataclass, field

import torch
from peft import PeftModel
from torch import Tensor, nn

from frictive.parallel.spans import Span

LARGEST_MEMBER = 2**22  # elements


@dataclass(frozen=True)
class FlatParameter:
    """One parameter for the optimiser, and the model's parameters that lie in it. It may be its own only member."""

    parameter: nn.Parameter
    members: dict[str, nn.Parameter]
    shapes: list[torch.Size]
    owners: list[tuple[nn.Module, str, int]] = field(default_factory=list)  # a module, its attribute, which member

    @property
    def holds_matrices(self) -> bool:
        return len(self.shapes[0]) > 1

    @property
    def is_proxy(self) -> bool:
        """Whether the members hold fp32 values of their own."""
        return next(iter(self.members.values())).dtype != self.parameter.dtype

    def split(self, values: Tensor) -> list[Tensor]:
        """Each member's part of a tensor that is shaped like the parameter, as a view."""
        parts = values.flatten().split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def members_in(self, span: Span) -> dict[str, Span]:
        """The members that a span of the parameter covers, in order, each with the span of it that is covered."""
        covered = {}
        start = 0
        for name, shape in zip(self.members, self.shapes, strict=True):
            member = Span(start, start + shape.numel())
            if overlap := member.overlap(span):
                covered[name] = overlap.relative_to(member)
            start = member.stop
        return covered

    def update_members(self) -> None:
        """Points the members at the parameter, which must be gathered. ZeRO-3 gathers into new storage each time."""
        first = next(iter(self.members.values()))
        if not self.is_proxy and self.parameter.data_ptr() != first.data_ptr():
            for member, part in zip(self.members.values(), self.split(self.parameter.data), strict=True):
                member.data = part

    def follow(self, master: Tensor) -> None:
        """Gives a proxy's members their new values."""
        for member, part in zip(self.members.values(), self.split(master), strict=True):
            member.data.copy_(part)

    def route_gradients(self) -> None:
        """Has the modules compute with views of the parameter, so that autograd gives it their gradients."""
        views = self.split(self.parameter) if self.owners else []
        if self.is_proxy:
            with torch.enable_grad():  # a checkpointed layer of an earlier pass may yet be recomputed with these
                pairs = zip(self.members.values(), self.split(self.parameter), strict=True)
                views = [member.detach() + (view - view.detach()) for member, view in pairs]
        for module, name, index in self.owners:
            vars(module)[name] = views[index]  # it hides the member from the module's code, and from nothing else


def each_alone(model: nn.Module) -> list[FlatParameter]:
    """A `FlatParameter` for each trained parameter, with that parameter as its only member."""
    return [
        FlatParameter(parameter, {name: parameter}, [getattr(parameter, "ds_shape", parameter.shape)])
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]


def proxies(model: nn.Module, dtype: torch.dtype) -> list[FlatParameter]:
    """Joins the trained parameters that stay in fp32, behind proxies in `dtype` that take their gradients."""
    singles = [single for single in each_alone(model) if single.parameter.dtype != dtype]
    groups = ([single for single in singles if single.holds_matrices == matrices] for matrices in (True, False))
    return [_joined(model, group, dtype) for group in groups if group]


def small_ones_together(model: nn.Module, dtype: torch.dtype) -> list[FlatParameter]:
    """Joins the vectors into one parameter, and an adapter's matrices into another, since only matrices decay.

    Other matrices stay alone, because a flat parameter's gradient is complete only when the backward pass ends.
    """
    singles = [single for single in each_alone(model) if single.parameter.dtype == dtype]
    vectors = [single for single in singles if not single.holds_matrices]
    matrices = [single for single in singles if single.holds_matrices]
    largest = LARGEST_MEMBER if isinstance(model, PeftModel) else 0
    small = [single for single in matrices if single.parameter.numel() <= largest]
    large = [single for single in matrices if single.parameter.numel() > largest]
    return large + [_joined(model, group, dtype) for group in (small, vectors) if group]


def _joined(model: nn.Module, singles: list[FlatParameter], dtype: torch.dtype) -> FlatParameter:
    # Odd sizes come last, so that the others stay aligned for the GPU's fastest kernels.
    singles = sorted(singles, key=lambda single: single.parameter.numel() % 8 != 0)
    members = {name: member for single in singles for name, member in single.members.items()}
    indices = {member: index for index, member in enumerate(members.values())}
    owners = [
        (module, name, indices[parameter])
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in indices
    ]
    parameter = nn.Parameter(torch.cat([member.detach().flatten() for member in members.values()]).to(dtype))
    return FlatParameter(parameter, members, [member.shape for member in members.values()], owners)
