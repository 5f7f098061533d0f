"""The published shapes of the models that the presets name."""

from transformers import LlamaConfig, Qwen3_5Config, Qwen3Config, Qwen3MoeConfig

COMMON = {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False, "max_position_embeddings": 8192}


def _config(kind, vocab_size, hidden, mlp, layers, heads, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return kind(vocab_size=vocab_size, **sizes, **COMMON | others)


EXPERTS = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
EXPERTS |= {"norm_topk_prob": True, "router_aux_loss_coef": 0.001}
DELTA_NET = {"num_key_value_heads": 4, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}


CONFIGS = {
    "meta-llama/Meta-Llama-3-8B-Instruct": _config(LlamaConfig, 128_256, 4096, 14_336, 32, 32),
    "Qwen/Qwen3-4B": _config(Qwen3Config, 151_936, 2560, 9728, 36, 32),
    "Qwen/Qwen3-8B": _config(Qwen3Config, 151_936, 4096, 12_288, 36, 32),
    "Qwen/Qwen3-14B": _config(Qwen3Config, 151_936, 5120, 17_408, 40, 40),
    "Qwen/Qwen3.5-9B": Qwen3_5Config(
        text_config=_config(dict, 248_320, 4096, 12_288, 32, 16, **DELTA_NET),
        vision_config=TOWER,
        architectures=["Qwen3_5ForConditionalGeneration"],
    ),
    "Qwen/Qwen3-30B-A3B": _config(Qwen3MoeConfig, 151_936, 2048, 6144, 48, 32, **EXPERTS),
    "Qwen/Qwen3-32B": _config(Qwen3Config, 151_936, 5120, 25_600, 64, 64),
}
