"""Real architectures and a real tokenizer, small enough to train in a second."""

import json
from functools import cache
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from frictive.data import samples
from frictive.tree.patches import Peak

__all__ = ["HF_HOME", "Peak"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 1200
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # large enough that a wrong mask moves the result
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train([samples.TRAIN], trainer)
    return backend.to_str()


def tokenizer(template=CHATML):
    backend = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=template
    )


def model(kind="llama", seed=0, attention=None, **changes):
    torch.manual_seed(seed)
    sizes = {name: value for name, value in (SIZES | changes).items() if value != "unset"}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), attn_implementation=attention).eval()


def save(folder, weights, template=CHATML):
    weights.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def friction_rows(count):
    return read(samples.TRAIN)[:count]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
