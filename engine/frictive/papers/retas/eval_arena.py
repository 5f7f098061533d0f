"""`frictive eval arena`"""

from collections import Counter
from dataclasses import asdict, dataclass

import numpy as np

from frictive.console import progress
from frictive.evaluation.evaluation import Evaluation
from frictive.evaluation.intervals import mean, ratio
from frictive.evaluation.report import Report
from frictive.inference.access import Access
from frictive.inference.requests import asking, usable
from frictive.inference.teacher import Teacher
from frictive.options import PositiveInt
from frictive.papers.retas.arena import Stall, negotiate
from frictive.papers.retas.reflection import STYLES

REFLECTIONS = {"tas": STYLES["tas"], "dual": STYLES["dual"], "none": ""}


@dataclass(frozen=True, kw_only=True)
class EvalArena(Evaluation):
    """Measures a seller's profit in bargaining, with three ways to reflect between rounds: by thesis, antithesis and
    synthesis, from both points of view, or not at all."""

    model: str
    """The model that plays the seller."""
    opponent: str | None = None
    """The model that plays the buyer: a Hub id, a folder, or its name on --endpoint."""
    episodes: PositiveInt = 20
    """How many buyers there are. Each has its own product and budget."""
    rounds: PositiveInt = 4
    """How many sales the seller attempts with each buyer."""
    turns: PositiveInt = 4
    """The most moves that each side makes in a round."""
    model_endpoint: str | None = None
    """The URL of a server that hosts --model. The API key is read from FRICTIVE_MODEL_API_KEY."""

    def report(self, access: Access) -> Report:
        buyer = access.teacher(self.opponent, "--opponent")
        seller = access.agent(self.model, self.model_endpoint)
        unusable: Counter[str] = Counter()
        failures: Counter[str] = Counter()
        results = {}
        profits = {}
        rows = []
        episodes = range(self.episodes)
        with progress("round", len(REFLECTIONS) * self.rounds) as advance:
            for name, manner in REFLECTIONS.items():
                stalls = [Stall.drawn(self.seed, number) for number in episodes]
                for number in range(self.rounds):
                    if manner and number:
                        self._reflect(seller, [stall for stall in stalls if not stall.is_void], manner, unusable)
                    pitch = {"temperature": self.temperature, "seed": self.seed + number if self.temperature else 0}
                    negotiate(stalls, seller, buyer, self.turns, pitch, unusable, failures)
                    advance(1, name)
                counts = np.array([np.nan if stall.is_void else 1 for stall in stalls])
                profits[name] = counts * [stall.profit for stall in stalls]
                turns = [sum(sale.turns for sale in stall.rounds) for stall in stalls]
                deals = counts * [np.mean([bool(sale.price) for sale in stall.rounds]) for stall in stalls]
                results[name] = {
                    "profit": mean(profits[name], episodes),
                    "profit_per_turn": ratio(profits[name], turns, episodes),
                    "deals": mean(deals, episodes),
                }
                rows += [
                    {"reflection": name, "episode": i, "profit": s.profit} | asdict(s) for i, s in enumerate(stalls)
                ]
        results |= {
            f"{name} less none": {"profit": mean(profits[name] - profits["none"], episodes)} for name in ("tas", "dual")
        }
        return Report(f"{seller.name} selling to {buyer.name}", results, unusable, rows, failures=failures)

    def _reflect(self, seller: Teacher, stalls: list[Stall], manner: str, unusable: Counter[str]) -> None:
        requests = []
        for stall in stalls:
            price = stall.rounds[-1].price
            outcome = f"You sold at ${price}." if price else "There was no deal."
            question = f"{outcome} Was that down to the buyer or to your own play, and what will you change? {manner}"
            requests.append(self.writing(asking(stall.as_seller + question)))
        for stall, answer in zip(stalls, seller.ask(requests), strict=True):
            stall.note = answer.text if answer.text or usable([answer], "reflection", unusable) else ""
