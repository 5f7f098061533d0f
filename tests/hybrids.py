"""Tiny models with recurrent or convolutional layers: those of `transformers`, and some that nobody has released."""

import numpy as np
import torch
from torch import nn

import families
import tiny
from families import DELTA_NET, EXPERTS, LATENT, MAMBA, ROUTED
from frictive.data.example import TokenSequence

REQUIRED = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5": {},
    "qwen3_next": {},
    "lfm2": {},
    "granitemoehybrid": {},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "olmo_hybrid": DELTA_NET,
}
OTHERS = {
    "qwen3_5_moe": {},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba": {},
    "falcon_mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "nemotron_h": {
        **{"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": "unset", "n_routed_experts": 4},
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16},
        **{"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "chunk_size": 16, "head_dim": "unset"},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 24, "lru_width": 32},
    "xlstm": {"hidden_size": 128, "num_heads": 2, "chunk_size": 16},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2, "block_size": 16},
    "kimi_linear": LATENT
    | ROUTED
    | {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8, "linear_num_heads": 4},
}


def model(family, **changes):
    if family in families.ALL:
        return families.model(family, **changes)
    return tiny.model(family, **(REQUIRED | OTHERS)[family] | changes)


def random_tree(seed, count=8, longest=40):
    """Each sequence carries on from a random prefix of an earlier one, which may be none of it or all of it."""
    rng = np.random.default_rng(seed)
    sequences = [np.zeros(0, np.int32)]
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))]
        prefix = parent[: rng.integers(len(parent) * 3 // 2 + 1)]
        suffix = rng.integers(3, tiny.VOCABULARY, rng.integers(2, longest), np.int32)
        sequences.append(np.concatenate([prefix, suffix]))
    return [TokenSequence(tokens, np.arange(len(tokens)) > 0) for tokens in sequences[1:]]


def fan(branches, prefix=200):
    return [
        TokenSequence(np.array([*range(3, 3 + prefix), 500 + branch, 7], np.int32), np.arange(prefix + 2) > prefix)
        for branch in range(branches)
    ]


class Echo(nn.Module):
    """Takes an MLP's place. Nothing in its names, its children or the model's config says that it mixes tokens."""

    def __init__(self, width, strength=1.0):
        super().__init__()
        self.first = nn.Linear(width, 24)
        self.norm = nn.LayerNorm(24)
        self.second = nn.Linear(24, 24)
        self.third = nn.Linear(width, 24)
        self.last = nn.Linear(24, width)
        self.strength = nn.Parameter(torch.tensor(strength))

    def forward(self, hidden):
        hidden = 0.5 * hidden
        own = self.first(hidden)
        mixed = self.second(self.norm(own + self.strength * own.tanh().cumsum(1)))
        return self.last(mixed * self.third(hidden).sigmoid())


def made_up(mixer=Echo, **options):
    built = tiny.model()
    for layer in built.model.layers:
        layer.mlp = mixer(built.config.hidden_size, **options).eval()
    return built
