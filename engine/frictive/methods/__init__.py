"""One short file for each method."""

from frictive.methods.dpo import DPO, IPO
from frictive.methods.faaf import FAAF
from frictive.methods.grpo import GRPO
from frictive.methods.method import Method
from frictive.methods.online import Online
from frictive.methods.ppo import PPO
from frictive.methods.reward import Reward
from frictive.methods.sft import SFT

__all__ = ["DPO", "FAAF", "GRPO", "IPO", "PPO", "SFT", "Method", "Online", "Reward"]
