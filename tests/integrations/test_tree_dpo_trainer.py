import importlib
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import tiny
from frictive.errors import UserError
from frictive.integrations.trl import TreeDPOTrainer

pytestmark = pytest.mark.filterwarnings("error:tree_logprobs")  # the warning that it could not share tokens
NOT_LOGGED = ("logits/chosen", "logits/rejected", "mean_token_accuracy")
TIMINGS = ("runtime", "per_second", "total_flos")


def pairs(start, end):
    return Dataset.from_list(
        [
            {"prompt": row["prompt"]}
            | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            for row in tiny.friction_rows(end)[start:]
        ]
    )


def trainer(kind, folder, setup="full", compute_metrics=None, **options):
    model, more = AutoModelForCausalLM.from_pretrained(folder), {}
    if setup == "lora":
        more["peft_config"] = LoraConfig()
    elif setup == "continued":
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(init_lora_weights=False))
    elif setup == "other reference":
        more["ref_model"] = tiny.model(seed=1)
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "bf16": False}
    config = DPOConfig("out", logging_steps=1, save_strategy="no", report_to=[], **defaults | options)
    return kind(model, args=config, train_dataset=pairs(0, 4), compute_metrics=compute_metrics, **more)


def logs(trainer, evaluate):
    trainer.train()
    if evaluate:
        trainer.evaluate(pairs(4, 6))
    return [
        {name: value for name, value in line.items() if not name.endswith(TIMINGS)}
        for line in trainer.state.log_history
    ]


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("full", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("full", {"precompute_ref_log_probs": True, "loss_type": ["ipo", "sft"], "gradient_accumulation_steps": 2}),
        ("other reference", {"ld_alpha": 0.5}),
        ("lora", {}),
        ("lora", {"precompute_ref_log_probs": True}),
        ("continued", {}),
    ],
)
def test_it_logs_what_trl_logs_and_no_pass_leaves_the_tree(llama, monkeypatch, setup, options):
    evaluate = not (setup == "full" and options.get("precompute_ref_log_probs"))  # TRL has no reference left by then
    theirs = logs(trainer(DPOTrainer, llama, setup, **options), evaluate)
    monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")  # every pass of TRL's own ends in it
    ours = logs(trainer(TreeDPOTrainer, llama, setup, **options), evaluate)
    assert theirs[1]["rewards/margins"] != 0
    for our_line, their_line in zip(ours, theirs, strict=True):
        expected = {name: value for name, value in their_line.items() if not name.endswith(NOT_LOGGED)}
        if abs(expected.get("rewards/margins", 1)) < 1e-5:  # before the first update, the winner is rounding error
            expected["rewards/accuracies"] = our_line["rewards/accuracies"]
        assert our_line == pytest.approx(expected, rel=2e-4, abs=5e-5)


def test_under_autocast_the_policy_starts_equal_to_its_reference(llama):
    ours = trainer(TreeDPOTrainer, llama, "lora", bf16=True, use_cpu=True, max_steps=1)
    assert logs(ours, evaluate=False)[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    "option",
    [
        {"use_weighting": True},
        {"compute_metrics": print},
        {"metric_for_best_model": "eval_mean_token_accuracy"},
        {"disable_dropout": False},
        {"neftune_noise_alpha": 5.0},
    ],
)
def test_an_option_that_the_tree_cannot_honour_is_refused(llama, option):
    with pytest.raises(UserError, match=next(iter(option))):
        trainer(TreeDPOTrainer, llama, **option)


def test_a_router_loss_is_refused_before_the_reference_is_computed(monkeypatch):
    folder = tiny.save("moe", tiny.model("mixtral", num_local_experts=2))
    monkeypatch.delattr("frictive.integrations.trl.tree_logprobs")
    with pytest.raises(UserError, match="router_aux_loss_coef=0"):
        trainer(TreeDPOTrainer, folder, precompute_ref_log_probs=True)


def test_predictions_and_images_are_refused(llama):
    ours = trainer(TreeDPOTrainer, llama)
    with pytest.raises(UserError, match="predictions"):
        ours.predict(ours.train_dataset)
    batch = next(iter(ours.get_train_dataloader()))
    with pytest.raises(UserError, match="pixel_values"):
        ours.compute_loss(ours.model, batch | {"pixel_values": torch.zeros(1)})


def test_without_trl_the_import_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "frictive.integrations.trl")
    with pytest.raises(ImportError, match=r"pip install 'frictive\[trl\]'"):
        importlib.import_module("frictive.integrations.trl")
