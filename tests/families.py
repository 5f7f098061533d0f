"""The major families of open models, tiny, as their checkpoints are: multimodal ones with towers and a processor."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny

MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
LATENT = {
    **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"num_key_value_heads": 4, "head_dim": "unset"},
}
SPARSE = ROUTED | LATENT | {"index_n_heads": 2, "index_head_dim": 16}
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "rope_theta": 1e4,
    },
    "original_max_position_embeddings": 59,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    **{"sliding_window": 24, "global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0},
    **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": tiny.VOCABULARY},
}
LLAMA4 = {"attention_chunk_size": 24, "num_local_experts": 2, "intermediate_size_mlp": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
TEXT = {
    "llama": {"tie_word_embeddings": True},
    "llama4_text": LLAMA4,
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS | SHARED_EXPERT,
    "gemma3_text": MIXED,
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "deepseek_v3": ROUTED | LATENT,
    "glm4_moe": ROUTED,
    "phi3": {},
    "olmo3": MIXED,
    "granite": {"logits_scaling": 3.0},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 2}
LLAMA4_TOWER = PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# The text model's settings, and the vision tower's.
MULTIMODAL = {
    "llama4": (LLAMA4, LLAMA4_TOWER),
    "qwen3_5": (DELTA_NET, QWEN_TOWER),
    "qwen3_5_moe": (DELTA_NET | EXPERTS | SHARED_EXPERT | {"intermediate_size": "unset"}, QWEN_TOWER),
    "gemma3": (MIXED, PATCHES),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": ({"model_type": "ministral3"}, PATCHES | {"head_dim": 8}),
}
TWO_CLASSES = ("llama4", "qwen3_5", "qwen3_5_moe")  # `AutoModelForCausalLM` loads their text model alone
ALL = [*TEXT, *MULTIMODAL]
PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 28, "width": 28}}
GENERATION = {"do_sample": True, "temperature": 0.6, "top_k": 20}


def model(family, **changes):
    if family in TEXT:
        built = tiny.model(family, **TEXT[family] | changes)
    else:
        text, vision = MULTIMODAL[family]
        text = {name: value for name, value in (tiny.SIZES | text | changes).items() if value != "unset"}
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
        built = AutoModelForImageTextToText.from_config(config).eval()
    for name, buffer in built.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(5.0, 5.1)  # as in real routers, 16 bits would change which experts are picked
    return built


def save(family, folder="base", dtype=torch.float32, extra=None, **changes):
    """`extra` are tensors that the class does not load."""
    built = model(family, **changes)
    built.generation_config.update(**GENERATION)
    tiny.save(folder, built)
    if dtype != torch.float32:  # through a load, so that `transformers` keeps in fp32 what it wants to
        load(folder, dtype).save_pretrained(folder)
    if extra:
        save_file(tensors(folder) | extra, Path(folder, "model.safetensors"), {"format": "pt"})
    if family in MULTIMODAL:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(Path(folder).resolve())


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def load(folder, dtype=torch.float32):
    """As the class that its config names, which must find every weight."""
    kind = getattr(transformers, config(folder)["architectures"][0])
    loaded, report = kind.from_pretrained(folder, dtype=dtype, use_kernels=False, output_loading_info=True)
    assert not report["missing_keys"]
    return loaded


def tensors(folder, pattern="*model*.safetensors"):
    return {name: tensor.clone() for path in Path(folder).glob(pattern) for name, tensor in load_file(path).items()}


def sharded(path="sharded.json"):
    """A DeepSpeed file with which even one rank shards the weights."""
    Path(path).write_text(json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    return path
