"""The models' shapes that the benchmarks use."""

from dataclasses import dataclass

from transformers import LlamaConfig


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
