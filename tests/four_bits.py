"""Tiny models in 4 bits, as `transformers` and bitsandbytes load them."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tiny

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.1}  # whole blocks in a row
FLAGS = {"quantize": "nf4", "lora_r": 4}


def load(folder, kind=AutoModelForCausalLM, dtype=torch.float32, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, **options)
    model = kind.from_pretrained(folder, dtype=dtype, quantization_config=config, use_kernels=False)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # its kernel rounds to bf16, and has no backward pass
            module.support_avx512bf16_for_cpu = False
    return model


def save(folder, plain_folder):
    """A checkpoint that is stored in 4 bits, with its scales quantised too, as most on the Hub are."""
    return tiny.save(folder, load(plain_folder, bnb_4bit_use_double_quant=True))
