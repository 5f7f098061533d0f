import json
from dataclasses import replace

import pytest
import yaml

import families
import large
import launch
from frictive import distributed
from frictive.cli import main
from frictive.config import Settings
from frictive.models import loading
from frictive.models.size import Size
from frictive.parallel import deepspeed_config
from frictive.parallel.plan import GIB, Machine, Plan
from frictive.parallel.planner import choose

LLAMA, *_, QWEN = large.CONFIGS.values()
PRESETS = sorted((launch.ROOT / "recipes" / "presets").glob("*.yaml"))


def test_as_few_layers_are_checkpointed_as_fit():
    blank = Plan(Size.of(QWEN, Settings(lora_r=16)), Machine(1, 80 * GIB), deepspeed_config.read(None), 2)
    plan = choose(blank, 2048, 2048, None, None)
    assert plan.fits and plan.max_tokens >= 2048 and 0 < plan.checkpointed_layers < 64
    assert not replace(plan, max_tokens=2048, checkpointed_layers=plan.checkpointed_layers - 1).fits


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_each_preset_fits_and_computes_for_longer_than_it_communicates(preset, capsys):
    large.CONFIGS[yaml.safe_load(preset.read_text())["model"]].save_pretrained("model")
    gpus = 16 if preset.stem in ("qwen3-32b", "qwen3-30b-a3b") else 8
    main(launch.words("plan", config=preset, model="model", gpus=gpus, gpu_memory=80, row_tokens=1024, json=True))
    plan = json.loads(capsys.readouterr().out)
    assert plan["total"] < 80 * GIB
    assert plan["sent_per_step"] / 300e9 < plan["compute_seconds"]


def test_the_weights_are_as_many_as_transformers_loads_from_the_published_checkpoints():
    hybrid = Size.of(large.CONFIGS["Qwen/Qwen3.5-9B"], Settings())
    assert (hybrid.weights, hybrid.trained) == (9_409_813_744, 8_953_803_264)  # the vision tower is frozen
    mixture = Size.of(large.CONFIGS["Qwen/Qwen3-30B-A3B"], Settings(lora_r=16, lora_targets=("experts",)))
    adapters = 48 * 128 * 16 * ((2048 + 2 * 768) + (768 + 2048))
    assert (mixture.weights, mixture.trained, mixture.expert_adapters) == (30_532_122_624 + adapters, *[adapters] * 2)
    assert mixture.active + 2 * 151_936 * 2048 + 2048 == 3_353_032_704  # with the embeddings, head and last norm


def test_what_cannot_fit_is_refused_with_what_would(capsys):
    QWEN.save_pretrained("model")
    message = launch.refusal(capsys, "plan", model="model", gpus=2, gpu_memory=80)
    assert all(remedy in message for remedy in ("--lora-r 16", "zero3-offload.json", "16 GPUs"))


def test_the_trainer_refuses_before_it_loads_weights(llama, friction_file, capsys, monkeypatch):
    monkeypatch.setattr(distributed, "free_bytes", lambda: 2**20)
    monkeypatch.delattr(loading, "load")
    assert "This run needs" in launch.refusal(capsys, "train", "faaf", model=llama, data=friction_file)


@pytest.mark.parametrize(
    ("family", "queries", "keys", "mlp"),
    [
        ("llama", 4 * 8, 2 * 8, 48),
        ("phi3", 4 * 8, 2 * 8, 48),  # one projection for queries, keys and values
        ("gemma4", 4 * 16, 2 * 16, 48 + 8),  # wider heads in some layers, and an input of each layer's own
        ("qwen3_moe", 4 * 8, 2 * 8, 2 * (16 + 32)),
    ],
)
def test_widths_are_measured_on_the_model(family, queries, keys, mlp):
    model = families.model(family)
    size = Size.of(model.config, Settings())
    assert (size.queries, size.keys, size.mlp, size.weights) == (queries, keys, mlp, model.num_parameters())
