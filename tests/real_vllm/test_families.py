"""Architectures whose weights vLLM lays out otherwise than `transformers` does, in the precision of a GPU."""

import pytest

import families
import launch
from real_vllm import runs

pytestmark = pytest.mark.vllm
ROUNDING = 0.05  # of bf16. Weights that are one update old are several times as far.


@pytest.mark.parametrize("changes", [{}, {"lora_r": 2, "lora_targets": "experts"}], ids=["all weights", "LoRA"])
def test_a_mixture_of_experts(changes):
    model = families.save("qwen3_moe", **runs.SHAPE, moe_intermediate_size=32, num_experts_per_tok=4)
    run = launch.train("grpo", **runs.flags(model, sampler="vllm", precision="bf16", **changes))
    runs.assert_vllm_follows_the_policy(run, ROUNDING)
