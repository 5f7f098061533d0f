"""One short file for each method."""

from frictive.methods.dpo import DPO, IPO
from frictive.methods.faaf import FAAF
from frictive.methods.method import Method
from frictive.methods.reward import Reward
from frictive.methods.sft import SFT

METHODS: dict[str, type[Method]] = {"faaf": FAAF, "dpo": DPO, "ipo": IPO, "sft": SFT, "reward": Reward}
