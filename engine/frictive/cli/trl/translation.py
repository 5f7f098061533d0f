"""Derives the settings that need more than a renaming of one of TRL's keys."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from frictive.cli.trl import sources
from frictive.cli.trl.sources import as_list
from frictive.cli.trl.trainers import DPO, GRPO, KTO, SFT, Offline, Trainer
from frictive.config import DEFAULT_MAX_LENGTH, Interval
from frictive.errors import UserError

if TYPE_CHECKING:
    from frictive.models.source import Source

TRACKERS = ("tensorboard", "wandb")
METRICS = {
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "rewards/chosen": "chosen_reward",
    "rewards/rejected": "rejected_reward",
}
CISPO_CAP = 5.0
NEVER = 1_000_000  # rollouts


@dataclass
class Command:
    """What a translation needs besides the file."""

    model: str
    flags: Mapping[str, list[str]]  # our own, from the command line
    ranks: int
    notes: list[str] = field(default_factory=list)  # on how the run will differ from TRL's

    @cached_property
    def source(self) -> "Source":
        from frictive.models.source import Source  # it imports torch

        return Source.find(self.model)


Rule = Callable[[Any, Command], Any]  # gives a setting's value, or None to leave it at our default


def rules(trainer: type[Trainer]) -> dict[str, Rule]:
    """For each setting that the trainer's keys decide."""
    found = {key.metadata["setting"]: _copy(key.name) for key in fields(trainer) if key.metadata}
    for parent in reversed(trainer.__mro__):
        found |= DERIVED.get(parent, {})
    return found


def _copy(key: str) -> Rule:
    return lambda keys, _: getattr(keys, key)


# Data


def _data(keys: Trainer, command: Command) -> list[str] | None:
    if not keys.datasets:
        name = keys.dataset_name
        return [sources.source(name, keys.dataset_config, keys.dataset_train_split)] if name else None
    if any(part.columns for part in keys.datasets):
        command.notes.append("datasets: `columns` selects nothing. Each row is read by all the columns that it has.")
    if any(part.fraction for part in keys.datasets):
        command.notes.append("datasets: a `fraction` draws other rows in each epoch, where TRL keeps the first ones.")
    return sources.mixture(keys.datasets)


def _held_out(keys: Trainer, command: Command) -> float | None:
    return keys.test_split_size if keys.datasets and "eval_data" not in command.flags else None


def _eval_data(keys: Trainer, command: Command) -> str | None:
    if keys.eval_strategy == "no" or "held_out" in command.flags or _held_out(keys, command):
        return None
    if keys.datasets or not keys.dataset_name:
        raise UserError("eval_strategy needs rows to evaluate on. Pass --eval-data or --held-out.")
    return sources.source(keys.dataset_name, keys.dataset_config, keys.dataset_test_split)


def _max_length(keys: Offline, command: Command) -> int:
    """TRL accepts a limit above the model's, and null for no limit."""
    positions = command.source.positions
    return min(keys.max_length or positions, positions)


def _shuffle(keys: Trainer, _: Command) -> bool:
    return keys.train_sampling_strategy != "sequential"


# The optimiser


def _sequences_in_a_step(keys: Trainer, command: Command) -> int:
    """A number of ranks in the file overrides the real one, so that the file gives the same result on any machine."""
    named = keys.nproc_per_node * keys.nnodes if isinstance(keys.nproc_per_node, int) else keys.num_processes
    ranks = named or command.ranks
    sequences = keys.per_device_train_batch_size * keys.gradient_accumulation_steps * ranks
    command.notes.append(
        f"A step has {keys.per_device_train_batch_size} × {keys.gradient_accumulation_steps} × {ranks} = {sequences} "
        f"{'completions' if isinstance(keys, GRPO) else 'rows'}: the batch of a device, times the accumulation, "
        f"times the ranks {'that the file names' if named else 'of this launch'}."
    )
    if ranks != command.ranks:
        command.notes.append(f"This launch has {command.ranks} rank(s). `deepspeed` or `torchrun` sets that number.")
    return sequences


def _warmup_steps(keys: Trainer, _: Command) -> float:
    if keys.lr_scheduler_type == "constant":  # transformers gives that schedule no warm-up
        return 0
    return int(keys.warmup_steps) if keys.warmup_steps >= 1 else keys.warmup_steps or keys.warmup_ratio or 0


