"""The published shapes of the models that the presets name."""

from transformers import LlamaConfig, Qwen3Config

COMMON = {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False, "max_position_embeddings": 8192}


def _config(kind, vocab_size, hidden, mlp, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return kind(vocab_size=vocab_size, **sizes, **COMMON)


CONFIGS = {
    "meta-llama/Meta-Llama-3-8B-Instruct": _config(LlamaConfig, 128_256, 4096, 14_336, 32, 32),
    "Qwen/Qwen3-4B": _config(Qwen3Config, 151_936, 2560, 9728, 36, 32),
    "Qwen/Qwen3-8B": _config(Qwen3Config, 151_936, 4096, 12_288, 36, 32),
    "Qwen/Qwen3-14B": _config(Qwen3Config, 151_936, 5120, 17_408, 40, 40),
    "Qwen/Qwen3-32B": _config(Qwen3Config, 151_936, 5120, 25_600, 64, 64),
}
