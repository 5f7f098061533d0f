"""No weight is rounded that need not be: in training, in a checkpoint, or in an export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import families
import launch
import plain
import tiny
from frictive.cli import main
from frictive.models import lazy_weights, loading
from frictive.models.source import Source
from frictive.parallel.engine import Engine

ROUTER = "model.layers.1.mlp.gate.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
BF16 = {"precision": "bf16", "batch_size": 2}


@pytest.fixture
def rows():
    return tiny.write("rows.jsonl", tiny.friction_rows(2))


def layout(name):
    if name in ("whole", "sharded"):
        return {"ds": families.sharded()} if name == "sharded" else {}
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": name}}))
    return {"ds": "ds.json"}


def state(run, step):
    return families.tensors(run / "checkpoints" / f"step-{step}", "state*.safetensors")


def stored_adapter(base, task="CAUSAL_LM"):
    config = LoraConfig(task_type=task, r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    adapted.save_pretrained("adapter")
    return adapted


def reward(completion_ids, **_):
    return [sum(tokens) / 1000 for tokens in completion_ids]


@pytest.mark.parametrize("where", ["whole", "sharded", 0, 2])
def test_lora_continued_in_bf16_starts_from_the_fp32_adapter_with_no_kl(llama, rows, where):
    stored_adapter(llama)
    sampling = {"reward": f"{__file__}:reward", "group_size": 2, "max_new_tokens": 3, "beta": 0.1}
    flags = {"lora_r": 2, "learning_rate": 1e-7, "max_steps": 1, **BF16, **sampling, **layout(where)}
    run = launch.train("grpo", model="adapter", data=rows, **flags)
    assert launch.curve(run, "kl") == [0]
    torch.testing.assert_close(families.tensors(run / "model"), families.tensors("adapter"), atol=2e-7, rtol=0)


def test_a_continued_reward_adapter_keeps_its_head_unrounded(llama, rows):
    first = launch.train("reward", "first", model=llama, data=rows, lora_r=2, max_steps=1) / "model"
    run = launch.train("reward", model=first, data=rows, lora_r=2, max_steps=1, learning_rate=1e-7, **BF16)
    torch.testing.assert_close(families.tensors(run / "model"), families.tensors(first), atol=2e-7, rtol=0)


@pytest.mark.parametrize("where", ["whole", "sharded"])
def test_all_weights_start_from_the_unrounded_sum_of_base_and_adapter(rows, where):
    merged = stored_adapter(families.save("qwen3", dtype=torch.bfloat16)).merge_and_unload()
    flags = {"lora_r": 0, "learning_rate": 1e-7, "max_steps": 1, "save_every": 1, **BF16, **layout(where)}
    masters = state(launch.train("sft", model="adapter", data=rows, **flags), 1)
    for name, weight in merged.named_parameters():
        torch.testing.assert_close(masters[f"{name}/master"], weight.flatten(), atol=3e-7, rtol=0)


@pytest.mark.parametrize("where", ["whole", "sharded", 0, 2])
def test_what_transformers_keeps_in_fp32_trains_and_is_saved_in_fp32(rows, where, monkeypatch):
    base, seen, backward = families.save("glm4_moe", dtype=torch.bfloat16), [], Engine.backward

    def backward_and_look(engine, loss):
        seen.append(engine.model.model.layers[1].mlp.gate.weight.detach().clone())
        backward(engine, loss)

    monkeypatch.setattr(Engine, "backward", backward_and_look)
    flags = {"learning_rate": 1e-6, "max_steps": 2, "save_every": 1, "checkpointed_layers": 2, **BF16, **layout(where)}
    run = launch.train("sft", model=base, data=rows, **flags)
    before, after = families.tensors(base), families.tensors(run / "model")
    assert torch.equal(seen[0], before[ROUTER])
    assert torch.equal(seen[-1].flatten(), state(run, 1)[f"{ROUTER}/master"])
    assert torch.equal(after[ROUTER].flatten(), state(run, 2)[f"{ROUTER}/master"])
    assert 5e-7 < (after[ROUTER] - before[ROUTER]).abs().max() < 3e-6
    assert torch.equal(after[BIAS], before[BIAS])

    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints/step-2")
    (run / "run.json").write_text(json.dumps(launch.record(run) | {"finished": False}))
    launch.train("sft", model=base, data=rows, **flags)
    torch.testing.assert_close(families.tensors(run / "model"), after, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_export_in_16_bits_keeps_in_fp32_what_transformers_does(precision):
    base = families.save("deepseek_v3")
    main(launch.words("export", base, output="small", precision=precision))
    families.load(base, loading.DTYPES[precision]).save_pretrained("theirs")
    assert families.tensors("small")[BIAS].dtype == torch.float32
    torch.testing.assert_close(families.tensors("small"), families.tensors("theirs"), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "path"), [("llama", "run/checkpoints/step-2"), ("qwen3_5", "run")])
def test_an_export_in_fp32_has_the_master_weights(rows, family, path):
    base = families.save(family, dtype=torch.bfloat16)
    run = launch.train("sft", model=base, data=rows, max_steps=2, save_every=2, learning_rate=1e-5, **BF16)
    main(launch.words("export", path, output="exact", precision="fp32"))
    masters = state(run, 2)  # under the text model's names, as release 0.3.0 stored them
    for name, weight in AutoModelForCausalLM.from_pretrained("exact").named_parameters():
        assert torch.equal(weight.flatten(), masters[f"{name}/master"])


def test_an_export_in_fp32_is_refused_when_the_master_weights_are_gone(rows, capsys):
    launch.train(
        "sft", model=families.save("llama", dtype=torch.bfloat16), data=rows, max_steps=1, no_save_last=True, **BF16
    )
    message = launch.refusal(capsys, "export", "run", output="exact", precision="fp32")
    assert "--save-every 1" in " ".join(message.split())
    assert not Path("exact").exists()


@pytest.mark.parametrize(("family", "where"), [("llama", "whole"), ("gemma4", "sharded")])
def test_a_model_that_came_in_fp32_leaves_a_bf16_run_with_its_master_weights(rows, family, where):
    base = families.save(family)
    run = launch.train("sft", model=base, data=rows, max_steps=1, learning_rate=1e-6, **BF16, **layout(where))
    before, after = families.tensors(base), families.tensors(run / "model")
    torch.testing.assert_close(after, before, atol=1.2e-6, rtol=0)  # AdamW's first step is the learning rate
    assert max((after[name] - before[name]).abs().max() for name in before) > 5e-7
    assert families.load(run / "model", "auto").get_input_embeddings().weight.dtype == torch.float32
    main(launch.words("export", run, output="exact", precision="fp32"))
    torch.testing.assert_close(families.tensors("exact"), after, atol=0, rtol=0)


def fp8_checkpoint():
    """Returns the folder, and the weights that it stands for."""
    base = families.save("qwen3_moe", dtype=torch.bfloat16, extra={"mtp.up_proj.weight": torch.randn(24, 32)})
    stored, meant = families.tensors(base), families.tensors(base)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        height, width = stored[name].shape
        scale = 2.0 ** -torch.randint(4, 8, (-(-height // 16), width // 16))
        spread = torch.kron(scale, torch.ones(16, 16))[:height]
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scale
        meant[name] = (stored[name].float() * spread).bfloat16()
    return quantised(base, stored, {"quant_method": "fp8", "weight_block_size": [16, 16]}), meant


def mxfp4_checkpoint():
    base = families.save("gpt_oss", dtype=torch.bfloat16)
    stored, meant = families.tensors(base), families.tensors(base)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        meant[name] = (values[codes] / 2**5).flatten(2).mT.bfloat16()
    return quantised(base, stored, {"quant_method": "mxfp4"}), meant


def quantised(base, tensors, quantization):
    save_file(tensors, Path(base, "model.safetensors"), {"format": "pt"})
    Path(base, "config.json").write_text(json.dumps(families.config(base) | {"quantization_config": quantization}))
    return base


@pytest.mark.parametrize("where", ["whole", "sharded"])
@pytest.mark.parametrize("checkpoint", [fp8_checkpoint, mxfp4_checkpoint])
def test_a_quantised_checkpoint_trains_and_is_saved_as_plain_weights(rows, checkpoint, where):
    base, meant = checkpoint()
    run = launch.train("sft", model=base, data=rows, max_steps=1, learning_rate=1e-9, **BF16, **layout(where))
    assert "quantization_config" not in families.config(run / "model")
    torch.testing.assert_close(families.tensors(run / "model"), meant, atol=1e-8, rtol=0)
    assert plain.logprobs(families.load(run / "model"), range(3, 20)).isfinite().all()


@pytest.mark.parametrize("checkpoint", [fp8_checkpoint, mxfp4_checkpoint])
def test_a_quantised_checkpoint_is_exported_without_being_held_in_memory(checkpoint):
    base, meant = checkpoint()
    model = loading.load(Source.find(base), torch.bfloat16, on_disk=True)
    assert all(isinstance(weight, lazy_weights.LazyTensor) for weight in model.parameters())
    main(launch.words("export", base, output="plain"))
    assert "quantization_config" not in families.config("plain")
    torch.testing.assert_close(families.tensors("plain"), meant, atol=0, rtol=0)
