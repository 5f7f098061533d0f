"""Many small parameters that DeepSpeed sees as one.

DeepSpeed spends a few kernels and over a tenth of a millisecond of Python on each parameter in each step, whatever its
size. A LoRA adapter has hundreds, and with a small batch the GPU would wait for that.
"""

from dataclasses import dataclass, field

import torch
from peft import PeftModel
from torch import Tensor, nn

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

    def split(self, values: Tensor) -> list[Tensor]:
        """Each member's part of a tensor that is shaped like the parameter, as a view."""
        parts = values.flatten().split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def update_members(self) -> None:
        """ZeRO-3 gathers new values into new storage. Between gathers the parameter is empty, and has not changed."""
        first = next(iter(self.members.values()))
        if self.parameter.numel() and self.parameter.data_ptr() != first.data_ptr():
            for member, part in zip(self.members.values(), self.split(self.parameter.data), strict=True):
                member.data = part

    def route_gradients(self) -> None:
        """Has the modules compute with views of the parameter, so that autograd gives it their gradients."""
        views = self.split(self.parameter) if self.owners else []
        for module, name, index in self.owners:
            vars(module)[name] = views[index]  # it hides the member from the module's code, and from nothing else


def each_alone(model: nn.Module) -> list[FlatParameter]:
    """For the parameters that train."""
    return [
        FlatParameter(parameter, {name: parameter}, [getattr(parameter, "ds_shape", parameter.shape)])
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]


def small_ones_together(model: nn.Module) -> list[FlatParameter]:
    """Vectors are joined, and so are an adapter's matrices, apart from them since only matrices decay.

    Other matrices stay alone, because a flat parameter's gradient is complete only when the backward pass ends.
    """
    singles = each_alone(model)
    vectors = [single for single in singles if not single.holds_matrices]
    matrices = [single for single in singles if single.holds_matrices]
    largest = LARGEST_MEMBER if isinstance(model, PeftModel) else 0
    small = [single for single in matrices if single.parameter.numel() <= largest]
    large = [single for single in matrices if single.parameter.numel() > largest]
    return large + [_joined(model, group) for group in (small, vectors) if group]


def _joined(model: nn.Module, singles: list[FlatParameter]) -> FlatParameter:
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
    parameter = nn.Parameter(torch.cat([member.detach().flatten() for member in members.values()]))
    return FlatParameter(parameter, members, [member.shape for member in members.values()], owners)
