"""Every major family goes through every command, and leaves as it came. `make test-families` runs this."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

import families
import launch
import plain
import tiny
from frictive.cli import main

pytestmark = pytest.mark.families
EXTRA = {"mtp.fc.weight": torch.linspace(-1, 1, 12).view(3, 4)}
TOWERS = ("vision", "visual", "multi_modal_projector", "mtp")


def reward(completion_ids, **_):
    return [sum(tokens) / 1000 for tokens in completion_ids]


def answer(model):
    return plain.logprobs(model, range(3, 60)).detach()


def assert_left_as_it_came(base, saved):
    before, after = families.tensors(base), families.tensors(saved)
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    for name in before:
        assert torch.equal(after[name], before[name]) or not any(part in name for part in TOWERS), name
    for key in ("architectures", "model_type", "tie_word_embeddings"):
        assert families.config(saved).get(key) == families.config(base).get(key)
    assert GenerationConfig.from_pretrained(saved).top_k == families.GENERATION["top_k"]
    for path in Path(base).glob("*processor*"):
        assert Path(saved, path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("family", families.ALL)
def test_it_is_planned_trained_sampled_saved_and_exported(family, capsys):
    base = families.save(family, extra=EXTRA)
    rows = tiny.friction_rows(2)
    common = {"model": base, "data": tiny.write("rows.jsonl", rows), "batch_size": 2, "learning_rate": 1e-3}
    start = families.load(base)

    main(launch.words("plan", model=base))
    assert f"of {start.num_parameters():,} weights train" in capsys.readouterr().out

    run = launch.train("sft", "full", **common, max_steps=2, checkpointed_layers=1)
    tokenizer = AutoTokenizer.from_pretrained(base)
    assert launch.record(run)["fused_head"]
    assert_left_as_it_came(base, run / "model")
    assert launch.curve(run)[1] < launch.curve(run)[0]
    trained = families.load(run / "model")
    before, after = (
        sum(plain.reply_logprobs(model, tokenizer, row["prompt"], row["chosen"]).sum() for row in rows)
        for model in (start, trained)
    )
    assert after > before

    sampling = {"reward": f"{__file__}:reward", "group_size": 2, "max_new_tokens": 3, "beta": 0.1}
    run = launch.train("grpo", "lora", **common | {"learning_rate": 1e-2}, **sampling, lora_r=2, max_steps=1)
    assert launch.curve(run, "kl") == [0]
    check = "ignore" if family in families.TWO_CLASSES else "error"  # the other class's names are left over
    adapted = PeftModel.from_pretrained(families.load(base), run / "model", strict_adapter_check=check)
    assert (answer(adapted) - answer(start)).abs().max() > 1e-3
    main(launch.words("export", run, output="merged"))
    assert_left_as_it_came(base, "merged")
    torch.testing.assert_close(answer(families.load("merged")), answer(adapted), atol=5e-4, rtol=0)

    capsys.readouterr()
    main(launch.words("intervene", model=run / "model", data="rows.jsonl", max_new_tokens=2, json=True))
    assert len([json.loads(line) for line in capsys.readouterr().out.splitlines()]) == len(rows)


@pytest.mark.parametrize("family", families.ALL)
def test_sharded_in_bf16_it_keeps_each_tensors_type(family):
    base = families.save(family, dtype=torch.bfloat16, extra=EXTRA)
    data = tiny.write("rows.jsonl", tiny.friction_rows(2))
    run = launch.train("sft", model=base, data=data, max_steps=1, precision="bf16", ds=families.sharded())
    assert not launch.record(run)["weights_whole"]
    assert_left_as_it_came(base, run / "model")
    before, after = families.tensors(base), families.tensors(run / "model")
    assert {name: tensor.dtype for name, tensor in after.items()} == {name: t.dtype for name, t in before.items()}


def test_two_ranks_agree_with_one_on_fp32_weights_towers_and_experts():
    data = tiny.write("rows.jsonl", tiny.friction_rows(4))
    routed = {"model": families.save("glm4_moe", "routed", torch.bfloat16), "precision": "bf16"}
    cases = {
        "routers": launch.words(**routed),
        "towers": launch.words(model=families.save("mistral3", "towers"), checkpointed_layers=1),
        "experts": [*launch.words(model="routed", lora_r=2), "--lora-targets", "gate_proj", "up_proj"],
    }
    layouts = {"whole": [], "sharded": ["--ds", families.sharded()]}

    def command(case, name):
        flags = launch.words(data=data, max_steps=3, learning_rate=1e-2, output_dir=f"{case}-{name}")
        return ["train", "sft", *cases[case], *flags]

    launch.commands_on_two_ranks([command(case, name) + flags for case in cases for name, flags in layouts.items()])
    for case in cases:
        main(command(case, "alone"))
        for name in layouts:
            tolerance = 0.02 if case == "routers" else 1e-4
            assert launch.curve(f"{case}-{name}") == pytest.approx(launch.curve(f"{case}-alone"), abs=tolerance)
    router, start = "model.layers.1.mlp.gate.weight", families.tensors("routed")
    alone, *others = (families.tensors(f"routers-{name}/model")[router] - start[router] for name in ("alone", *layouts))
    assert all(other.dtype == torch.float32 and (other - alone).norm() < 0.3 * alone.norm() for other in others)
