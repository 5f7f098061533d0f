"""The models' shapes that the benchmarks use."""

from dataclasses import dataclass

from transformers import LlamaConfig, PreTrainedConfig, Qwen3_5TextConfig


@dataclass(frozen=True)
class Shape:
    hidden: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_size: int
    length: int  # of each of a microbenchmark's 8 sequences


SHAPES = {
    "smollm2-135m": Shape(576, 49_152, 9, 3, 64, 128),
    "odd-small": Shape(333, 50_257, 5, 1, 40, 77),
    "llama-3-8b": Shape(4096, 128_256, 32, 8, 128, 1024),
    "qwen3-32b": Shape(5120, 151_936, 64, 8, 128, 1024),
    "131k": Shape(4096, 131_072, 32, 8, 128, 1024),
    "odd": Shape(2880, 50_257, 12, 4, 80, 777),
    "toy": Shape(32, 1200, 4, 2, 8, 10),
}
# Qwen3.5-9B, and narrower models in its proportions: the width, the vocabulary, and whether the head is tied.
HYBRIDS = {
    "qwen3.5-9b": (4096, 248_320, False),
    "qwen3.5-narrow": (1024, 49_152, True),  # 160M weights with 8 layers
    "qwen3.5-toy": (64, 1200, True),
}


def config_of(shape: str, layers: int) -> PreTrainedConfig:
    return _hybrid_config(shape, layers) if shape in HYBRIDS else llama_config(shape, layers)


def _hybrid_config(shape: str, layers: int) -> Qwen3_5TextConfig:
    """Three layers in four have the gated delta rule in place of attention."""
    hidden, vocab_size, is_tied = HYBRIDS[shape]
    head_size = min(256, hidden // 4)
    heads = hidden // head_size
    return Qwen3_5TextConfig(
        vocab_size=vocab_size,
        tie_word_embeddings=is_tied,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=layers,
        head_dim=head_size,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        linear_key_head_dim=head_size // 2,
        linear_value_head_dim=head_size // 2,
        linear_num_key_heads=heads,
        linear_num_value_heads=2 * heads,
    )


def llama_config(shape: str, layers: int) -> LlamaConfig:
    sizes = SHAPES[shape]
    return LlamaConfig(
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
    )
