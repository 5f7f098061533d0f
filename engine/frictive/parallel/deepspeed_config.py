"""Reconciles a DeepSpeed JSON file with the flags. An explicit value in the file applies; "auto" is ours to fill."""

from collections.abc import Collection
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from frictive.config import Settings
from frictive.errors import UserError
from frictive.options import flag
from frictive.parallel.deepspeed_file import Config, parse

SAME_AS_FLAG = {
    "train_batch_size": "batch_size",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.eps": "adam_epsilon",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
ADAM_PARAMS = ("lr", "weight_decay", "betas", "eps", "adam_w_mode", "torch_adam", "fused", "foreach")
ADAM_FIXED = {"bias_correction": True, "amsgrad": False, "maximize": False, "fp32_optimizer_states": True}
SUB_GROUP = {"cuda": 10**8, "cpu": 2**22}  # weights that the optimiser updates at once; a CPU's stay in its cache
NO_CLIPPING = 1e30  # rather than 0, with which ZeRO stage 0 reports no gradient norm


def read(path: Path | None) -> Config:
    try:
        config = parse((path or files("frictive.parallel") / "zero3.json").read_text(encoding="utf-8-sig"))
        _check_optimizer(config)
    except OSError as error:
        raise UserError(f"--ds {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, IndexError) as error:  # IndexError: hjson, on a comment that never ends
        raise UserError(f"--ds {path} is not JSON that DeepSpeed reads: {error}.") from None
    except UserError as mistake:
        raise UserError(f"--ds {path}: {mistake}") from None
    return config


def _check_optimizer(config: Config) -> None:
    """We build the optimiser ourselves, so DeepSpeed never sees its settings."""
    kind = explicit(config, "optimizer.type") or "Adam"
    if str(kind).lower() not in ("adam", "adamw") or explicit(config, "optimizer.params.adam_w_mode") is False:
        raise UserError(f"it names the optimizer {kind}. Only AdamW is supported.")
    for name, value in (explicit(config, "optimizer.params") or {}).items():
        if name not in ADAM_PARAMS and value not in ("auto", ADAM_FIXED.get(name)):
            raise UserError(f"optimizer.params.{name} cannot be {value!r} here. Remove it.")
    betas, eps = (explicit(config, f"optimizer.params.{key}") for key in ("betas", "eps"))
    if betas is not None and not (
        isinstance(betas, list) and len(betas) == 2 and all(_is_number(beta) and 0 <= beta < 1 for beta in betas)
    ):
        raise UserError(f'optimizer.params.betas must be two numbers from 0 to below 1, or "auto", not {betas!r}.')
    if eps is not None and not (_is_number(eps) and eps > 0):
        raise UserError(f'optimizer.params.eps must be a number above 0 or "auto", not {eps!r}.')
    scheduler = config.get("scheduler", {}).get("type")
    if "scheduler" in config and str(scheduler) not in SCHEDULES:
        raise UserError(f"it names the scheduler {scheduler}. Use one of {', '.join(SCHEDULES)}, or none.")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def explicit(config: Config, path: str) -> Any:
    """The value at a dotted path; None if it is absent or "auto"."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return None if value == "auto" else value


def reconcile(settings: Settings, given: Collection[str], config: Config, ranks: int) -> Settings:
    """The settings in force. `given` names those that the user set."""
    claims = [(path, name, explicit(config, path)) for path, name in SAME_AS_FLAG.items()]
    claims.append(("scheduler.type", "lr_schedule", SCHEDULES.get(explicit(config, "scheduler.type"))))
    betas = explicit(config, "optimizer.params.betas") or (None, None)
    claims += [("optimizer.params.betas", f"adam_beta{number}", beta) for number, beta in enumerate(betas, 1)]
    micro = explicit(config, "train_micro_batch_size_per_gpu")
    accumulation = explicit(config, "gradient_accumulation_steps")
    if micro and (accumulation or not ("batch_size" in given or explicit(config, "train_batch_size"))):
        rows = micro * (accumulation or 1) * ranks
        claims.append(("train_micro_batch_size_per_gpu × gradient_accumulation_steps × ranks", "batch_size", rows))
    half = {kind: explicit(config, f"{kind}.enabled") for kind in ("bf16", "fp16")}
    claims += [(f"{kind}.enabled", "precision", kind) for kind, enabled in half.items() if enabled]
    if half.get(settings.precision or "bf16") is False and not any(half.values()):
        claims.append((f"{settings.precision or 'bf16'}.enabled", "precision", "fp32"))

    origins = {name: f"{flag(name)} is" for name in given}
    for path, name, value in claims:
        if value is None:
            continue
        if path in SAME_AS_FLAG and not _is_number(value):
            raise UserError(f'--ds {settings.ds}: {path} must be a number or "auto", not {value!r}.')
        if name in origins and getattr(settings, name) != value:
            raise UserError(
                f"{origins[name]} {getattr(settings, name)}, but {path} in {settings.ds} makes it {value}. "
                'Set that to "auto", or make the two agree.'
            )
        settings = replace(settings, **{name: value})
        origins[name] = f"{path} is"
    return settings


def adam_options(settings: Settings) -> dict[str, Any]:
    return {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}


def complete(
    config: Config, settings: Settings, *, replicated: bool, steps: int, ranks: int, hidden: int, device: str
) -> Config:
    """What DeepSpeed is given. `replicated` says that every rank keeps all the weights gathered."""
    if not replicated:
        _check_shardable(config)
    if explicit(config, "zero_optimization.stage") == 3:
        ours = dict.fromkeys(
            ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "sub_group_size"), "auto"
        )
        defaults = ours | {
            "memory_efficient_linear": not replicated,
            "contiguous_gradients": False,  # a reduce-scatter does not use that copy of them
        }
        if replicated and "allgather_sequential" not in config["zero_optimization"]:
            defaults["stage3_allgather_sequential"] = True  # or the first pass gathers them all into a spare buffer
        config = config | {"zero_optimization": defaults | config["zero_optimization"]}
    autos = {
        "reduce_bucket_size": max(hidden**2, 2**22),
        "stage3_prefetch_bucket_size": max(int(0.9 * hidden**2), 2**22),
        "stage3_param_persistence_threshold": 2**40 if replicated else 10 * hidden,
        "stage3_max_reuse_distance": 0,  # otherwise DeepSpeed's bookkeeping stalls the second step of a LoRA run
        "sub_group_size": SUB_GROUP[device],
        "warmup_min_lr": 0,
        "warmup_max_lr": settings.learning_rate,
        "warmup_num_steps": max(1, settings.warmup_steps),
        "total_num_steps": steps,
    }
    config = _filled(config, autos)
    config.pop("optimizer", None)  # DeepSpeed would compile its own at start-up
    for kind in ("bf16", "fp16"):
        config[kind] = config.get(kind, {}) | {"enabled": settings.precision == kind}
    if explicit(config, "zero_optimization.stage") == 1:  # it cannot overlap when we call the step
        config["zero_optimization"]["overlap_comm"] = False
    if explicit(config, "zero_optimization.stage") in (2, 3):
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    config.setdefault("data_types", {})["keep_in_fp32_modules"] = []  # `flat_parameters` keeps them, at every stage
    _check_with_deepspeed(config, settings.ds)
    return config | {
        # Micro-batches are cut by tokens and vary in number, so we call the step ourselves.
        "managed_gradient_accumulation": False,
        "train_batch_size": ranks,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.max_grad_norm or NO_CLIPPING,
        "zero_force_ds_cpu_optimizer": False,
    }


def _check_with_deepspeed(config: Config, path: Path | None) -> None:
    """DeepSpeed's own verdict, as one message rather than a traceback from its start-up."""
    from deepspeed.runtime.precision_config import get_bfloat16_config, get_float16_config
    from deepspeed.runtime.zero.config import get_zero_config

    for check in (get_zero_config, get_bfloat16_config, get_float16_config):
        try:
            check(config)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise UserError(f"--ds {path}: DeepSpeed refuses it ({faults}).") from None


def _check_shardable(config: Config) -> None:
    """Each rank reads its own slices from disk. With these, DeepSpeed would use a copy that was made before that."""
    zero = config["zero_optimization"]
    refused = {
        "zero_hpz_partition_size": explicit(zero, "zero_hpz_partition_size") not in (None, 0, 1),
        "zero_quantized_nontrainable_weights": explicit(zero, "zero_quantized_nontrainable_weights"),
        "offload_param to nvme": explicit(zero, "offload_param.device") == "nvme",
    }
    for name in filter(refused.get, refused):
        raise UserError(f"The --ds file sets {name}, which does not work with sharded weights here. Remove it.")


def _filled(config: Config, autos: Config) -> Config:
    """An "auto" that we have no value for gets DeepSpeed's default."""
    return {
        key: _filled(value, autos) if isinstance(value, dict) else autos[key] if value == "auto" else value
        for key, value in config.items()
        if value != "auto" or key in autos
    }
