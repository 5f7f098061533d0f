"""The metric by which `--keep-best` ranks evaluations, and whether higher is better."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from frictive.errors import UserError

ACCURACIES = ("accuracy", "accuracy_conditioned", "accuracy_unconditioned", "decision_accuracy")


@dataclass(frozen=True)
class Criterion:
    metric: str  # as metrics.jsonl has it
    higher_is_better: bool

    @classmethod
    def parse(cls, given: str, reward_weights: Mapping[str, float]) -> "Criterion":
        """From METRIC, METRIC:min or METRIC:max. `reward_weights` has the run's rewards by name."""
        name, colon, direction = given.rpartition(":")
        if not (colon and direction in ("min", "max")):
            name = given
            direction = _known_direction(name.removeprefix("eval_").partition("/")[0], reward_weights)
        if not direction:
            raise UserError(
                f"--keep-best {given}: it is not known which way this metric improves. Write {given}:min or "
                f"{given}:max. The usual metrics are loss, accuracy and, for a method that samples, reward."
            )
        return cls("eval_" + name.removeprefix("eval_"), direction == "max")

    def best(self, evaluations: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """The earliest of the lines with the best value."""
        rated = [line for line in evaluations if math.isfinite(line.get(self.metric, math.nan))]
        return (max if self.higher_is_better else min)(rated, key=lambda line: line[self.metric], default=None)

    def __str__(self) -> str:
        return f"the {'highest' if self.higher_is_better else 'lowest'} {self.metric}"


def _known_direction(name: str, reward_weights: Mapping[str, float]) -> str:
    """Empty if unclear. For example, FAAF's margin can overshoot, and a reward model's `reward` is only an offset."""
    weights = {f"reward_{reward}": weight for reward, weight in reward_weights.items()}
    if name in weights:
        return "max" if weights[name] > 0 else "min" if weights[name] < 0 else ""
    if name in ACCURACIES or (name == "reward" and weights):
        return "max"
    return "min" if name in ("loss", "sft_loss", "decision_loss") else ""
