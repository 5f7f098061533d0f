from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

import launch
import plain
import tiny
from frictive.cli import main
from frictive.models import saving
from frictive.rollout.ends import end_tokens


def exported(run, kind=AutoModelForCausalLM, **flags):
    main(launch.words("export", run, output="merged", **flags))
    assert not Path("merged/adapter_config.json").exists()
    return kind.from_pretrained("merged", dtype="auto")


def answer(model):
    return plain.logprobs(model.float(), range(3, 60))


def test_a_small_update_to_a_bf16_model_is_not_rounded_away(friction_file, capsys):
    base = tiny.save("base", tiny.model(tie_word_embeddings=True).bfloat16())
    run = launch.train(model=base, data=friction_file, lora_r=2, learning_rate=1e-5)
    start = answer(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), run / "model")
    merged = exported(run)
    assert merged.dtype == torch.float32
    assert "so the export is fp32" in capsys.readouterr().out
    assert (answer(merged) - answer(adapted)).norm() < 0.01 * (answer(adapted) - start).norm()


def test_a_checkpoint_of_a_mixture_of_experts_comes_out_in_shards_in_its_own_layout(friction_file, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 100_000)
    base = tiny.save("base", tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16))
    run = launch.train(model=base, data=friction_file, save_every=2, learning_rate=1e-3)
    merged = exported(run / "checkpoints" / "step-2")
    assert torch.equal(answer(merged), answer(AutoModelForCausalLM.from_pretrained(run / "model")))
    shards = [load_file(path) for path in Path("merged").glob("*.safetensors")]
    assert len(shards) > 1
    assert {name for shard in shards for name in shard} == set(load_file("base/model.safetensors"))


def test_an_adapter_on_a_mixture_of_experts_is_as_large_as_planned_and_merges(friction_file, capsys):
    base = tiny.save("base", tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16))
    run = launch.train(model=base, data=friction_file, lora_r=2, learning_rate=1e-2)
    trained = sum(weight.numel() for weight in load_file(run / "model/adapter_model.safetensors").values())
    assert f"{trained:,} of" in capsys.readouterr().out
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run / "model")
    torch.testing.assert_close(answer(exported(run)), answer(adapted))


def test_an_adapter_trained_in_bf16_is_saved_unrounded(llama, friction_file):
    run = launch.train(model=llama, data=friction_file, lora_r=2, precision="bf16", save_every=2)
    state = load_file(run / "checkpoints/step-2/state-0-0.safetensors")
    for name, weight in load_file(run / "model/adapter_model.safetensors").items():
        assert torch.equal(weight.flatten(), state[name.replace(".weight", ".default.weight/master")])


def test_a_reward_adapter_comes_out_with_its_head(llama, friction_file):
    llama = launch.train("reward", "first", model=llama, data=friction_file) / "model"
    run, tokens = launch.train("reward", model=llama, data=friction_file, lora_r=2), torch.arange(3, 30)[None]
    adapted = AutoPeftModelForSequenceClassification.from_pretrained(run / "model", num_labels=1)
    torch.testing.assert_close(exported(run, AutoModelForSequenceClassification)(tokens).logits, adapted(tokens).logits)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_base_model_is_saved_stopping_where_its_template_ends_a_turn(friction_file, lora_r):
    model, tokenizer = tiny.model(eos_token_id=0), tiny.tokenizer()
    tokenizer.eos_token = "<|pad|>"
    tokenizer.save_pretrained(tiny.save("base", model))
    stops = [0, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert end_tokens(model, tokenizer) == set(stops)
    run = launch.train("sft", model="base", data=friction_file, lora_r=lora_r, max_steps=1, save_every=1)
    for folder in (run / "model", run / "checkpoints/step-1/model"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == stops
    assert exported(run).generation_config.eos_token_id == stops


def test_it_overwrites_nothing_and_names_what_can_be_exported(llama, friction_file, capsys):
    with pytest.raises(SystemExit):
        launch.train("sft", model=llama, data=friction_file, time_limit=0.001)
    assert "run/checkpoints/step-1" in launch.refusal(capsys, "export", "run", output="merged")
    assert "is not empty" in launch.refusal(capsys, "export", "run/checkpoints/step-1", output=llama)
