"""Preference and friction alignment that computes each distinct token once."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frictive.tree.padded import tree_logprobs

__all__ = ["tree_logprobs"]


def __getattr__(name: str) -> Any:
    """Imports torch only when it is needed, so that the command starts quickly."""
    if name != "tree_logprobs":
        raise AttributeError(f"module 'frictive' has no attribute {name!r}")
    from frictive.tree.padded import tree_logprobs

    return tree_logprobs
