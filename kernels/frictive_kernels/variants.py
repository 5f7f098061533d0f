"""The losses' variants by name. This needs no torch, so that a command can check its flags at once."""

from typing import Literal, get_args

Reduction = Literal["mean", "sum"]
DPOLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down",
    "discopop",
]  # fmt: skip
GRPOLoss = Literal["grpo", "dr_grpo", "dapo", "bnpo", "cispo"]
Level = Literal["token", "sequence"]
REDUCTIONS, DPO_LOSSES, GRPO_LOSSES, LEVELS = map(get_args, (Reduction, DPOLoss, GRPOLoss, Level))


def check_dpo(beta: float, loss: DPOLoss, label_smoothing: float) -> None:
    one_of("loss", loss, DPO_LOSSES)
    if not beta > 0:
        raise ValueError(f"beta must be above 0, not {beta}")
    if label_smoothing and loss not in ("robust", "exo_pair"):
        raise ValueError(f"label smoothing applies to the losses robust and exo_pair, not to {loss}")
    if not 0 <= label_smoothing < 0.5 or (loss == "exo_pair" and not label_smoothing):
        least = "above 0" if loss == "exo_pair" else "0 or more"
        raise ValueError(f"{loss} needs label smoothing {least} and below 0.5, not {label_smoothing}")


def one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
