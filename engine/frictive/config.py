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
    """The model: a Hugging Face Hub id, a local folder, or a PEFT adapter."""
    data: Sources | None = None
    """One or more files, folders or Hub ids, each written as SOURCE or SOURCE:SPLIT. In training, SOURCE=0.25 uses a
    quarter of that source's rows in each epoch, and SOURCE=2 uses each row twice. By default, a small packaged
    sample."""
    max_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply together. A longer prompt loses its oldest text. By default 2048, or
    the model's limit if that is lower."""


@dataclass(frozen=True)
class Settings(Inputs):
    eval_data: Sources | None = None
    """Rows to evaluate on, before and after training. Several sources are evaluated together, and also one by one."""
    held_out: Fraction = 0.0
    """Set this fraction of --data aside for evaluation, such as 0.05. Rows with the same prompt or dialogue are never
    split between training and evaluation."""
    eval_every: Interval | None = None
    """Also evaluate every N steps, or after each epoch. With --keep-best, the default is ten times in a run."""
    eval_on_start: bool = True
    """Evaluate before training too. The result is logged as step 0."""
    eval_samples: NonNegativeInt | None = None
    """How many held-out prompts the model answers at each evaluation, for you to read in samples.jsonl. By default 2,
    or 0 if the weights are sharded."""
    eval_sample_tokens: PositiveInt = 48
    """The most tokens in each of those answers. Online methods log their evaluation's completions instead."""
    keep_best: str | None = None
    """Save the model from the step with the best value of this held-out metric, such as loss or accuracy. For another
    metric, write NAME:min or NAME:max."""
    patience: PositiveInt | None = None
    """Stop once this many evaluations in a row have not improved the --keep-best metric."""
    reference: str | None = None
    """The frozen model that the policy is compared with. By default, --model as it is before training."""
    ds: Path | None = None
    """A DeepSpeed configuration file. By default, the packaged one for ZeRO stage 3."""
    output_dir: Path | None = None
    """The folder for the model, logs and checkpoints. By default, one under runs/ that is named after the settings."""
    cache_dir: Path | None = None
    """Where the reference's log-probabilities are cached between runs. By default, ~/.cache/frictive."""

    max_steps: PositiveInt | None = None
    """Train for this many optimiser steps. It overrides --epochs."""
    epochs: PositiveFloat = 1.0
    """Train for this many passes over the data."""
    batch_size: PositiveInt = 8
    """The number of rows in one optimiser step, summed over all ranks. Gradient accumulation is automatic."""
    shuffle: bool = True
    """Shuffle the rows before each epoch."""
    group_by_prompt: bool = True
    """Put rows with the same prompt into the same batch, so that the prompt is computed once. A group fills at most
    half a batch. Without shuffling, this is off unless you ask for it."""
    seed: NonNegativeInt = 0
    """The random seed for the order of the rows, for sampling, and for new weights such as an adapter's."""

    learning_rate: NonNegativeFloat | None = None
    """The peak learning rate. By default the method's own, which is ten times as high with LoRA."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """How the learning rate changes after the warm-up."""
    warmup_steps: Annotated[int | float, Ge(0)] = 0
    """The number of steps over which the learning rate rises from 0. A value below 1 is a fraction of the run."""
    adam_beta1: Fraction = 0.9
    """AdamW's β1, the decay rate of the gradient's running mean."""
    adam_beta2: Fraction = 0.999
    """AdamW's β2, the decay rate of the squared gradient's running mean."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's ε, which is added to the update's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, and not to biases or norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    router_aux_loss_coef: NonNegativeFloat | None = None
    """For a mixture of experts, the weight of the load-balancing loss. By default the value in the model's config, or 0
    for PPO and reward models."""
    decision_weight: NonNegativeFloat = 1.0
    """The weight of the loss that teaches a friction agent when to speak. It applies if the data has silent rows."""

    lora_r: NonNegativeInt = 0
    """The rank of a LoRA (low-rank adaptation) adapter. With 0, all weights are trained."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's α. The adapter's update is multiplied by α divided by the rank. By default, twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The modules that LoRA adapts, such as q_proj or experts. By default all-linear, which is every linear layer
    except the output head."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen model's linear layers in 4 bits (QLoRA). It needs --lora-r."""

    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """The floating-point type to compute in. By default bf16 on a GPU (fp16 before the A100), and fp32 on a CPU."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a micro-batch, counting a shared prefix once. By default it is chosen from the free memory. It
    changes the result only by rounding."""
    checkpointed_layers: NonNegativeInt | None = None
    """How many layers use gradient checkpointing, which saves memory and costs time. By default, as few as memory
    allows."""

    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to these trackers. By default they are only written to metrics.jsonl."""

    save_every: Interval | None = None
    """Save a checkpoint every N steps, or after each epoch. One is saved every half hour in any case."""
    save_last: bool | None = None
    """Save a checkpoint after the last step, so that the finished run can be trained further. By default this is on if
    the run uses LoRA or has already saved a checkpoint."""
    keep_checkpoints: PositiveInt = 2
    """How many checkpoints to keep. Older ones are deleted."""
    time_limit: str | None = None
    """Save a checkpoint and stop after this time, written as 90 (seconds), 30m, 4h or 3:50:00. Run the same command
    again to resume."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seconds_allowed:
            raise UserError("--time-limit must be above 0.")
        if self.held_out and self.eval_data:
            raise UserError("--held-out and --eval-data both give the rows to evaluate on. Keep one.")
        if self.patience and not self.keep_best:
            raise UserError("--patience needs a metric to watch, such as --keep-best loss.")
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise UserError(f"--warmup-steps takes a whole number, or a fraction below 1, not {self.warmup_steps}.")
        if not self.lora_r and (self.lora_alpha or self.lora_targets):
            raise UserError("--lora-alpha and --lora-targets need a --lora-r above 0.")
        if self.quantize and not self.lora_r:
            raise UserError("--quantize needs a --lora-r above 0, such as 16, because 4-bit weights cannot train.")

    def num_warmup_steps(self, steps: int) -> int:
        """The length of the warm-up in a run of `steps` steps."""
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
