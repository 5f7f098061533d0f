"""Notes on how a run will differ from TRL's although every key is supported, for example through a default."""

from collections.abc import Collection, Iterator

from frictive.cli.trl.trainers import GRPO, KTO, Trainer


def differences(keys: Trainer, written: Collection[str]) -> Iterator[str]:
    """`written` names the keys that the file has."""
    if keys.use_peft and keys.lora_dropout:
        yield f"lora_dropout: it is 0, not {keys.lora_dropout}, since rows that share a token would share its noise."
    if not keys.use_peft and (unused := [key for key in written if key.startswith("lora_")]):
        yield f"{', '.join(unused)}: ignored without use_peft, as in TRL."
    if keys.train_sampling_strategy == "group_by_length":
        yield "train_sampling_strategy: rows are never padded, so they are not grouped by length."
    if keys.save_strategy != "no" and not keys.save_total_limit and {"save_strategy", "save_steps"} & {*written}:
        yield "save_total_limit: without it, the last two checkpoints stay. TRL would keep them all."
    if isinstance(keys, KTO):
        yield "A pair counts as one row, where TRL makes two. The KL baseline covers the whole step."
    if isinstance(keys, GRPO) and keys.use_vllm:
        if keys.vllm_mode == "colocate":
            yield "use_vllm: vLLM samples if it is installed and fits. --sampler vllm insists on it."
        if keys.vllm_importance_sampling_mode != "token_truncate":
            yield "vllm_importance_sampling_mode: it is always token_truncate."
