"""QLoRA, against PEFT on a base that `transformers` has loaded with bitsandbytes."""

import json
import math
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import families
import four_bits
import frictive
import hybrids
import large
import launch
import online
import plain
import tiny
from frictive.cli import main
from frictive.config import Settings
from frictive.models import loading, quantization
from frictive.models.bitsandbytes_import import bitsandbytes
from frictive.models.size import Size
from frictive.models.source import Source
from frictive.parallel.plan import GIB
from frictive.rollout.vllm import weights
from frictive.tree.probe import probe

ROWS = tiny.friction_rows(4)
RATE = 3e-3
TOKENS = torch.arange(3, 40)
FLAGS = four_bits.FLAGS | {"max_steps": 3, "batch_size": 2, "learning_rate": RATE, "no_shuffle": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.model("qwen2", **four_bits.SHAPE))  # it has biases


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(base, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    return launch.train("faaf", folder / "run", model=base, data=rows, cache_dir=folder, save_every=1, **FLAGS)


def assert_as_peft(run, folder, targets="all-linear", steps=3, **options):
    """Returns PEFT's trained model."""
    load = partial(four_bits.load, **options)
    losses, norms, model = plain.train(folder, ROWS, steps, 2, RATE, lora_r=4, targets=targets, load=load)
    assert launch.curve(run) == pytest.approx(losses, abs=1e-4)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    return model


@torch.no_grad()
def assert_same_answers(model, expected):
    torch.testing.assert_close(plain.logprobs(model, TOKENS), plain.logprobs(expected, TOKENS), atol=2e-4, rtol=0)


def test_it_trains_as_peft_does_and_its_adapter_and_export_load_without_us(base, run):
    expected = assert_as_peft(run, base)
    recorded = BitsAndBytesConfig.from_dict(json.loads((run / "model/base_quantization.json").read_text()))
    assert recorded == expected.config.quantization_config
    assert_same_answers(PeftModel.from_pretrained(four_bits.load(base), run / "model"), expected)
    main(launch.words("export", run, output="merged"))
    assert_same_answers(families.load("merged"), expected)
    assert_same_answers(loading.load(Source.find(str(run / "model")), torch.float32), expected)


@pytest.mark.slow
def test_resuming_changes_no_bit(base, rows, run):
    resumed = Path(shutil.copytree(run, "run"))
    shutil.rmtree(resumed / "checkpoints/step-3")
    (resumed / "run.json").write_text(json.dumps(launch.record(run) | {"finished": False}))
    launch.train(model=base, data=rows, **FLAGS)
    assert launch.record(resumed)["resumed_after_step"] == 2 and launch.curve(resumed) == launch.curve(run)
    torch.testing.assert_close(families.tensors(resumed / "model"), families.tensors(run / "model"), atol=0, rtol=0)


def test_a_plain_run_takes_neither_its_folder_nor_its_cached_reference(base, rows, run, capsys):
    flags = {name: value for name, value in FLAGS.items() if name != "quantize"} | {"model": base, "data": rows}
    assert "quantize was nf4, now not set" in launch.refusal(capsys, "train", "faaf", output_dir=run, **flags)
    unquantized = launch.train(cache_dir=run.parent, **flags | {"max_steps": 1})
    assert launch.curve(unquantized) == pytest.approx([1], abs=1e-5)


def test_gradients_are_right_after_a_reference_pass_on_a_cpu_that_would_repack_weights(base, rows, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
    monkeypatch.setattr(bitsandbytes.functional, "gemv_4bit", lambda inputs, *_, **__: inputs)  # it needs that CPU
    layer(torch.ones(1, 64))
    assert layer.weight.quant_state.packing_format_for_cpu

    run = launch.train(model=base, data=rows, lora_targets="v_proj", **FLAGS | {"max_steps": 1})
    assert_as_peft(run, base, ["v_proj"], steps=1)


def test_the_librarys_probe_does_not_repack_a_model_that_the_user_trains(base):
    model = four_bits.load(base).train()
    layers = [layer for layer in model.modules() if isinstance(layer, quantization.Linear4bit)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    probe(model, len(TOKENS), torch.device("cpu"))
    assert layers and not any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)


@pytest.mark.slow
def test_bitsandbytes_asks_the_hub_for_no_kernel():
    """Its library is told that this CPU has AVX-512 with bf16. The same import, left alone, does ask."""
    script = """
import ctypes, os, sys, types, torch._dynamo
load = ctypes.cdll.LoadLibrary
def with_bf16(path):
    library = load(path)
    library.has_avx512bf16_cpu = lambda: True
    return library
ctypes.cdll.LoadLibrary = with_bf16
for module in ("bitsandbytes", "frictive.models.bitsandbytes_import"):
    if os.fork():
        os.wait()
        continue
    kernels = sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda *_, **__: print(module, "asks"))
    __import__(module)
    assert sys.modules["kernels"] is kernels
    print(module, "is imported", flush=True)
    os._exit(0)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed == "bitsandbytes asks\nbitsandbytes is imported\nfrictive.models.bitsandbytes_import is imported\n"


@pytest.mark.slow
def test_two_ranks_keep_the_base_replicated_and_train_as_one_does(base, rows, run):
    flags = FLAGS | {"model": base, "data": rows, "ds": launch.ROOT / "zero3.json"}
    online_flags = flags | online.FLAGS | {"reward": online.REWARD, "max_steps": 2, "beta": 0.1, "precision": "bf16"}
    online_flags["data"] = tiny.write("prompts.jsonl", online.rows())
    commands = [("faaf", flags), ("grpo", online_flags)]
    launch.commands_on_two_ranks([launch.words("train", name, output_dir=name, **given) for name, given in commands])
    assert launch.record("faaf")["weights_whole"]
    assert launch.curve("faaf") == pytest.approx(launch.curve(run), abs=1e-4)
    assert launch.curve("faaf", "grad_norm") == pytest.approx(launch.curve(run, "grad_norm"), rel=1e-3)
    assert min(launch.curve("grpo", "grad_norm")) > 0 and launch.curve("grpo", "kl")[0] == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kto", "orpo"])  # one has a pass without gradients in each step, one no reference
def test_it_trains_as_lora_does_on_the_dequantised_weights(base, rows, method):
    dequantized = AutoModelForCausalLM.from_pretrained(base)
    for name, layer in four_bits.load(base).named_modules():
        if isinstance(layer, quantization.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            dequantized.get_submodule(name).weight.data = weight
    flags = {name: value for name, value in FLAGS.items() if name != "quantize"} | {"data": rows}
    expected = launch.train(method, "expected", model=tiny.save("dequantized", dequantized), **flags)
    run = launch.train(method, model=base, quantize="nf4", **flags)
    for name in ("loss", "grad_norm"):
        assert launch.curve(run, name) == pytest.approx(launch.curve(expected, name), rel=1e-4)


@pytest.mark.slow
def test_a_reward_model_trains_as_peft_scores_it_and_then_rewards_ppo(base, rows, capsys):
    trained = launch.train("reward", "reward", model=base, data=rows, **FLAGS | {"max_steps": 2}) / "model"
    config = json.loads(Path(base, "config.json").read_text()) | {"id2label": {"0": "reward"}}
    Path(shutil.copytree(base, "one label"), "config.json").write_text(json.dumps(config))
    expected = PeftModel.from_pretrained(four_bits.load("one label", AutoModelForSequenceClassification), trained)
    ours = loading.load(Source.find(str(trained)), torch.float32, reward_pad=0)
    main(launch.words("export", trained, output="merged"))
    for model in (ours, families.load("merged")):
        torch.testing.assert_close(model(TOKENS[None]).logits, expected(TOKENS[None]).logits, atol=1e-4, rtol=0)

    flags = FLAGS | online.FLAGS | {"max_steps": 2, "beta": 0.1, "lora_alpha": 4}
    ppo = launch.train("ppo", model=base, data=tiny.write("prompts.jsonl", online.rows()), reward=trained, **flags)
    assert launch.curve(ppo, "kl")[0] == pytest.approx(0, abs=1e-6) and launch.curve(ppo, "kl")[1] != 0
    assert min(launch.curve(ppo, "grad_norm")) > 0
    assert "one prompt at a time" not in capsys.readouterr().out  # the sampler's logits are those of a plain call


@pytest.mark.slow
def test_an_adapter_goes_on_with_its_4_bit_base_and_another_reference_is_quantised_too(base, rows, run, capsys):
    flags = {"data": rows, "max_steps": 1, "lora_r": 4}
    adapter = run / "model"
    continued = launch.train("dpo", "continued", model=adapter, reference=adapter, precision="bf16", **flags)
    assert launch.record(continued)["settings"]["quantize"] == "nf4"
    assert launch.curve(continued) == pytest.approx([math.log(2)], abs=0.02)
    other = launch.train("dpo", model=base, reference=base, quantize="nf4", **flags)
    assert launch.curve(other) == pytest.approx([math.log(2)], abs=1e-5)
    assert "frictive export" in launch.refusal(capsys, "train", "dpo", model=adapter, data=rows)


@pytest.mark.slow
def test_a_checkpoint_that_is_stored_in_4_bits_trains_and_exports(base, rows):
    flags = {name: value for name, value in FLAGS.items() if name != "quantize"}
    run = launch.train(model=four_bits.save("stored", base), data=rows, **flags)
    expected = assert_as_peft(run, base, bnb_4bit_use_double_quant=True)
    main(launch.words("export", run, output="merged"))
    assert_same_answers(families.load("merged"), expected)
    assert families.tensors("merged").keys() == families.tensors(base).keys()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe", "gpt2"])
def test_so_do_hybrid_models_mixtures_of_experts_and_transposed_layers(family, rows):
    shape = {"hidden_size": 64, "initializer_range": 0.05}
    folder = tiny.save("base", tiny.model(family, **shape) if family == "gpt2" else hybrids.model(family, **shape))
    run = launch.train(model=folder, data=rows, **FLAGS)
    assert launch.record(run)["layout"] == "tree"
    targets = json.loads((run / "model/adapter_config.json").read_text())["target_modules"]
    expected = assert_as_peft(run, folder, targets)
    main(launch.words("export", run, output="merged"))
    assert_same_answers(families.load("merged"), expected)


def test_a_model_whose_code_cannot_run_in_4_bits_is_refused():
    source = quantization.for_run(Source.find(tiny.save("mamba", hybrids.model("mamba"))), Settings(**four_bits.FLAGS))
    with pytest.raises(frictive.UserError, match="does not run in 4 bits"):
        loading.load(source, torch.float32)


@pytest.mark.parametrize("is_stored", [False, True])
def test_vllm_is_given_the_plain_weights_of_the_4_bit_model(base, is_stored):
    settings = Settings(precision="fp32", **four_bits.FLAGS)
    source = quantization.for_policy(Source.find(four_bits.save("stored", base) if is_stored else base), settings)
    policy = loading.load_policy(source, settings, on_disk=False, reward_pad=None)
    served = AutoModelForCausalLM.from_pretrained(base)
    served.load_state_dict(dict(weights.base_weights(policy, lambda tensors: tensors)))
    assert_same_answers(served, four_bits.load(base, bnb_4bit_use_double_quant=is_stored))


@pytest.mark.parametrize(("family", "is_stored"), [("llama", False), ("llama", True), ("qwen3_moe", False)])
def test_the_plan_counts_the_bytes_that_bitsandbytes_holds(family, is_stored):
    folder = families.save(family, hidden_size=256, intermediate_size=256, head_dim=64)
    model = four_bits.load(folder, bnb_4bit_use_double_quant=is_stored)
    packed = [weight for weight in model.parameters() if weight.dtype == torch.uint8]
    scales = [
        state.absmax
        for weight in packed
        for state in (weight.quant_state, weight.quant_state.state2)
        if state is not None
    ]
    size = Size.of(Source.find(four_bits.save("stored", folder) if is_stored else folder).config, Settings())
    assert size.quantizable == 2 * sum(weight.numel() for weight in packed)
    assert size.quantized_bytes == sum(tensor.nbytes for tensor in packed + scales)


@pytest.mark.slow
def test_the_preset_fits_a_32b_model_on_one_48_gib_card_only_in_4_bits(capsys):
    large.CONFIGS["Qwen/Qwen3-32B"].save_pretrained("model")
    presets = launch.ROOT / "recipes/presets"
    card = {"model": "model", "gpu_memory": 48}
    assert "--quantize nf4" in launch.refusal(capsys, "plan", config=presets / "qwen3-32b-lora.yaml", **card)
    main(launch.words("plan", config=presets / "qwen3-32b-qlora.yaml", gpus=1, json=True, **card))
    plan = json.loads(capsys.readouterr().out)
    layers = 64 * 5120 * (2 * 8192 + 2 * 1024 + 3 * 25_600)
    least = layers * (1 / 2 + 4 / 64) + 2 * 2 * 151_936 * 5120
    assert plan["whole"] and least < plan["weights"] < least + 1.5 * GIB and plan["total"] < 48 * GIB


def stored_as(method, **options):
    return {"quantization_config": {"quant_method": method, **options}}


STORED_IN_4_BITS = stored_as("bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, {"quantize": "nf4"}, "--quantize needs a --lora-r"),
        ({}, four_bits.FLAGS | {"ds": launch.ROOT / "zero3-offload.json"}, "cannot be sharded or offloaded"),
        (stored_as("fp8"), four_bits.FLAGS, "stored in fp8"),
        (stored_as("awq"), {"lora_r": 4}, "quantised with awq"),
        (stored_as("bitsandbytes", load_in_8bit=True), {"lora_r": 4}, "cannot train on"),
        (STORED_IN_4_BITS, {}, "Pass --lora-r"),
        (STORED_IN_4_BITS | {"num_experts": 4}, {"lora_r": 4}, "fused experts cannot run in 4 bits"),
    ],
)
def test_what_cannot_work_is_refused_by_the_plan_and_the_trainer(base, rows, capsys, changes, flags, message):
    Path(shutil.copytree(base, "model"), "config.json").write_text(json.dumps(families.config(base) | changes))
    assert message in launch.refusal(capsys, "plan", model="model", **flags)
    assert message in launch.refusal(capsys, "train", "sft", model="model", data=rows, **flags)
