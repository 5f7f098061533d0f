"""Fused losses that never hold the full logits. This package needs only torch and triton."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frictive_kernels import objectives, segments  # noqa: F401
    from frictive_kernels.logprobs import linear_logprobs
    from frictive_kernels.losses import (
        fused_dpo_loss,
        fused_faaf_loss,
        fused_grpo_loss,
        fused_ipo_loss,
        fused_kto_loss,
        fused_orpo_loss,
        fused_simpo_loss,
    )
    from frictive_kernels.objectives import Loss

__all__ = [
    "Loss",
    "fused_dpo_loss",
    "fused_faaf_loss",
    "fused_grpo_loss",
    "fused_ipo_loss",
    "fused_kto_loss",
    "fused_orpo_loss",
    "fused_simpo_loss",
    "linear_logprobs",
]


def __getattr__(name: str) -> Any:
    """Imports torch only at the first use of a function or a module, so that a command's flags are checked at once."""
    if name in __all__:
        home = "logprobs" if name == "linear_logprobs" else "losses"
        globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
        return globals()[name]
    if not find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
