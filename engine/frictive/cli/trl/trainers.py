"""The keys of each TRL trainer that mean something here, with TRL's defaults and the setting that each becomes."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

from frictive.options import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

Strategy = Literal["no", "steps", "epoch"]
Sampling = Literal["random", "sequential", "group_by_length"]


def becomes(setting: str, default: Any = None) -> Any:
    """A key whose value is the setting's, unless `translation.py` derives the setting."""
    return field(default=default, metadata={"setting": setting})


@dataclass(frozen=True)
class MixturePart:
    """An entry of `datasets`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: NonNegativeFloat | None = None


@dataclass(frozen=True)
class Trainer:
    """What all trainers share. It also serves the methods that TRL does not have."""

    model_name_or_path: str | None = becomes("model")
    dataset_name: str | None = becomes("data")
    dataset_config: str | None = becomes("data")
    dataset_train_split: str = becomes("data", "train")
    datasets: tuple[MixturePart, ...] = becomes("data", ())
    output_dir: str | None = becomes("output_dir")

    per_device_train_batch_size: PositiveInt = becomes("batch_size", 8)
    gradient_accumulation_steps: PositiveInt = becomes("batch_size", 1)
    num_train_epochs: PositiveFloat = becomes("epochs", 3.0)
    max_steps: int = becomes("max_steps", -1)
    train_sampling_strategy: Sampling = becomes("shuffle", "random")
    seed: int = becomes("seed", 42)

    learning_rate: float | None = becomes("learning_rate")
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = becomes(
        "lr_schedule", "linear"
    )
    warmup_steps: NonNegativeFloat = becomes("warmup_steps", 0)
    warmup_ratio: Annotated[float, Ge(0), Lt(1)] = becomes("warmup_steps", 0)  # before transformers 5
    weight_decay: float = becomes("weight_decay", 0.0)
    max_grad_norm: float | None = becomes("max_grad_norm", 1.0)
    adam_beta1: float = becomes("adam_beta1", 0.9)
    adam_beta2: float = becomes("adam_beta2", 0.999)
    adam_epsilon: float = becomes("adam_epsilon", 1e-8)
    router_aux_loss_coef: float | None = becomes("router_aux_loss_coef")

    use_peft: bool = becomes("lora_r", False)
    lora_r: PositiveInt = becomes("lora_r", 16)
    lora_alpha: float = becomes("lora_alpha", 32)
    lora_target_modules: str | list[str] | None = becomes("lora_targets")
    lora_target_parameters: str | list[str] | None = becomes("lora_targets")
    lora_dropout: float = 0.05
    load_in_4bit: bool = becomes("quantize", False)

    bf16: bool | None = becomes("precision")
    fp16: bool = becomes("precision", False)
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = becomes("precision", "float32")
    deepspeed: str | None = becomes("ds")

    eval_strategy: Strategy = becomes("eval_data", "no")
    dataset_test_split: str = becomes("eval_data", "test")
    test_split_size: Annotated[float, Gt(0), Lt(1)] | None = becomes("held_out")
    eval_steps: NonNegativeFloat | None = becomes("eval_every")
    logging_steps: NonNegativeFloat = 10  # the default of eval_steps
    eval_on_start: bool = becomes("eval_on_start", False)
    load_best_model_at_end: bool = becomes("keep_best", False)
    metric_for_best_model: str | None = becomes("keep_best")
    greater_is_better: bool | None = becomes("keep_best")

    save_strategy: Strategy | Literal["best"] = becomes("save_every", "steps")
    save_steps: NonNegativeFloat = becomes("save_every", 500)
    save_total_limit: NonNegativeInt | None = becomes("keep_checkpoints")
    report_to: str | list[str] = becomes("report_to", "none")

    # The launcher's. They say how many ranks share a batch.
    num_processes: PositiveInt | None = None
    nproc_per_node: PositiveInt | Literal["auto", "gpu"] | None = None
    nnodes: PositiveInt = 1
    env: dict[str, str] | None = None


@dataclass(frozen=True)
class Offline(Trainer):
    max_length: PositiveInt | None = becomes("max_length", 1024)


@dataclass(frozen=True)
class SFT(Offline):
    learning_rate: float = becomes("learning_rate", 2e-5)
    loss_type: Literal["nll", "chunked_nll"] = "nll"
    dataset_text_field: str = becomes("columns", "text")
    shuffle_dataset: bool = becomes("shuffle", False)
    assistant_only_loss: bool = becomes("assistant_only_loss", False)


@dataclass(frozen=True)
class Preference(Offline):
    learning_rate: float = becomes("learning_rate", 1e-6)
    beta: float = becomes("beta", 0.1)


@dataclass(frozen=True)
class DPO(Preference):
    loss_type: str | tuple[str, ...] = becomes("loss", ("sigmoid",))
    loss_weights: list[float] | None = becomes("sft_weight")
    label_smoothing: float = becomes("label_smoothing", 0.0)


@dataclass(frozen=True)
class IPO(DPO):
    loss_type: str | tuple[str, ...] = becomes("loss", ("ipo",))  # the method's name says so


@dataclass(frozen=True)
class KTO(Preference):
    loss_type: str = becomes("loss", "kto")
    desirable_weight: float = becomes("desirable_weight", 1.0)
    undesirable_weight: float = becomes("undesirable_weight", 1.0)
    train_sampling_strategy: Sampling = becomes("shuffle", "sequential")


@dataclass(frozen=True)
class ORPO(Preference):
    max_completion_length: int | None = None  # TRL reads it only for encoder-decoder models


@dataclass(frozen=True)
class CPO(Preference):
    max_completion_length: int | None = None  # as in ORPO
    loss_type: Literal["simpo"] = "simpo"  # the method's name says so
    simpo_gamma: float = becomes("simpo_gamma", 0.5)
    cpo_alpha: float = becomes("cpo_alpha", 1.0)
    label_smoothing: float = becomes("label_smoothing", 0.0)


@dataclass(frozen=True)
class Reward(Offline):
    learning_rate: float = becomes("learning_rate", 1e-4)
    center_rewards_coefficient: float | None = becomes("center_rewards")


@dataclass(frozen=True)
class GRPO(Trainer):
    learning_rate: float = becomes("learning_rate", 1e-6)
    shuffle_dataset: bool = becomes("shuffle", True)

    reward_model_name_or_path: str | None = becomes("reward")
    reward_funcs: str | list[str] | None = becomes("reward")
    reward_weights: list[float] | None = becomes("reward")

    num_generations: PositiveInt = becomes("group_size", 8)
    generation_batch_size: PositiveInt | None = becomes("batch_size")
    steps_per_generation: PositiveInt | None = becomes("batch_size")
    num_iterations: int = becomes("updates", 1)
    max_completion_length: PositiveInt = becomes("max_new_tokens", 512)
    max_prompt_length: PositiveInt | None = becomes("max_length")  # before TRL 1
    max_tool_calling_iterations: NonNegativeInt | None = becomes("max_turns")
    temperature: float = becomes("temperature", 1.0)
    top_p: float = becomes("top_p", 1.0)
    top_k: int = becomes("top_k", 0)

    loss_type: str = becomes("loss", "dapo")
    beta: float = becomes("beta", 0.0)
    epsilon: float = becomes("epsilon", 0.2)
    epsilon_high: float | None = becomes("epsilon_high")
    importance_sampling_level: str = becomes("ratio", "token")
    scale_rewards: Literal["group", "batch", "none"] | bool = becomes("scale_rewards", "group")
    mask_truncated_completions: bool = becomes("mask_truncated", False)

    use_vllm: bool = becomes("sampler", False)
    vllm_mode: Literal["colocate", "server"] = becomes("vllm", "colocate")
    vllm_server_base_url: str | None = becomes("vllm")
    vllm_server_host: str = becomes("vllm", "0.0.0.0")
    vllm_server_port: int = becomes("vllm", 8000)
    vllm_tensor_parallel_size: PositiveInt = becomes("vllm_tensor_parallel_size", 1)
    vllm_importance_sampling_mode: str = "sequence_mask"


# By the name of our method's class, or of one that it inherits from.
TRAINERS: dict[str, type[Trainer]] = {
    "SFT": SFT,
    "DPO": DPO,
    "IPO": IPO,
    "KTO": KTO,
    "ORPO": ORPO,
    "SimPO": CPO,
    "Reward": Reward,
    "GRPO": GRPO,
    "Online": Trainer,
    "Method": Offline,
}
# Names from earlier releases of TRL and transformers, which many published files still have.
FORMER_NAMES = {"torch_dtype": "dtype", "max_seq_length": "max_length", "evaluation_strategy": "eval_strategy"}
