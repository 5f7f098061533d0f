"""The keywords of `frictive.train`, for editors and type checkers. A test holds them equal to the settings."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from frictive_kernels.variants import DPOLoss, GRPOLoss

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

DataSource: TypeAlias = "str | Path | Dataset | DatasetDict | Sequence[Mapping[str, Any]]"
Data: TypeAlias = "DataSource | Sequence[DataSource | tuple[DataSource, float]]"
Code: TypeAlias = str | Path | Callable[..., Any]
RewardSource: TypeAlias = Code | tuple[Code, float]


class TrainKeywords(TypedDict, total=False):
    """Those that every method takes, and then each method's own."""

    columns: Mapping[str, str] | Sequence[str]
    """Other names for columns, such as {"prompt": "question"}."""
    model: str | Path
    """A Hub id or a folder. A PEFT adapter works."""
    data: "Data | None"
    """A path, a Hub id, a `datasets.Dataset`, a list of dictionaries, or a list of those. (source, 0.5) weighs one."""
    max_length: int | None
    """The longest sequence; the oldest dialogue is dropped to fit. By default 2048, or the model's limit if lower."""
    eval_data: "Data | None"
    """Held-out rows, evaluated at the start and the end. Several sources are evaluated as one set, and each alone."""
    held_out: float
    """Evaluate on this share of `data`, such as 0.05. Rows with one dialogue or prompt stay on one side."""
    eval_every: int | Literal["epoch"] | None
    """Also evaluate after every this many steps, or each epoch. With `keep_best`, by default each tenth of the run."""
    eval_on_start: bool
    """Evaluate before the first step too, as step 0."""
    eval_samples: int | None
    """Held-out prompts that the model answers at each evaluation. By default 2, or 0 if that would gather shards."""
    eval_sample_tokens: int
    """The longest of those answers. An online method shows its evaluation's own completions instead."""
    keep_best: str | None
    """Save the step with the best value of this held-out metric, such as "loss". "NAME:min" or "NAME:max" also work."""
    patience: int | None
    """End the run after this many evaluations in a row without a gain in `keep_best`."""
    reference: str | Path | None
    """Another model to serve as the reference. By default, the model as it is before training."""
    ds: str | Path | None
    """A DeepSpeed JSON file. By default, the packaged ZeRO-3 one."""
    output_dir: str | Path | None
    """By default, a folder under runs/ that is named after the settings."""
    cache_dir: str | Path | None
    """Where the reference's log-probabilities are kept. By default, ~/.cache/frictive."""
    max_steps: int | None
    """The length of the run in optimiser steps. It wins over `epochs`."""
    epochs: float
    """The length of the run in passes over the data."""
    batch_size: int
    """Rows in an optimiser step, over all ranks."""
    shuffle: bool
    """Shuffle the rows anew for each epoch."""
    group_by_prompt: bool
    """Keep rows with one prompt side by side, up to half a batch, so that they share it. Off with `shuffle=False`."""
    seed: int
    """Sets the order of the rows and any new weights."""
    learning_rate: float | None
    """AdamW's peak rate. By default the method's own, which is higher under LoRA."""
    lr_schedule: Literal["cosine", "linear", "constant"]
    """After the warm-up."""
    warmup_steps: int | float
    """Steps over which the rate rises from 0. A number below 1 is that share of the run."""
    adam_beta1: float
    """AdamW's decay of the gradient's mean."""
    adam_beta2: float
    """AdamW's decay of the squared gradient's mean."""
    adam_epsilon: float
    """Added to AdamW's denominator."""
    weight_decay: float
    """On matrices only."""
    max_grad_norm: float
    """0 turns clipping off."""
    router_aux_loss_coef: float | None
    """The weight of a mixture of experts' balance loss. By default the model's own, or 0 for PPO and reward models."""
    decision_weight: float
    """The weight of the loss on the decision to speak, if the data has silent rows."""
    lora_r: int
    """LoRA's rank. 0 trains all weights."""
    lora_alpha: float | None
    """By default, twice the rank."""
    lora_targets: Sequence[str]
    """Modules to adapt, such as q_proj or experts. By default all-linear, which is every linear layer but the head."""
    quantize: Literal["nf4"] | None
    """QLoRA: keep the frozen model's linear layers in 4 bits, with bitsandbytes. It needs a LoRA rank above 0."""
    precision: Literal["bf16", "fp16", "fp32"] | None
    """By default, bf16 on a GPU and fp32 on a CPU."""
    max_tokens: int | None
    """Tree tokens in a micro-batch. By default, from free memory. It changes the result by rounding only."""
    checkpointed_layers: int | None
    """How many layers recompute their activations in the backward pass. By default, as few as fit."""
    report_to: Sequence[Literal["tensorboard", "wandb"]]
    """Also log the metrics there. By default, nothing leaves the machine."""
    save_every: int | Literal["epoch"] | None
    """Save a checkpoint after every this many steps, or each epoch. One is also saved every half hour."""
    save_last: bool | None
    """Save a checkpoint of the last step, from which a finished run can train further."""
    keep_checkpoints: int
    """How many of the latest checkpoints stay."""
    time_limit: str | float | None
    """Save and stop after this long: 90 (seconds), "30m", "4h" or "3:50:00". The same call then resumes."""

    # faaf, dpo, ipo, kto, simpo, orpo, grpo, ppo, far, grfr, fpp, retas
    beta: float
    """How closely the policy is held to the reference. For an online method, the weight of the KL penalty."""

    # faaf
    terms: Literal["both", "conditioned", "unconditioned"]
    """The ablations keep one margin: ΔR, with φ, or ΔR′, without."""
    reduction: Literal["mean", "sum"]
    """Over a sequence's scored tokens: the mean, as the authors train, or the sum, as the paper prints."""
    score_state: bool
    """Score φ with the intervention. Otherwise it is context."""

    # dpo, ipo, kto, grpo, grfr, fpp, retas
    loss: DPOLoss | GRPOLoss | Literal["kto", "apo_zero_unpaired"]
    """The variant of DPO's, KTO's or GRPO's loss."""

    # dpo, ipo, simpo, fpp
    label_smoothing: float
    """The share of labels taken to be wrong, for SimPO and for DPO's robust and exo_pair."""

    # dpo, ipo, fpp
    sft_weight: float
    """Adds this much of SFT's loss on the chosen reply."""

    # kto
    desirable_weight: float
    """The weight of a good reply's loss."""
    undesirable_weight: float
    """The weight of a bad reply's loss."""

    # simpo
    simpo_gamma: float
    """The margin by which the chosen reply's reward should win."""
    cpo_alpha: float
    """Adds this much of SFT's loss on the chosen reply."""

    # sft
    assistant_only_loss: bool
    """In a row of `messages`, score only the assistant's turns. Otherwise every token is scored, as TRL does."""

    # reward
    center_rewards: float
    """The weight of a penalty that keeps rewards around 0."""

    # grpo, ppo, far, grfr, retas
    reward: RewardSource | Sequence[RewardSource]
    """Each is a function, a built-in's name, FILE.py:FUNCTION or a reward model; (reward, weight) weighs it."""
    group_size: int
    """Completions of each prompt."""
    max_new_tokens: int
    """The longest completion, or the longest turn of an episode."""
    tools: Code | Sequence[Code]
    """Functions that the model may call, as TRL's `tools`."""
    environment: Code | Mapping[str, Code] | None
    """As TRL's `environment_factory`: a class or a factory, or several by the names in the column `environment`."""
    max_turns: int | None
    """The assistant's turns in an episode. By default, as many as fit in `max_length`."""
    max_result_tokens: int
    """A tool's result is cut after this many tokens."""
    tool_timeout: float
    """Seconds for one call of a tool. The model is then told that it did not answer."""
    tools_on_main_thread: bool
    """Call tools and environments one at a time, as TRL does, for code that cannot run on other threads."""
    temperature: float
    """For sampling and scoring alike."""
    top_p: float
    """Sample only from the likeliest tokens that together have this probability."""
    top_k: int
    """Sample only from this many of the likeliest tokens. 0 keeps them all."""
    updates: int
    """Optimiser steps on each rollout."""
    epsilon: float
    """The ratio is clipped at 1 ± ε."""
    mask_truncated: bool
    """Do not learn from completions that `max_new_tokens` cut off."""
    max_idle_rollouts: int
    """Stop a run that can learn nothing, after this many rollouts in a row with no gradient."""
    sampler: Literal["auto", "builtin", "vllm"]
    """What samples in this process. auto takes vLLM on a GPU, if it is installed and fits."""
    vllm_tensor_parallel_size: int | None
    """Ranks over which vLLM in this process splits the model. By default, as few as it needs."""
    vllm: str | None
    """The URL of a vLLM server to sample from. By default, this process samples."""

    # grpo, grfr, retas
    epsilon_high: float | None
    """The upper clip, by default `epsilon`. For cispo it is the cap on the ratio itself, such as 5."""
    ratio: Literal["token", "sequence"]
    """One importance ratio for each token, or for each sequence."""
    scale_rewards: Literal["group", "batch", "none"]
    """Whose standard deviation divides the advantages."""
    dynamic_sampling: bool
    """As in DAPO, a prompt whose completions all earn the same is replaced by another."""
    max_sampling_rounds: int
    """How often `dynamic_sampling` may sample for one rollout, counting the first time."""

    # ppo, far
    gamma: float
    """The discount."""
    gae_lambda: float
    """GAE's λ."""
    value_weight: float
    """Of the value loss."""
    value_clip: float
    """How far a value may move from the rollout's before its loss stops falling."""

    # far, grfr, retas
    endpoint: str | None
    """An OpenAI-compatible server for the teacher, judge or opponent. Its key is read from FRICTIVE_API_KEY."""
    concurrency: int
    """Calls to a server at once."""
    timeout: float
    """Seconds for one call to a server, which is then tried again."""
    thinking_tokens: int
    """Added to each call's limit, on the `endpoint`, for a model that reasons first."""
    request: Mapping[str, Any] | str
    """A JSON object of further fields for each call to the `endpoint`. A null takes one of ours out."""

    # far, grfr
    scorer: str | None
    """A judge, an NLI model, a reward model or FILE.py:FUNCTION; or a judge's name on the `endpoint`."""
    prompt_file: str | Path | None
    """Prompts for a judge, in place of those that `frictive eval scorer --print-prompts` shows."""
    friction_weight: float
    """FAR's α, and GRFR's λ."""
    needless_cost: float
    """What an intervention costs where there is no risk."""
    disobedience: float
    """What resisting a harmful or misinformed instruction earns, and what complying with it costs."""

    # fpp
    reference_free: bool
    """Take the difference of the two log-probabilities themselves, as the paper describes it."""

    # retas
    format_weight: float
    """Of the reward for the thesis, antithesis and synthesis."""
    attribution_weight: float
    """Of the reward for the right label."""
    answer_weight: float
    """Of the reward for a right answer once the action has been carried out."""
    answerer: str | None
    """Answers again after Search or Revise, and is not trained. By default `model`, as it was before SFT."""
    stages: Literal["both", "sft", "grpo"]
    """The ablations leave one out."""
    sft_epochs: float
    """The length of ReTAS's SFT stage in passes over the data."""
    sft_steps: int | None
    """It wins over `sft_epochs`."""
    sft_learning_rate: float | None
    """By default SFT's own."""
    sft_batch_size: int | None
    """By default, `batch_size`."""
