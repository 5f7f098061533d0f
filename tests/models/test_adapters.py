"""Other programs' adapters load here, ours load there, and one that does not fit is refused."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import families
import launch
import plain
import tiny
from frictive.cli import main
from frictive.inference.local import Local
from frictive.inference.requests import Write, asking
from frictive.models.source import BASE_RECORD, Source

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADDED = [tiny.VOCABULARY, tiny.VOCABULARY + 1]


@pytest.fixture
def rows():
    return tiny.write("rows.jsonl", tiny.friction_rows(2))


def answer(model):
    last = len(model.get_input_embeddings().weight)
    return plain.logprobs(model, [*range(3, 40), *range(last - 4, last), 5]).detach()


def store(model, config, added_tokens=0):
    """An adapter in which everything that trains has moved."""
    if added_tokens:
        model.resize_token_embeddings(tiny.VOCABULARY + added_tokens, mean_resizing=False)
    adapted = get_peft_model(model, config).eval()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return adapted


def exported(run):
    main(launch.words("export", run, output="merged"))
    return families.load("merged")


KINDS = {
    "fused experts": ("qwen3_moe", LoraConfig(target_modules=["q_proj"], target_parameters=EXPERTS), 0),
    "transposed experts": ("gpt_oss", LoraConfig(target_modules=[], target_parameters=EXPERTS), 0),
    "names mapped onto experts": ("qwen3_moe", LoraConfig(target_modules="all-linear"), 0),
    "whole modules": ("qwen3", LoraConfig(**ATTENTION, modules_to_save=["lm_head", "input_layernorm"]), 0),
    "one of two tied modules": ("llama", LoraConfig(**ATTENTION, modules_to_save=["embed_tokens"]), 0),
    "lora on a tied head": ("llama", LoraConfig(target_modules=["lm_head"]), 0),
    "added tokens": ("llama", LoraConfig(**ATTENTION), 2),
    "added tokens, trained whole": ("qwen3", LoraConfig(**ATTENTION, modules_to_save=["embed_tokens", "lm_head"]), 2),
    "added tokens, with lora": ("qwen3", LoraConfig(target_modules=["embed_tokens", "lm_head"]), 2),
    "added tokens, trained alone": ("llama", LoraConfig(**ATTENTION, trainable_token_indices=ADDED), 2),
    "biases": ("gpt_oss", LoraConfig(**ATTENTION, bias="all"), 0),
    "dora": ("qwen3", LoraConfig(**ATTENTION, use_dora=True), 0),
    "pissa": ("qwen3", LoraConfig(**ATTENTION, init_lora_weights="pissa"), 0),
    "ia3": ("qwen3", peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]), 0),
    "loha": ("qwen3", peft.LoHaConfig(**ATTENTION), 0),
    "multimodal": ("qwen3_5", LoraConfig(target_modules="all-linear"), 0),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_gives_the_adapters_own_answer(kind):
    family, config, added_tokens = KINDS[kind]
    adapted = store(families.load(families.save(family)), config, added_tokens)
    expected, merged = answer(adapted), exported("adapter")
    torch.testing.assert_close(answer(merged), expected, atol=1e-4, rtol=0)
    if family in families.MULTIMODAL:
        torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_5", "all-linear"), ("llama4", ["q_proj", "lm_head"]), ("qwen3_5_moe", r"model\.layers\.1\..*\.q_proj")],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_of_the_text_model_alone_loads_on_the_multimodal_checkpoint(rows, family, targets):
    """Release 0.3.0 wrote such adapters, and so does any program that loads with `AutoModelForCausalLM`."""
    base = families.save(family)
    text_model = AutoModelForCausalLM.from_pretrained(base)
    assert type(text_model).__name__.endswith("ForCausalLM")
    expected = answer(store(text_model, LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)))
    torch.testing.assert_close(answer(exported("adapter")), expected, atol=1e-4, rtol=0)
    run = launch.train("sft", model="adapter", data=rows, lora_r=2, max_steps=1, learning_rate=1e-9)
    continued = PeftModel.from_pretrained(families.load(base), run / "model")
    torch.testing.assert_close(answer(continued), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_training_an_adapter_further_keeps_its_added_tokens_and_its_vision_layers(rows, sharded):
    store(families.load(families.save("mistral3")), LoraConfig(task_type="CAUSAL_LM", r=2, **ATTENTION), 2)
    flags = {"ds": families.sharded()} if sharded else {}
    run = launch.train("sft", model="adapter", data=rows, lora_r=2, weight_decay=0.1, precision="bf16", **flags)
    before, after = families.tensors("adapter"), families.tensors(run / "model")
    assert before.keys() == after.keys()
    for name in before:
        assert torch.equal(after[name], before[name]) != ("language_model.layers" in name), name


def test_frozen_weights_are_saved_unrounded_even_if_their_file_has_gone(rows, monkeypatch):
    base = families.save("mistral3")
    before = families.tensors(base)
    monkeypatch.setattr("frictive.parallel.engine.Engine.step", lambda _: shutil.rmtree(base) or 1.0)
    after = families.tensors(launch.train("sft", model=base, data=rows, max_steps=1, precision="bf16") / "model")
    vision = [name for name in before if "vision_tower" in name]
    assert vision and all(torch.equal(after[name], before[name]) for name in vision)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name: name.replace("layers", "blocks"), "has no place for"),
        (lambda name: name.replace("layers.1", "layers.7"), "has no place for"),
        (lambda name: None if "layers.1" in name else name, "has no weights for"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llama, rows, capsys, change, message):
    store(families.load(llama), LoraConfig(**ATTENTION))
    tensors = {change(name): tensor for name, tensor in families.tensors("adapter").items() if change(name)}
    save_file(tensors, "adapter/adapter_model.safetensors")
    assert message in launch.refusal(capsys, "export", "adapter", output="merged")
    assert message in launch.refusal(capsys, "train", "sft", model="adapter", data=rows)
    assert not Path("merged").exists()


def test_an_activated_lora_is_refused(llama, capsys):
    store(families.load(llama), LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6], **ATTENTION))
    assert "neither merged nor scored" in launch.refusal(capsys, "export", "adapter", output="merged")


@pytest.mark.parametrize("own_record", [True, False])
def test_an_adapter_whose_base_has_changed_is_refused(rows, capsys, own_record):
    """Release 0.3.0 kept the fingerprint in run.json alone."""
    base = tiny.save("base", tiny.model())
    flags = {"data": rows, "lora_r": 2, "max_steps": 1, "save_every": 1}
    launch.train("sft", "first", model=base, **flags)
    launch.train("sft", "second", model="first/model", **flags)
    adapters = ["first", "first/checkpoints/step-1", "second"]
    if own_record:
        adapters.append(shutil.copytree("first/model", "copied"))
    else:
        for path in Path().rglob(BASE_RECORD):
            path.unlink()
        adapters.remove("first/checkpoints/step-1")  # which is now damaged
    exported("second")
    tiny.save(base, tiny.model(seed=1))
    for adapter in adapters:
        assert "has changed since the adapter" in launch.refusal(capsys, "export", adapter, output="other")
    assert "has changed since the adapter" in launch.refusal(capsys, "train", "sft", model="first/model", data=rows)


@pytest.mark.parametrize("own_record", [True, False])
def test_an_adapter_on_a_hub_model_follows_its_content_and_not_its_commit(rows, capsys, monkeypatch, own_record):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    repository = Path("hub/models--org--tiny")
    (repository / "refs").mkdir(parents=True)

    def commit(letter, seed):
        (repository / "refs/main").write_text(letter * 40)
        return tiny.save(repository / "snapshots" / (letter * 40), tiny.model(seed=seed))

    snapshot = commit("a", seed=0)
    run = launch.train("sft", model="org/tiny", data=rows, lora_r=2, max_steps=1)
    if not own_record:
        (run / "model" / BASE_RECORD).unlink()
    commit("b", seed=0)
    expected = answer(exported(run))
    commit("c", seed=1)
    if own_record:
        assert "has changed since" in " ".join(launch.refusal(capsys, "export", run, output="other").split())
    copy = shutil.copytree(snapshot, Path("tiny").resolve())
    config = run / "model/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(copy)}))
    shutil.rmtree("merged")
    assert torch.equal(answer(exported(run)), expected)


@pytest.mark.parametrize("family", families.TWO_CLASSES)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_our_adapter_loads_on_both_classes_of_a_multimodal_checkpoint(rows, family):
    base = families.save(family)
    adapter = launch.train("sft", model=base, data=rows, lora_r=2, max_steps=1, learning_rate=1e-2) / "model"
    expected = answer(exported(adapter))
    assert (expected - answer(families.load(base))).abs().max() > 1e-2
    for model in (
        PeftModel.from_pretrained(families.load(base), adapter),
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter),
        AutoModelForCausalLM.from_pretrained(adapter),
    ):
        torch.testing.assert_close(answer(model), expected, atol=5e-4, rtol=0)


def test_what_was_cached_without_a_multimodal_adapter_is_not_reused(rows, monkeypatch):
    store(families.load(families.save("qwen3_5")), LoraConfig(task_type="CAUSAL_LM", r=2, **ATTENTION))
    flags = {"model": "adapter", "data": rows, "lora_r": 2, "max_steps": 1, "cache_dir": "cache"}
    request = Write(asking("Why?"), 2)
    with monkeypatch.context() as release:  # 0.3.0 had no suffix, and left the adapter's weights out
        release.setattr(Source, "cache_suffix", "")
        release.setattr("frictive.models.adapters._fill", lambda *_: None)
        old = launch.train("dpo", "old", **flags)
        old_identity = Local("adapter").identity(request)
    new = launch.train("dpo", "new", **flags)
    assert launch.curve(new) == pytest.approx([math.log(2)], abs=1e-4)
    assert launch.record(new)["identity"] == launch.record(old)["identity"]
    assert Local("adapter").identity(request) != old_identity


def test_a_run_that_began_with_a_target_that_matches_nothing_resumes(rows, monkeypatch):
    words = launch.words("train", "sft", model=families.save("phi3"), data=rows, lora_r=2, max_steps=2, save_every=1)
    words += ["--output-dir", "run", "--lora-targets", "q_proj", "o_proj"]
    with monkeypatch.context() as release:  # 0.3.0 had no such check
        release.setattr("frictive.models.lora._unmatched", lambda *_: [])
        main(words)
    expected = families.tensors("run/model")
    shutil.rmtree("run/model")
    shutil.rmtree("run/checkpoints/step-2")
    Path("run/run.json").write_text(json.dumps(launch.record("run") | {"finished": False}))
    main(words)
    assert launch.record("run")["resumed_after_step"] == 1
    torch.testing.assert_close(families.tensors("run/model"), expected)


def test_an_adapter_on_an_adapter_is_refused(llama, capsys):
    store(families.load(llama), LoraConfig(**ATTENTION))
    path = shutil.copytree("adapter", Path("outer")) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "adapter"}))
    assert "Export that one first" in launch.refusal(capsys, "export", "outer", output="merged")


@pytest.mark.parametrize("command", [("plan",), ("train", "sft", "--data", "rows.jsonl")])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "o_proj"]])
def test_a_target_that_matches_nothing_is_refused_with_the_names_there_are(rows, capsys, command, targets):
    message = launch.refusal(capsys, *command, "--lora-targets", *targets, model=families.save("phi3"), lora_r=2)
    assert "named q_proj. It has o_proj, qkv_proj, gate_up_proj, down_proj." in " ".join(message.split())


def test_targets_that_peft_maps_onto_fused_experts_train_them(rows, capsys):
    base = families.save("qwen3_moe")
    words = launch.words("train", "sft", model=base, data=rows, lora_r=2, learning_rate=1e-2, max_steps=3)
    words += ["--lora-targets", "gate_proj", "up_proj", "down_proj"]
    main([*words, "--output-dir", "run"])
    main([*words, "--output-dir", "sharded", "--ds", families.sharded()])
    assert launch.curve("sharded") == pytest.approx(launch.curve("run"), abs=1e-4)
    assert f"{sum(map(torch.numel, families.tensors('run/model').values())):,} of" in capsys.readouterr().out
    adapted = PeftModel.from_pretrained(families.load(base), "run/model", strict_adapter_check="error")
    torch.testing.assert_close(answer(exported("run")), answer(adapted), atol=1e-4, rtol=0)
    before, after = families.tensors(base), families.tensors("merged")
    assert any(not torch.equal(after[name], before[name]) for name in before if ".experts." in name)


def test_a_deep_mixture_of_experts_gets_an_adapter_that_peft_reads_back(rows):
    """PEFT shortens twenty targets or more to names such as `up_proj`, which it then takes to mean the experts."""
    base = families.save("glm4_moe", num_hidden_layers=4)
    run = launch.train("sft", model=base, data=rows, lora_r=2, max_steps=1)
    PeftModel.from_pretrained(families.load(base), run / "model", strict_adapter_check="error")


def test_a_model_with_code_of_its_own_is_refused_without_a_question(capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it offered to run the model's code"))
    base = tiny.save("base", tiny.model())
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    Path(base, "config.json").write_text(json.dumps(families.config(base) | custom))
    assert "custom code" in " ".join(launch.refusal(capsys, "plan", model=base).split())
