"""The settings that every method shares. Each field is a flag, and a key of `--config`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge

from frictive.errors import UserError
from frictive.options import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Renaming, Sources

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_LENGTH = 2048

Interval = PositiveInt | Literal["epoch"]  # a number counts steps


@dataclass(frozen=True)
class Inputs(Renaming):
    model: str = DEMO_MODEL
    """A Hub id or a folder. A PEFT adapter works."""
    data: Sources | None = None
    """One or more files, folders or Hub ids, each as SOURCE or SOURCE:SPLIT. SOURCE=0.25 draws a quarter of that
    source's rows in an epoch, and SOURCE=2 each row twice. By default, a small packaged sample."""
    max_length: PositiveInt | None = None
    """The longest sequence; the oldest dialogue is dropped to fit. By default 2048, or the model's limit if lower."""


@dataclass(frozen=True)
class Settings(Inputs):
    eval_data: Sources | None = None
    """Held-out rows, evaluated at the start and the end. Several sources are evaluated as one set, and each alone."""
    held_out: Fraction = 0.0
    """Evaluate on this share of --data, such as 0.05. Rows with one dialogue or prompt stay on one side."""
    eval_every: Interval | None = None
    """Also evaluate after every this many steps, or each epoch. With --keep-best, by default each tenth of the run."""
    eval_on_start: bool = True
    """Evaluate before the first step too, as step 0."""
    eval_samples: NonNegativeInt | None = None
    """Held-out prompts that the model answers at each evaluation. By default 2, or 0 if that would gather shards."""
    eval_sample_tokens: PositiveInt = 48
    """The longest of those answers. An online method shows its evaluation's own completions instead."""
    keep_best: str | None = None
    """Save the step with the best value of this held-out metric, such as loss. NAME:min or NAME:max says which way."""
    patience: PositiveInt | None = None
    """End the run after this many evaluations in a row without a gain in --keep-best."""
    reference: str | None = None
    """Another model to serve as the reference. By default, the model as it is before training."""
    ds: Path | None = None
    """A DeepSpeed JSON file. By default, the packaged ZeRO-3 one."""
    output_dir: Path | None = None
    """By default, a folder under runs/ that is named after the settings."""
    cache_dir: Path | None = None
    """Where the reference's log-probabilities are kept. By default, ~/.cache/frictive."""

    max_steps: PositiveInt | None = None
    """The length of the run in optimiser steps. It wins over --epochs."""
    epochs: PositiveFloat = 1.0
    """The length of the run in passes over the data."""
    batch_size: PositiveInt = 8
    """Rows in an optimiser step, over all ranks."""
    shuffle: bool = True
    """Shuffle the rows anew for each epoch."""
    group_by_prompt: bool = True
    """Keep rows with one prompt side by side, up to half a batch, so that they share it. Off with --no-shuffle."""
    seed: NonNegativeInt = 0
    """Sets the order of the rows and any new weights."""

    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak rate. By default the method's own, which is higher under LoRA."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """After the warm-up."""
    warmup_steps: Annotated[int | float, Ge(0)] = 0
    """Steps over which the rate rises from 0. A number below 1 is that share of the run."""
    adam_beta1: Fraction = 0.9
    """AdamW's decay of the gradient's mean."""
    adam_beta2: Fraction = 0.999
    """AdamW's decay of the squared gradient's mean."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    max_grad_norm: NonNegativeFloat = 1.0
    """0 turns clipping off."""
    router_aux_loss_coef: NonNegativeFloat | None = None
    """The weight of a mixture of experts' balance loss. By default the model's own, or 0 for PPO and reward models."""
    decision_weight: NonNegativeFloat = 1.0
    """The weight of the loss on the decision to speak, if the data has silent rows."""

    lora_r: NonNegativeInt = 0
    """LoRA's rank. 0 trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """By default, twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Modules to adapt, such as q_proj or experts. By default all-linear, which is every linear layer but the head."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: keep the frozen model's linear layers in 4 bits, with bitsandbytes. It needs a LoRA rank above 0."""

    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """By default, bf16 on a GPU and fp32 on a CPU."""
    max_tokens: PositiveInt | None = None
    """Tree tokens in a micro-batch. By default, from free memory. It changes the result by rounding only."""
    checkpointed_layers: NonNegativeInt | None = None
    """How many layers recompute their activations in the backward pass. By default, as few as fit."""

    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also log the metrics there. By default, nothing leaves the machine."""

    save_every: Interval | None = None
    """Save a checkpoint after every this many steps, or each epoch. One is also saved every half hour."""
    save_last: bool | None = None
    """Save a checkpoint of the last step, from which a finished run can train further. By default a run does if it
    uses LoRA or has saved a checkpoint already."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints stay."""
    time_limit: str | None = None
    """Save and stop after this long: 90 (seconds), 30m, 4h or 3:50:00. The same command then resumes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seconds_allowed:
            raise UserError("--time-limit must be above 0.")
        if self.held_out and self.eval_data:
            raise UserError("--held-out and --eval-data both give the rows to evaluate on. Keep one.")
        if self.patience and not self.keep_best:
            raise UserError("--patience needs a metric to watch, such as --keep-best loss.")
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise UserError(f"--warmup-steps takes a whole number, or a share below 1, not {self.warmup_steps}.")
        if not self.lora_r and (self.lora_alpha or self.lora_targets):
            raise UserError("--lora-alpha and --lora-targets need a --lora-r above 0.")
        if self.quantize and not self.lora_r:
            raise UserError("--quantize needs a --lora-r above 0, such as 16, because 4-bit weights cannot train.")

    def num_warmup_steps(self, steps: int) -> int:
        """In a run of this many steps."""
        return math.ceil(self.warmup_steps * steps if self.warmup_steps < 1 else self.warmup_steps)

    @property
    def seconds_allowed(self) -> float:
        if self.time_limit is None:
            return math.inf
        if match := re.fullmatch(r"(\d+\.?\d*)\s*([smhd]?)", self.time_limit):
            return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
        if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.time_limit):
            return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
        raise UserError(f"--time-limit takes 90 (seconds), 30m, 4h or 3:50:00, not {self.time_limit!r}.")
