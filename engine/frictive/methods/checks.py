"""Checks a user's method for mistakes that would otherwise give wrong numbers or an obscure error."""

from __future__ import annotations

import inspect
from dataclasses import fields
from typing import Any

import frictive_kernels as kernels
from frictive.config import Settings
from frictive.errors import UserError
from frictive.methods.method import Method
from frictive.options import field_types

RESERVED_METRICS = ("step", "loss")


def checked_definition(method_class: type[Method]) -> type[Method]:
    name = method_class.__name__
    missing = sorted(method_class.__abstractmethods__)
    if not hasattr(method_class, "columns"):
        missing.append("columns")
    if missing:
        raise UserError(f"The method {name} must define {', '.join(missing)}.")
    for field in fields(method_class):
        if field.name in field_types(Settings):
            raise UserError(f"{name}.{field.name} is already a setting of every run. Give the field another name.")
        owner = next((parent for parent in method_class.__mro__ if field.name in vars(parent)), None)
        if owner and not ("__dataclass_fields__" in vars(owner) and field.name in inspect.get_annotations(owner)):
            raise UserError(
                f"{owner.__name__}.{field.name} would be ignored. To change a field's default, give it a type, as in "
                f"`beta: float = 0.5`, and put @dataclass(frozen=True) above the class."
            )
    return method_class


def check_objective(result: Any, num_rows: int, *, learn: bool) -> None:
    """Checks the type and shapes of an objective's result. It reads no values, so it does not wait for the device."""
    if not isinstance(result, kernels.Loss):
        raise UserError(f"The objective must return Loss(losses, metrics), not {type(result).__name__}.")
    if (shape := _shape(result.losses)) != [num_rows]:
        raise UserError(f"The objective must return one loss for each row, not a tensor of shape {shape}.")
    if learn and not result.losses.requires_grad:
        raise UserError("The objective's losses have no gradient. Compute them from the scores, without detaching.")
    for name, values in result.metrics.items():
        if name in RESERVED_METRICS:
            raise UserError(f"The run logs {name!r} itself. Give the objective's metric another name.")
        if not _shape(values) or len(values) > num_rows:  # it has fewer values if only some rows have it
            raise UserError(
                f"The objective's metric {name!r} must be a tensor with a value for each row. The run takes the mean."
            )


def _shape(values: Any) -> list[int]:
    return list(getattr(values, "shape", ()))
