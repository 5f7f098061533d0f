"""The table in docs/models.md. Run this file to write it again."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import families
import hybrids
import plain
import tiny
from families import EXPERTS, LATENT, LONG_ROPE, MIXED, SHARED_EXPERT, SPARSE
from frictive.tree.batch import collate
from frictive.tree.probe import probe

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADER = "| Family | `model_type` | Layout | Why it does not share |\n|---|---|---|---|\n"
TABLE = re.compile(re.escape(HEADER) + r"((?:\|.*\n)*)")
WINDOW = {"sliding_window": 24}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    changes: dict = field(default_factory=dict)  # to the tiny config
    longest: int = 1024  # the length of sequence that the probe is told to expect


FAMILIES = [
    Family("Apertus", "apertus"),
    Family("Bamba", "bamba"),
    Family("BLOOM", "bloom"),
    Family("Command R", "cohere"),
    Family("Command A", "cohere2", MIXED),
    Family("DeepSeek-V3 and R1", "deepseek_v3"),
    Family("DeepSeek-V3.2", "deepseek_v32", SPARSE),
    Family("DeepSeek-V3.2, past 2,048 tokens", "deepseek_v32", SPARSE, longest=2049),
    Family("ERNIE 4.5", "ernie4_5"),
    Family("EXAONE 4", "exaone4", MIXED),
    Family("Falcon", "falcon", {"head_dim": "unset"}),
    Family("Falcon-H1", "falcon_h1"),
    Family("Falcon Mamba", "falcon_mamba"),
    Family("Gemma 2", "gemma2", MIXED),
    Family("Gemma 3", "gemma3"),
    Family("Gemma 4", "gemma4"),
    Family("GLM-4", "glm4"),
    Family("GLM-4.5", "glm4_moe"),
    Family("GPT-2", "gpt2"),
    Family("GPT-NeoX and Pythia", "gpt_neox"),
    Family("gpt-oss", "gpt_oss"),
    Family("Granite", "granite"),
    Family("Granite hybrid", "granitemoehybrid"),
    Family("Jamba", "jamba"),
    Family("Kimi Linear", "kimi_linear"),
    Family("LFM2", "lfm2"),
    Family("LFM2 MoE", "lfm2_moe"),
    Family("Llama 2 and 3, SmolLM2", "llama"),
    Family("Llama 4", "llama4", {"floor_scale": 20, "no_rope_layers": [1, 0]}),
    Family("Mamba", "mamba"),
    Family("Mamba 2", "mamba2"),
    Family("MiniCPM3", "minicpm3", LATENT),
    Family("MiniMax-M1", "minimax"),
    Family("MiniMax-M2", "minimax_m2", LOCAL_EXPERTS),
    Family("Mistral", "mistral", WINDOW),
    Family("Mistral 3", "mistral3"),
    Family("Mixtral", "mixtral", LOCAL_EXPERTS),
    Family("MPT", "mpt"),
    Family("Nemotron", "nemotron"),
    Family("Nemotron-H", "nemotron_h"),
    Family("OLMo 2", "olmo2"),
    Family("OLMo 3", "olmo3"),
    Family("OLMo hybrid", "olmo_hybrid"),
    Family("OLMoE", "olmoe", EXPERTS),
    Family("OPT", "opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    Family("Phi-2", "phi"),
    Family("Phi-3 and 4", "phi3"),
    Family("Phi-3 with LongRoPE, past its original context", "phi3", LONG_ROPE),
    Family("Phi-3.5-MoE, within its original context", "phimoe", LOCAL_EXPERTS),
    Family("Qwen2 and 2.5", "qwen2"),
    Family("Qwen2-MoE", "qwen2_moe", EXPERTS | SHARED_EXPERT),
    Family("Qwen3", "qwen3"),
    Family("Qwen3 MoE", "qwen3_moe"),
    Family("Qwen3-Next", "qwen3_next"),
    Family("Qwen3.5", "qwen3_5"),
    Family("Qwen3.5 MoE", "qwen3_5_moe"),
    Family("RecurrentGemma", "recurrent_gemma"),
    Family("RWKV-4", "rwkv"),
    Family("Seed-OSS", "seed_oss"),
    Family("SmolLM3", "smollm3", {"no_rope_layers": [1, 0]}),
    Family("StableLM", "stablelm"),
    Family("StarCoder2", "starcoder2", WINDOW),
    Family("xLSTM", "xlstm"),
    Family("Zamba2", "zamba2"),
]


def checked_row(family):
    """The family's row, once its log-probabilities and gradients have matched those of each sequence alone."""
    is_listed = family.model_type in [*families.ALL, *hybrids.REQUIRED, *hybrids.OTHERS]
    model = (hybrids.model if is_listed else tiny.model)(family.model_type, **family.changes).to(tiny.DEVICE)
    scorer = probe(model, family.longest, tiny.DEVICE)
    sequences = hybrids.random_tree(4, count=5)
    plain.assert_as_alone(model, scorer(model, collate(sequences, scorer.layout, tiny.DEVICE))[0], sequences)
    return f"| {family.name} | `{family.model_type}` | {scorer.layout} | {scorer.why_unshared} |"


def published_rows():
    return TABLE.search(PAGE.read_text())[1].splitlines()


if __name__ == "__main__":
    table = HEADER + "".join(f"{checked_row(family)}\n" for family in FAMILIES)
    PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text()))
