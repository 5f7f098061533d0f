"""One short file for each method, and every name that a method of your own needs."""

from typing import TYPE_CHECKING, Any

from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.methods import read
from frictive.methods.dpo import DPO, IPO
from frictive.methods.faaf import FAAF
from frictive.methods.grpo import GRPO
from frictive.methods.kto import KTO
from frictive.methods.method import Method
from frictive.methods.online import Online
from frictive.methods.orpo import ORPO
from frictive.methods.ppo import PPO
from frictive.methods.reward import Reward
from frictive.methods.sft import SFT
from frictive.methods.simpo import SimPO

if TYPE_CHECKING:
    from frictive.tree.scores import Scores

__all__ = [
    "DPO",
    "FAAF",
    "GRPO",
    "IPO",
    "KTO",
    "ORPO",
    "PPO",
    "SFT",
    "Encoder",
    "Method",
    "Online",
    "Reward",
    "Row",
    "Scores",
    "SimPO",
    "TokenSequence",
    "UnusableRow",
    "UserError",
    "read",
]


def __getattr__(name: str) -> Any:
    """`Scores` imports torch, which a command's flags are checked without."""
    if name != "Scores":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from frictive.tree.scores import Scores

    return Scores
