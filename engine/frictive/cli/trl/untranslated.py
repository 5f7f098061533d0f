"""TRL's keys that have no setting here. Each is harmless, accepted with a note, or refused."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

_HARMLESS = {
    "speed and memory": """
        activation_checkpointing activation_checkpointing_kwargs activation_offloading attn_implementation
        auto_find_batch_size bnb_4bit_quant_storage cache_implementation ds3_gather_for_generation
        gradient_checkpointing gradient_checkpointing_kwargs liger_kernel_config pad_to_multiple_of pad_token
        padding_free padding_value precompute_ref_batch_size precompute_ref_log_probs tf32 torch_compile
        torch_compile_backend torch_compile_mode torch_empty_cache_steps transformers_continuous_batching_config
        use_cache use_liger_kernel use_transformers_continuous_batching use_transformers_paged vllm_enable_sleep_mode
        vllm_gpu_memory_utilization vllm_group_port vllm_max_model_length vllm_model_impl vllm_server_timeout""",
    "loading": """
        dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
        dataloader_pin_memory dataloader_prefetch_factor dataset_num_proc label_names length_column_name
        lora_task_type remove_unused_columns""",
    "ranks": """
        accelerator_config ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters
        ddp_static_graph ddp_timeout fsdp fsdp_config full_determinism ignore_bias_buffers local_rank machine_rank
        main_process_ip main_process_port master_addr master_port node_rank num_machines""",
    "logs": """
        debug disable_tqdm include_num_input_tokens_seen log_completions log_completions_hub_repo log_level
        log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_dir logging_first_step
        logging_nan_inf_filter logging_strategy num_completions_to_print project run_name skip_memory_metrics
        trackio_bucket_id trackio_space_id trackio_static_space_id""",
    "evaluation": """
        batch_eval_metrics bf16_full_eval do_eval do_predict do_train eval_accumulation_steps eval_do_concat_batches
        eval_packing eval_use_gather_object fp16_full_eval generate_during_eval include_for_metrics
        per_device_eval_batch_size prediction_loss_only""",
    "checkpoints": """
        enable_jit_checkpoint ignore_data_skip overwrite_output_dir restore_callback_states_from_checkpoint
        save_on_each_node save_only_model save_safetensors""",
    "details of an option that is noted or refused": """
        entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target f_alpha_divergence_coef hub_always_push
        hub_model_id hub_private_repo hub_revision hub_strategy hub_token packing_strategy ref_model_mixup_alpha
        ref_model_sync_steps sapo_temperature_neg sapo_temperature_pos vespo_k_neg vespo_k_pos vespo_lambda_neg
        vespo_lambda_pos""",
}
HARMLESS = frozenset(" ".join(_HARMLESS.values()).split())  # they cannot change the weights, but for rounding


@dataclass(frozen=True)
class Fixed:
    """A behaviour that Frictive cannot change, and the values of TRL's key that match it. Empty values match too."""

    behaviour: str
    values: tuple[Any, ...] = ()
    only_with: str = ""  # the switch without which TRL does not read the key

    def allows(self, written: Any) -> bool:
        for value in self.values:
            with suppress(ValidationError):
                if TypeAdapter(type(value)).validate_python(written) == value:
                    return True
        return written in (None, "", [], {})


OFF = (False,)
ON = (True,)
READ_WHOLE = Fixed("all rows are read before the first step", OFF)

NOTED = {
    "packing": Fixed(
        "rows are never padded, so nothing is packed. The batch size counts rows, where TRL's counts packed "
        "sequences, so an epoch has more and smaller steps",
        OFF,
    ),
    "disable_dropout": Fixed("dropout is always off, since rows that share a token would share its noise", ON),
    "eos_token": Fixed("a turn ends as the chat template ends it, and plain text with the tokenizer's own token"),
    "truncation_mode": Fixed("a long row loses its end if all of it is scored, and otherwise its oldest dialogue"),
    "data_seed": Fixed("the order of the rows comes from `seed`"),
    "dataset_streaming": READ_WHOLE,
    "streaming": READ_WHOLE,
    "eval_delay": Fixed("evaluations are not delayed", (0.0,)),
    "num_generations_eval": Fixed("an evaluation samples as many completions as training does"),
    "push_to_hub": Fixed("nothing is uploaded. The model is saved in the run's folder, under model/", OFF),
    "trust_remote_code": Fixed("a model's own code is never run, so transformers must know its architecture", OFF),
    "use_cpu": Fixed("a GPU is used if one is visible. To hide it, set CUDA_VISIBLE_DEVICES to nothing", OFF),
    "accelerate_config": Fixed("it is not read. The weights are sharded as far as memory needs, or as --ds says"),
    "use_bnb_nested_quant": Fixed("the 4-bit weights' scales are not quantised again", OFF, "load_in_4bit"),
}

