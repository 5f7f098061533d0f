import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

import large
import launch
import tiny
from frictive.cli import main
from frictive.data.example import Sequence
from frictive.training import deepspeed_config, models, ranks
from frictive.training.plan import GIB, Machine, Plan, choose
from frictive.training.settings import Settings
from frictive.training.size import Size
from frictive.tree import attention
from frictive.tree.batch import lay_out
from frictive.tree.scoring import Head, Scorer

LLAMA, *_, QWEN = large.CONFIGS.values()
PRESETS = sorted((launch.ROOT / "recipes" / "presets").glob("*.yaml"))


def faaf_tree():
    """Eight rows: a dialogue of 600 tokens, a state of 100, and four replies of 80."""
    rng, sequences = np.random.default_rng(0), []
    for _ in range(8):
        dialogue, state = rng.integers(9000, size=600), rng.integers(9000, size=100)
        for lead in ([], [], [state], [state]):
            tokens = np.concatenate([dialogue, *lead, rng.integers(9000, size=80)]).astype(np.int32)
            sequences.append(Sequence(tokens, np.arange(len(tokens)) >= 600))
    return lay_out(sequences, "tree", torch.device("cpu"))


@pytest.mark.parametrize(
    ("config", "lora_r", "checkpointed"), [(LLAMA, 0, 0), (LLAMA, 16, 20), (QWEN, 0, 40), (QWEN, 16, 64)]
)
def test_the_plan_is_near_what_the_true_model_takes_on_fake_tensors(monkeypatch, config, lora_r, checkpointed):
    monkeypatch.setattr(attention, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(attention, "FLASH_ATTN", False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        layers = model.model.layers
        if lora_r:
            model = get_peft_model(model, LoraConfig(r=lora_r, target_modules="all-linear"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                new = torch.empty(old.shape, dtype=torch.bfloat16 if name in module._parameters else old.dtype)
                setattr(module, name, torch.nn.Parameter(new, old.requires_grad) if name in module._parameters else new)
    for layer in layers[:checkpointed]:
        models._checkpoint(layer)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):  # ZeRO takes each gradient as it comes
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    passes = faaf_tree()
    with tiny.Peak(model.parameters()) as peak:
        Scorer("tree", Head(1.0, None))(model.eval(), passes)[0].sum().backward()
    size = Size.of(config, Settings(lora_r=lora_r))
    parts = Plan(size, Machine(1, 0), {}, 2, True, checkpointed, passes[0].input_ids.numel()).parts
    print(f"tracked {peak.most / GIB:.1f} GiB, planned {(parts.activations + parts.head) / GIB:.1f}")
    assert parts.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert parts.activations + parts.head == pytest.approx(peak.most, rel=0.15)


def test_as_few_layers_are_checkpointed_as_fit():
    blank = Plan(Size.of(QWEN, Settings(lora_r=16)), Machine(1, 80 * GIB), deepspeed_config.read(None), 2)
    plan = choose(blank, 2048, 2048, None, None)
    assert plan.fits and plan.max_tokens >= 2048 and 0 < plan.checkpointed_layers < 64
    assert not replace(plan, max_tokens=2048, checkpointed_layers=plan.checkpointed_layers - 1).fits


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_each_preset_fits_and_computes_for_longer_than_it_communicates(preset, capsys):
    large.CONFIGS[yaml.safe_load(preset.read_text())["model"]].save_pretrained("model")
    gpus = 16 if preset.stem == "qwen3-32b" else 8
    main(launch.words("plan", config=preset, model="model", gpus=gpus, gpu_memory=80, row_tokens=1024, json=True))
    plan = json.loads(capsys.readouterr().out)
    assert plan["total"] < 80 * GIB
    assert plan["sent_per_step"] / 300e9 < plan["compute_seconds"]


def test_what_cannot_fit_is_refused_with_what_would(capsys):
    QWEN.save_pretrained("model")
    message = launch.refusal(capsys, "plan", model="model", gpus=2, gpu_memory=80)
    assert all(remedy in message for remedy in ("--lora-r 16", "zero3-offload.json", "16 GPUs"))


def test_the_trainer_refuses_before_it_loads_weights(llama, friction_file, capsys, monkeypatch):
    monkeypatch.setattr(ranks, "free_bytes", lambda: 2**20)
    monkeypatch.delattr(models, "load")
    assert "This run needs" in launch.refusal(capsys, "train", "faaf", model=llama, data=friction_file)
