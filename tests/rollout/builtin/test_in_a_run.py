"""What a training run with sharded weights gives the built-in sampler."""

from pathlib import Path

import pytest

import launch
import online
import tiny
from frictive import distributed
from frictive.rollout.builtin import sampler
from frictive.trainer.feeds import generation

SHARDED = '{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}'


def test_it_has_fused_layers_the_memory_beside_the_gathered_weights_and_a_batch_of_its_own(monkeypatch):
    models, weights_when_measured, batch_sizes = [], [], []
    choose, measure, draw = generation.builtin_sampler, distributed.own_free_bytes, sampler.draw

    def choose_and_note(model, *rest):
        models.append(model)
        return choose(model, *rest)

    def measure_and_note():
        weights_when_measured.extend(weight.numel() for model in models for weight in model.parameters())
        return measure()

    def draw_and_note(turns, *rest):
        batch_sizes.append(len(turns))
        draw(turns, *rest)

    monkeypatch.setattr(generation, "builtin_sampler", choose_and_note)
    monkeypatch.setattr(distributed, "own_free_bytes", measure_and_note)
    monkeypatch.setattr(sampler, "draw", draw_and_note)
    Path("sharded.json").write_text(SHARDED)
    data = tiny.write("rows.jsonl", [{"prompt": prompt, "scale": 1} for prompt in ("a b c d", "e f g h", "i j k l")])
    flags = online.FLAGS | {"model": online.model("model"), "data": data, "reward": online.REWARD, "precision": "fp32"}
    flags |= {"max_steps": 1, "group_size": 2, "max_new_tokens": 3, "max_tokens": 12, "lora_r": 2, "top_k": 500}
    run = launch.train("grpo", **flags, ds="sharded.json", sampler="builtin")

    assert launch.curve(run, "sampler_gap") == pytest.approx([0], abs=1e-4)
    assert weights_when_measured and min(weights_when_measured) > 0
    assert batch_sizes[0] == 3 * 2
    fused = {name.rpartition(".")[2] for name, module in models[0].named_modules() if "forward" in vars(module)}
    assert fused >= ({"q_proj", "input_layernorm", "self_attn", "mlp"} if tiny.DEVICE.type == "cuda" else {"q_proj"})