ADAMW = "the optimiser is AdamW, with 32-bit states"
NO_ENTROPY_BONUS = "there is no entropy bonus"
SAMPLING = "sampling takes only temperature, top_p and top_k"
SAMPLER_RATIO = "each token's ratio to vLLM's probability is applied, and capped at 3"
PLAIN_LORA = "a new adapter is plain LoRA"

REFUSED = {
    "optim": Fixed(ADAMW, ("adamw_torch_fused", "adamw_torch", "adamw_apex_fused", "paged_adamw_32bit", "paged_adamw")),
    "optim_args": Fixed(ADAMW),
    "optim_target_modules": Fixed(ADAMW),
    "lr_scheduler_kwargs": Fixed("a schedule takes no options. For a floor, name WarmupCosineLR in a --ds file"),
    "average_tokens_across_devices": Fixed("a loss is always averaged over all ranks", ON),
    "label_smoothing_factor": Fixed("the cross-entropy is not smoothed", (0.0,)),
    "neftune_noise_alpha": Fixed("rows that share a token would share its noise"),
    "dataloader_drop_last": Fixed("an epoch's last step takes the rows that are left", OFF),
    "parallelism_config": Fixed("each rank holds whole sequences"),
    "resume_from_checkpoint": Fixed(
        "the same command resumes a run. To start from the weights in a checkpoint of TRL's, pass it as --model",
        (True, False),
    ),
    "model_revision": Fixed("a Hub id means its main branch. Download the revision, and pass its folder", ("main",)),
    "model_init_kwargs": Fixed("a model loads as its config.json says. For its precision, set bf16 or fp16"),
    "is_encoder_decoder": Fixed("only decoders train", OFF),
    "chat_template_path": Fixed("the tokenizer's own template is used. Save yours into the model's folder"),
    "chat_template_kwargs": Fixed("they are read from the data. Put them in a column chat_template_kwargs"),
    "dataset_kwargs": Fixed("rows are always tokenised from their text"),
    "completion_only_loss": Fixed("a prompt is never scored. To score all of a row, give it as `text`", ON),
    "lora_modules_to_save": Fixed(f"{PLAIN_LORA}, with no other weights that train", (), "use_peft"),
    "use_rslora": Fixed(f"{PLAIN_LORA}. For the same scale, multiply lora_alpha by √r", OFF, "use_peft"),
    "use_dora": Fixed(PLAIN_LORA, OFF, "use_peft"),
    "load_in_8bit": Fixed("weights are quantised to 4 bits or not at all. Set load_in_4bit", OFF),
    "bnb_4bit_quant_type": Fixed("4-bit weights are nf4", ("nf4",), "load_in_4bit"),
    "sync_ref_model": Fixed("the reference stays as it was at the start", OFF),
    "ld_alpha": Fixed("all tokens of a reply weigh the same", (1.0,)),
    "use_weighting": Fixed("a pair is weighed only by its column `weight`", OFF),
    "f_divergence_type": Fixed("the divergence is the reverse KL", ("reverse_kl",)),
    "discopop_tau": Fixed("DiscoPOP's temperature is 0.05", (0.05,)),
    "alpha": Fixed("SimPO's reward is the plain mean log-probability, without AlphaPO's shaping", (0.0,)),
    "cast_lm_head_to_fp32": Fixed("the head's weights have the model's precision", OFF),
    "min_p": Fixed(SAMPLING, (0.0,)),
    "repetition_penalty": Fixed(SAMPLING, (1.0,)),
    "generation_kwargs": Fixed(SAMPLING),
    "vllm_structured_outputs_regex": Fixed(SAMPLING, (), "use_vllm"),
    "delta": Fixed("the ratio is clipped only by epsilon and epsilon_high"),
    "multi_objective_aggregation": Fixed("rewards are summed, and then normalised", ("sum_then_normalize",)),
    "top_entropy_quantile": Fixed("every sampled token is trained on", (1.0,)),
    "entropy_coef": Fixed(NO_ENTROPY_BONUS, (0.0,)),
    "use_adaptive_entropy": Fixed(NO_ENTROPY_BONUS, OFF),
    "off_policy_mask_threshold": Fixed("no completion is masked for being off-policy"),
    "use_bias_correction_kl": Fixed("the KL penalty is always weighed by the importance ratio", ON),
    "vllm_importance_sampling_correction": Fixed(SAMPLER_RATIO, ON, "use_vllm"),
    "vllm_importance_sampling_cap": Fixed(SAMPLER_RATIO, (3.0,), "use_vllm"),
    "vllm_importance_sampling_clip_max": Fixed(SAMPLER_RATIO, (3.0,), "use_vllm"),
    "vllm_importance_sampling_clip_min": Fixed(SAMPLER_RATIO, (), "use_vllm"),
}
