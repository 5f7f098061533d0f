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
    """The model: a Hugging Face Hub id, a local folder, or a PEFT adapter."""
    data: "Data | None"
    """A path, a Hub id, a `datasets.Dataset`, a list of dictionaries, or a list of those. (source, 0.5) weighs one."""
    max_length: int | None
    """The most tokens in a prompt and its reply together. A longer prompt loses its oldest text. By default 2048, or
    the model's limit if that is lower."""
    eval_data: "Data | None"
    """Rows to evaluate on, before and after training. Several sources are evaluated together, and also one by one."""
    held_out: float
    """Set this fraction of `data` aside for evaluation, such as 0.05. Rows with the same prompt or dialogue are never
    split between training and evaluation."""
    eval_every: int | Literal["epoch"] | None
    """Also evaluate every N steps, or after each epoch. With `keep_best`, the default is ten times in a run."""
    eval_on_start: bool
    """Evaluate before training too. The result is logged as step 0."""
    eval_samples: int | None
    """How many held-out prompts the model answers at each evaluation, for you to read in samples.jsonl. By default 2,
    or 0 if the weights are sharded."""
    eval_sample_tokens: int
    """The most tokens in each of those answers. Online methods log their evaluation's completions instead."""
    keep_best: str | None
    """Save the step with the best value of this held-out metric, such as "loss". "NAME:min" or "NAME:max" also work."""
    patience: int | None
    """Stop once this many evaluations in a row have not improved the `keep_best` metric."""
    reference: str | Path | None
    """The frozen model that the policy is compared with. By default, `model` as it is before training."""
    ds: str | Path | None
    """A DeepSpeed configuration file. By default, the packaged one for ZeRO stage 3."""
    output_dir: str | Path | None
    """The folder for the model, logs and checkpoints. By default, one under runs/ that is named after the settings."""
    cache_dir: str | Path | None
    """Where the reference's log-probabilities are cached between runs. By default, ~/.cache/frictive."""
    max_steps: int | None
    """Train for this many optimiser steps. It overrides `epochs`."""
    epochs: float
    """Train for this many passes over the data."""
    batch_size: int
    """The number of rows in one optimiser step, summed over all ranks. Gradient accumulation is automatic."""
    shuffle: bool
    """Shuffle the rows before each epoch."""
    group_by_prompt: bool
    """Keep rows with one prompt side by side, up to half a batch, so that they share it. Off with `shuffle=False`."""
    seed: int
    """The random seed for the order of the rows, for sampling, and for new weights such as an adapter's."""
    learning_rate: float | None
    """The peak learning rate. By default the method's own, which is ten times as high with LoRA."""
    lr_schedule: Literal["cosine", "linear", "constant"]
    """How the learning rate changes after the warm-up."""
    warmup_steps: int | float
    """The number of steps over which the learning rate rises from 0. A value below 1 is a fraction of the run."""
    adam_beta1: float
    """AdamW's β1, the decay rate of the gradient's running mean."""
    adam_beta2: float
    """AdamW's β2, the decay rate of the squared gradient's running mean."""
    adam_epsilon: float
    """AdamW's ε, which is added to the update's denominator."""
    weight_decay: float
    """AdamW's weight decay. It applies to matrices, and not to biases or norms."""
    max_grad_norm: float
    """Clip the gradient to this norm. 0 turns clipping off."""
    router_aux_loss_coef: float | None
    """For a mixture of experts, the weight of the load-balancing loss. By default the value in the model's config, or 0
    for PPO and reward models."""
    decision_weight: float
    """The weight of the loss that teaches a friction agent when to speak. It applies if the data has silent rows."""
    lora_r: int
    """The rank of a LoRA (low-rank adaptation) adapter. With 0, all weights are trained."""
    lora_alpha: float | None
    """LoRA's α. The adapter's update is multiplied by α divided by the rank. By default, twice the rank."""
    lora_targets: Sequence[str]
    """The modules that LoRA adapts, such as q_proj or experts. By default all-linear, which is every linear layer
    except the output head."""
    quantize: Literal["nf4"] | None
    """Keep the frozen model's linear layers in 4 bits (QLoRA). It needs `lora_r`."""
    precision: Literal["bf16", "fp16", "fp32"] | None
    """The floating-point type to compute in. By default bf16 on a GPU (fp16 before the A100), and fp32 on a CPU."""
    max_tokens: int | None
    """The most tokens in a micro-batch, counting a shared prefix once. By default it is chosen from the free memory. It
    changes the result only by rounding."""
    checkpointed_layers: int | None
    """How many layers use gradient checkpointing, which saves memory and costs time. By default, as few as memory
    allows."""
    report_to: Sequence[Literal["tensorboard", "wandb"]]
    """Also send the metrics to these trackers. By default they are only written to metrics.jsonl."""
    save_every: int | Literal["epoch"] | None
    """Save a checkpoint every N steps, or after each epoch. One is saved every half hour in any case."""
    save_last: bool | None
    """Save a checkpoint of the last step, from which a finished run can train further."""
    keep_checkpoints: int
    """How many checkpoints to keep. Older ones are deleted."""
    time_limit: str | float | None
    """Save and stop after this long: 90 (seconds), "30m", "4h" or "3:50:00". The same call then resumes."""

    # faaf, dpo, ipo, kto, simpo, orpo, grpo, ppo, far, grfr, fpp, retas
    beta: float
    """How closely the policy is held to the reference. For an online method, the weight of the KL penalty."""

    # faaf
    terms: Literal["both", "conditioned", "unconditioned"]
    """Which margins the loss uses: the one with the frictive state (conditioned), the one without it (unconditioned),
    or both. Using only one gives the paper's ablations."""
    reduction: Literal["mean", "sum"]
    """How a reply's per-token log-ratios are combined. The authors' code takes the mean, and their paper the sum."""
    score_state: bool
    """Include the frictive state's tokens in the loss. If this is off, the state is only context."""

    # dpo, ipo, kto, grpo, grfr, fpp, retas
    loss: DPOLoss | GRPOLoss | Literal["kto", "apo_zero_unpaired"]
    """The variant of DPO's, KTO's or GRPO's loss."""

    # dpo, ipo, simpo, fpp
    label_smoothing: float
    """The share of labels taken to be wrong, for SimPO and for DPO's robust and exo_pair."""

    # dpo, ipo, fpp
    sft_weight: float
    """Add the supervised fine-tuning (SFT) loss on the chosen reply, with this weight."""

    # kto
    desirable_weight: float
    """The weight of a good reply's loss."""
    undesirable_weight: float
    """The weight of a bad reply's loss."""

    # simpo
    simpo_gamma: float
    """The margin by which the chosen reply's reward should exceed the rejected reply's."""
    cpo_alpha: float
    """Add the supervised fine-tuning (SFT) loss on the chosen reply, with this weight."""

    # sft
    assistant_only_loss: bool
    """In a conversation, train only on the assistant's turns. If this is off, every token counts, as in TRL."""

    # reward
    center_rewards: float
    """The weight of a penalty that keeps the rewards centred on 0."""

    # grpo, ppo, far, grfr, retas
    reward: RewardSource | Sequence[RewardSource]
    """Each is a function, a built-in's name, FILE.py:FUNCTION or a reward model; (reward, weight) weighs it."""
    group_size: int
    """How many completions to sample for each prompt."""
    max_new_tokens: int
    """The most tokens in a completion. In an episode of several turns, this limits each turn."""
    tools: Code | Sequence[Code]
    """Functions that the model may call, as TRL's `tools`."""
    environment: Code | Mapping[str, Code] | None
    """As TRL's `environment_factory`: a class or a factory, or several by the names in the column `environment`."""
    max_turns: int | None
    """The most turns that the model takes in an episode. By default, as many as fit in `max_length`."""
    max_result_tokens: int
    """A tool's result is truncated to this many tokens."""
    tool_timeout: float
    """Seconds to wait for a tool. After that, the model is told that the tool did not answer."""
    tools_on_main_thread: bool
    """Call tools and environments one at a time on the main thread, as TRL does. Use it if your code is not
    thread-safe."""
    temperature: float
    """The sampling temperature. The loss computes its log-probabilities at the same temperature."""
    top_p: float
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    top_k: int
    """Sample only from this many of the most likely tokens. 0 keeps them all."""
    updates: int
    """How many optimiser steps to take on each batch of completions, like TRL's num_iterations."""
    epsilon: float
    """The ratio of the new policy's probability to the old one's is clipped to 1 ± ε."""
    mask_truncated: bool
    """Leave out of the loss any completion that `max_new_tokens` cut off."""
    max_idle_rollouts: int
    """Stop with an error if the rewards give no gradient in this many rounds of sampling in a row. Raise it if rewards
    are rare."""
    sampler: Literal["auto", "builtin", "vllm"]
    """What generates the completions in the training process. auto uses vLLM on a GPU if it is installed and fits in
    memory, and otherwise the built-in sampler."""
    vllm_tensor_parallel_size: int | None
    """How many GPUs vLLM splits the model over, when it runs in the training process. By default, as few as it
    needs."""
    vllm: str | None
    """The URL of a vLLM server that generates the completions. By default, the training process generates them."""

    # grpo, grfr, retas
    epsilon_high: float | None
    """Clip the ratio above at 1 plus this value, which by default is `epsilon`. With the loss cispo, it is the cap on
    the ratio itself, such as 5."""
    ratio: Literal["token", "sequence"]
    """Whether the importance ratio is computed for each token or for each whole completion."""
    scale_rewards: Literal["group", "batch", "none"]
    """Divide the advantages by the standard deviation of the group's rewards, of the batch's, or not at all."""
    dynamic_sampling: bool
    """Replace any prompt whose completions all get the same reward, since it gives no gradient. This is from DAPO."""
    max_sampling_rounds: int
    """The most rounds of sampling that `dynamic_sampling` may take to fill a batch, including the first."""

    # ppo, far
    gamma: float
    """The discount factor for future rewards."""
    gae_lambda: float
    """The λ of generalised advantage estimation (GAE)."""
    value_weight: float
    """The weight of the value head's loss."""
    value_clip: float
    """In the value loss, each prediction is clipped to within this distance of its value at sampling time."""

    # far, grfr, retas
    endpoint: str | None
    """The URL of an OpenAI-compatible server that hosts the teacher, judge or opponent. The API key is read from
    FRICTIVE_API_KEY."""
    concurrency: int
    """The most requests to send to a server at once."""
    timeout: float
    """Seconds to wait for a server's reply before trying again."""
    thinking_tokens: int
    """Extra tokens to allow in each reply from `endpoint`, for a model that reasons before it answers."""
    request: Mapping[str, Any] | str
    """A JSON object of extra fields for each request to `endpoint`. Set a field to null to leave it out."""

    # far, grfr
    scorer: str | None
    """What rates the friction in a reply: a language model as judge, a natural language inference (NLI) model, a reward
    model or FILE.py:FUNCTION. With `endpoint`, it is the judge's name there."""
    prompt_file: str | Path | None
    """Prompts for a judge, in place of those that `frictive eval scorer --print-prompts` shows."""
    friction_weight: float
    """The weight of the friction reward, which is added to the task's. The paper calls it α in FAR and λ in GRFR."""
    needless_cost: float
    """The penalty for intervening when there is no risk."""
    disobedience: float
    """The bonus for resisting a harmful or misinformed instruction, and the penalty for following one."""

    # fpp
    reference_free: bool
    """Compare the two replies' log-probabilities directly, with no reference model, as the paper describes."""

    # retas
    format_weight: float
    """The weight of the reward for writing a thesis, an antithesis and a synthesis in the required form."""
    attribution_weight: float
    """The weight of the reward for naming the right cause of the failure."""
    answer_weight: float
    """The weight of the reward for a correct answer after the model's chosen action has been carried out."""
    answerer: str | None
    """The frozen model that answers the question again after a Search or Revise action. By default, `model` as it was
    before SFT."""
    stages: Literal["both", "sft", "grpo"]
    """Which stages to run. Running only one gives the paper's ablations."""
    sft_epochs: float
    """The length of ReTAS's SFT stage in passes over the data."""
    sft_steps: int | None
    """The length of the SFT stage, in optimiser steps. It overrides `sft_epochs`."""
    sft_learning_rate: float | None
    """The peak learning rate of the SFT stage. By default, that of `frictive train sft`."""
    sft_batch_size: int | None
    """The number of rows in a step of the SFT stage. By default, `batch_size`."""
