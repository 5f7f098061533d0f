"""One short file for each method."""

from frictive.methods.dpo import DPO, IPO
from frictive.methods.faaf import FAAF
from frictive.methods.grpo import GRPO
from frictive.methods.method import Method
from frictive.methods.online import Online
from frictive.methods.ppo import PPO
from frictive.methods.reward import Reward
from frictive.methods.sft import SFT

METHODS: dict[str, type[Method]] = {
    "faaf": FAAF,
    "dpo": DPO,
    "ipo": IPO,
    "sft": SFT,
    "reward": Reward,
    "grpo": GRPO,
    "ppo": PPO,
}
__all__ = ["DPO", "FAAF", "GRPO", "IPO", "METHODS", "PPO", "SFT", "Method", "Online", "Reward"]