def _precision(keys: Trainer, _: Command) -> str | None:
    if keys.fp16 and keys.bf16:
        raise UserError("bf16 and fp16 are both true. Keep one.")
    if keys.fp16 or keys.bf16:
        return "fp16" if keys.fp16 else "bf16"
    if keys.bf16 is None:  # TRL takes bf16, as we do on a GPU
        return None
    return {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": None}[keys.dtype]


# LoRA


def _with_peft(rule: Rule) -> Rule:
    def guarded(keys: Trainer, command: Command) -> Any:
        return rule(keys, command) if keys.use_peft and command.flags.get("lora_r") != ["0"] else None

    return guarded


def _lora_targets(keys: Trainer, command: Command) -> list[str]:
    """If the file names no modules, PEFT's defaults for the architecture apply, such as q_proj and v_proj."""
    if targets := as_list(keys.lora_target_modules) + as_list(keys.lora_target_parameters):
        return targets
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

    config = command.source.config
    if targets := DEFAULT_TARGETS.get(config.model_type) or DEFAULT_TARGETS.get(config.get_text_config().model_type):
        return targets
    raise UserError(f"PEFT has no default lora_target_modules for {config.model_type}. Name some, or all-linear.")


# Evaluations, checkpoints and logs


def _interval(strategy: str, steps: float, max_steps: int) -> Interval | None:
    """A value below 1 is a fraction of the run. That needs `max_steps`, because the data has not been read yet."""
    if strategy == "epoch":
        return "epoch"
    if strategy != "steps" or (steps < 1 and max_steps < 1):
        return None
    return int(steps) or math.ceil(steps * max_steps) or None


def _eval_every(keys: Trainer, command: Command) -> Interval | None:
    steps = _interval(keys.eval_strategy, keys.eval_steps or keys.logging_steps, keys.max_steps)
    if keys.eval_strategy != "no" and not steps:
        command.notes.append("eval_steps: a fraction needs max_steps, so it is ignored. Pass --eval-every.")
    return steps


def _save_every(keys: Trainer, command: Command) -> Interval | None:
    steps = _interval(keys.save_strategy, keys.save_steps, keys.max_steps)
    if not steps:
        command.notes.append("save_strategy: a checkpoint is saved every half hour, and as --save-every says.")
    return steps


def _keep_best(keys: Trainer, _: Command) -> str | None:
    if not keys.load_best_model_at_end:
        return None
    metric = (keys.metric_for_best_model or "loss").removeprefix("eval_")
    is_maximised = not metric.endswith("loss") if keys.greater_is_better is None else keys.greater_is_better
    return f"{METRICS.get(metric, metric)}:{'max' if is_maximised else 'min'}"


def _report_to(keys: Trainer, command: Command) -> list[str] | None:
    names = [name for name in as_list(keys.report_to) if name != "none"]
    if lacking := [name for name in names if name not in TRACKERS]:
        command.notes.append(f"report_to: only tensorboard and wandb can be named, so not {', '.join(lacking)}.")
    return [name for name in names if name in TRACKERS] or None


# SFT and DPO


def _sft_columns(keys: SFT, _: Command) -> str | None:
    return None if keys.dataset_text_field in ("text", "messages") else f"text={keys.dataset_text_field}"


def _dpo_terms(keys: DPO) -> tuple[str, float]:
    """The preference loss, and the weight of SFT's loss beside it."""
    losses = as_list(keys.loss_type)
    weights = keys.loss_weights or [1.0] * len(losses)
    if len(weights) != len(losses):
        raise UserError(f"loss_weights has {len(weights)} numbers for the {len(losses)} losses of loss_type.")
    terms = list(zip(losses, weights, strict=True))
    preferences = [(loss, weight) for loss, weight in terms if loss != "sft"]
    if [weight for _, weight in preferences] != [1]:
        raise UserError("loss_type takes one preference loss, with a weight of 1 in loss_weights, and sft beside it.")
    return preferences[0][0], sum(weight for loss, weight in terms if loss == "sft")


# GRPO


def _prompts_in_a_step(keys: GRPO, command: Command) -> int:
    completions = _sequences_in_a_step(keys, command)
    if keys.generation_batch_size not in (None, completions):
        raise UserError(f"generation_batch_size must be a step's {completions} completions. Remove it.")
    if keys.steps_per_generation not in (None, keys.gradient_accumulation_steps):
        raise UserError("steps_per_generation must equal gradient_accumulation_steps: a step takes a whole rollout.")
    if completions % keys.num_generations:
        raise UserError(f"num_generations is {keys.num_generations}, and must divide a step's {completions}.")
    return completions // keys.num_generations


def _rewards(keys: GRPO, command: Command) -> list[str] | None:
    functions = {name: sources.reward(name) for name in as_list(keys.reward_funcs)}
    for theirs, ours in functions.items():
        if ours in sources.BUILT_IN_REWARDS.values():
            command.notes.append(f"reward_funcs: {theirs} becomes our `{ours}`, which may judge some texts otherwise.")
    rewards = as_list(sources.model(keys.reward_model_name_or_path))
    rewards += [functions[name] for name in as_list(keys.reward_funcs)]
    if keys.reward_weights is None:
        return rewards or None
    if len(keys.reward_weights) != len(rewards):
        raise UserError(f"reward_weights has {len(keys.reward_weights)} numbers for {len(rewards)} rewards.")
    return [f"{reward}={weight}" for reward, weight in zip(rewards, keys.reward_weights, strict=True)]


def _episode_length(keys: GRPO, command: Command) -> int:
    """TRL never shortens a prompt, but the memory plan needs a limit."""
    if not keys.max_prompt_length:
        command.notes.append("A prompt is shortened if it and its completion exceed --max-length. TRL has no limit.")
    return min((keys.max_prompt_length or DEFAULT_MAX_LENGTH) + keys.max_completion_length, command.source.positions)


def _max_turns(keys: GRPO, command: Command) -> int | None:
    """The first turn comes before any tool's result."""
    if keys.max_tool_calling_iterations is None or not {"tools", "environment"} & command.flags.keys():
        return None
    return keys.max_tool_calling_iterations + 1


def _server(keys: GRPO, command: Command) -> str | None:
    if not keys.use_vllm or keys.vllm_mode != "server" or "sampler" in command.flags:
        return None
    command.notes.append("vllm_mode: the server must be a `vllm serve` that reloads weights, as docs/vllm.md shows.")
    host = "127.0.0.1" if keys.vllm_server_host == GRPO.vllm_server_host else keys.vllm_server_host
    return keys.vllm_server_base_url or f"http://{host}:{keys.vllm_server_port}"


def _tensor_parallel_size(keys: GRPO, command: Command) -> int | None:
    is_colocated = keys.use_vllm and keys.vllm_mode == "colocate" and "vllm" not in command.flags
    return keys.vllm_tensor_parallel_size if is_colocated and keys.vllm_tensor_parallel_size > 1 else None


DERIVED: dict[type, dict[str, Rule]] = {
    Trainer: {
        "model": lambda keys, _: sources.model(keys.model_name_or_path),
        "data": _data,
        "held_out": _held_out,
        "eval_data": _eval_data,
        "shuffle": _shuffle,
        "batch_size": _sequences_in_a_step,
        "max_steps": lambda keys, _: keys.max_steps if keys.max_steps > 0 else None,
        "lr_schedule": lambda keys, _: keys.lr_scheduler_type.removesuffix("_with_warmup"),
        "warmup_steps": _warmup_steps,
        "max_grad_norm": lambda keys, _: max(keys.max_grad_norm or 0, 0),
        "precision": _precision,
        "lora_r": _with_peft(_copy("lora_r")),
        "lora_alpha": _with_peft(_copy("lora_alpha")),
        "lora_targets": _with_peft(_lora_targets),
        "quantize": lambda keys, _: "nf4" if keys.load_in_4bit else None,
        "eval_every": _eval_every,
        "keep_best": _keep_best,
        "save_every": _save_every,
        "keep_checkpoints": lambda keys, _: keys.save_total_limit or None,
        "report_to": _report_to,
    },
    Offline: {"max_length": _max_length},
    SFT: {"columns": _sft_columns, "shuffle": lambda keys, command: _shuffle(keys, command) or keys.shuffle_dataset},
    DPO: {"loss": lambda keys, _: _dpo_terms(keys)[0], "sft_weight": lambda keys, _: _dpo_terms(keys)[1]},
    KTO: {"shuffle": lambda *_: True},  # TRL shuffles the rows once, and its sampler then takes them in turn
    GRPO: {
        "shuffle": _copy("shuffle_dataset"),
        "batch_size": _prompts_in_a_step,
        "reward": _rewards,
        "max_length": _episode_length,
        "max_turns": _max_turns,
        "top_k": lambda keys, _: max(keys.top_k, 0),
        "epsilon_high": lambda keys, _: keys.epsilon_high or (CISPO_CAP if keys.loss_type == "cispo" else None),
        "scale_rewards": lambda keys, _: {True: "group", False: "none"}.get(keys.scale_rewards, keys.scale_rewards),
        "max_idle_rollouts": lambda *_: NEVER,  # TRL goes on, however rare a reward is
        "sampler": lambda *_: None,  # auto already takes vLLM where it can
        "vllm": _server,
        "vllm_tensor_parallel_size": _tensor_parallel_size,
    },
}
