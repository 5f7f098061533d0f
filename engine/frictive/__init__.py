"""Preference and friction alignment that computes each distinct token once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from frictive.errors import Stopped, UserError

if TYPE_CHECKING:
    from frictive.api.functions import build, evaluate, train
    from frictive.papers.faaf.intervene import Decision
    from frictive.papers.faaf.live_agent import FrictionAgent
    from frictive.trainer.storage.folder import Run
    from frictive.tree.padded import tree_logprobs

__all__ = ["Decision", "FrictionAgent", "Run", "Stopped", "UserError", "build", "evaluate", "train", "tree_logprobs"]

_MODULES = {
    "train": "frictive.api.functions",
    "build": "frictive.api.functions",
    "evaluate": "frictive.api.functions",
    "FrictionAgent": "frictive.papers.faaf.live_agent",
    "Decision": "frictive.papers.faaf.intervene",
    "Run": "frictive.trainer.storage.folder",
    "tree_logprobs": "frictive.tree.padded",
}


def __getattr__(name: str) -> Any:
    """Imports a module only when it is needed, so that the command starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'frictive' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
