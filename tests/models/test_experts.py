"""LoRA on fused experts, against PEFT's own code, which adds each update to a copy of the experts' weights."""

import copy
from pathlib import Path

import pytest
import torch
from peft import PeftModel

import families
import launch
import plain
import tiny
from frictive.cli import main
from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import lora, private_names
from frictive.models.layers import experts
from frictive.models.size import Size

TOKENS = range(3, 40)
BOTH = ("all-linear", "experts")
# They are short, since the simulated GPU spends its time on each token.
ROWS = [{"prompt": prompt, "chosen": " why", "rejected": " no"} for prompt in ("the", "the block", "we", "is it")]


def adapted(family, *targets, rank=3):
    model = lora.add(families.model(family), Settings(lora_r=rank, lora_targets=targets), scalar_head=False)
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=0.3)
    return model.to(tiny.DEVICE).eval()


def answer_and_gradients(model):
    logprobs = plain.logprobs(model, TOKENS)
    logprobs.sum().backward()
    return logprobs, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def train(folder, *flags, targets=BOTH, **settings):
    data = tiny.write("rows.jsonl", ROWS)
    settings = {"lora_r": 2, "learning_rate": 1e-2, "max_steps": 3, "batch_size": 2, "precision": "fp32"} | settings
    words = launch.words("train", "dpo", data=data, output_dir=folder, **settings)
    return [*words, *flags, *(["--lora-targets", *targets] if targets else [])]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])  # the second's weights are transposed, and have biases
@pytest.mark.parametrize("targets", [("experts",), ("experts.down_proj",), ()])
def test_answers_and_gradients_are_those_of_peft_and_transformers(family, targets):
    theirs = adapted(family, *targets) if targets else families.model(family).to(tiny.DEVICE)
    ours = copy.deepcopy(theirs)
    experts.fuse(ours)
    torch.testing.assert_close(answer_and_gradients(ours), answer_and_gradients(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("with_adapter", [True, False])
def test_no_copy_or_view_of_the_experts_is_kept_for_the_backward_pass(with_adapter):
    """A copy would double the model's memory, and a view would keep in memory what ZeRO-3 has gathered."""
    model = adapted("qwen3_moe", "experts") if with_adapter else families.model("qwen3_moe").to(tiny.DEVICE)
    experts.fuse(model)
    model.enable_input_require_grads()  # or the first product would have nothing to keep
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        plain.logprobs(model, TOKENS)
    as_large = [tensor for tensor in saved if tensor.dim() == 3 and len(tensor) == 4 and min(tensor.shape[1:]) >= 16]
    assert len(as_large) == 4 and all(isinstance(tensor, torch.nn.Parameter) for tensor in as_large)


def test_the_reference_pass_turns_it_off():
    model = adapted("qwen3_moe", *BOTH)
    experts.fuse(model)
    base = plain.logprobs(families.model("qwen3_moe").to(tiny.DEVICE), TOKENS)
    with torch.no_grad(), lora.as_it_started(model):
        torch.testing.assert_close(plain.logprobs(model, TOKENS), base)
    assert (plain.logprobs(model, TOKENS) - base).abs().max() > 0.01


def test_an_adapter_is_never_left_out_in_silence(monkeypatch):
    model = adapted("qwen3_moe", "experts")
    experts.fuse(model)
    monkeypatch.setattr(private_names, "grouped_experts_forward", lambda linear, module, hidden, *_: hidden)
    with pytest.raises(UserError, match="_grouped_linear"):
        plain.logprobs(model, TOKENS)


@pytest.mark.parametrize("target", ["mlp.experts.gate_up_proj", "gate_up_proj"])
def test_one_matrix_of_the_experts_can_be_named(target):
    names = adapted("gpt_oss", target).targeted_parameter_names
    assert names == [f"model.layers.{layer}.mlp.experts.gate_up_proj" for layer in range(2)]


def test_a_dense_model_has_no_experts_to_adapt():
    with pytest.raises(UserError, match="no linear layer named experts"):
        adapted("qwen3", *BOTH)


def test_the_plan_counts_the_copies_that_peft_makes_of_other_experts():
    settings = Settings(lora_r=2, lora_targets=("experts",))
    assert Size.of(families.model("llama4_text").config, settings).copied_experts == 2 * 2 * 3 * 32 * 48
    assert Size.of(families.model("qwen3_moe").config, settings).copied_experts == 0


@pytest.mark.families
@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss", "qwen3_5_moe", "llama4_text"])
def test_such_an_adapter_resumes_loads_in_peft_merges_and_trains_on(family, capsys):
    base = families.save(family, **({"num_hidden_layers": 4} if family == "glm4_moe" else {}))  # PEFT shortens names
    command = train("run", model=base, save_every=1, keep_checkpoints=3)
    main(command)
    unbroken, weights = launch.curve("run"), families.tensors("run/model")
    assert any(".experts." in name and "lora_B" in name and weights[name].any() for name in weights)

    Path("run/run.json").write_text(Path("run/run.json").read_text().replace('"finished": true', '"finished": false'))
    for step in (2, 3):
        Path(f"run/checkpoints/step-{step}").rename(f"step-{step}")
    main(command)
    assert launch.record("run")["resumed_after_step"] == 1 and launch.curve("run") == pytest.approx(unbroken)
    torch.testing.assert_close(families.tensors("run/model"), weights)

    check = "ignore" if family in families.TWO_CLASSES else "error"  # the other class's names are left over
    in_peft = PeftModel.from_pretrained(families.load(base), "run/model", strict_adapter_check=check)
    main(launch.words("export", "run", output="merged"))
    answers = [plain.logprobs(model, TOKENS) for model in (families.load("merged"), in_peft, families.load(base))]
    torch.testing.assert_close(answers[0], answers[1], atol=5e-4, rtol=0)
    assert (answers[1] - answers[2]).abs().max() > 1e-3

    count = sum(weight.numel() for name, weight in in_peft.named_parameters() if ".lora_" in name)
    capsys.readouterr()
    main(launch.words("plan", model="run/model", lora_r=2))
    assert f"{count:,} of" in capsys.readouterr().out
    main(train("second", model="run/model", max_steps=1))
    assert launch.curve("second", "margin") == pytest.approx([0], abs=1e-4)  # it is its own reference


@pytest.mark.families
def test_two_ranks_agree_with_one_replicated_and_sharded():
    base = families.save("qwen3_moe", router_aux_loss_coef=0.5)
    layouts = {"replicated": [], "sharded": ["--ds", families.sharded(), "--checkpointed-layers", "1"]}
    launch.commands_on_two_ranks([train(name, *flags, model=base) for name, flags in layouts.items()])
    main(train("alone", model=base))
    assert [launch.record(name)["weights_whole"] for name in layouts] == [True, False]
    for name in layouts:
        for metric in ("loss", "aux_loss", "grad_norm"):
            assert launch.curve(name, metric) == pytest.approx(launch.curve("alone", metric), rel=1e-3)
        torch.testing.assert_close(
            families.tensors(f"{name}/model"), families.tensors("alone/model"), atol=1e-3, rtol=0
        )
