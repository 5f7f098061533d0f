"""The same file and settings give TRL's loss and gradient norm at each step."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import launch
import plain
import tiny
from frictive.data.forms import said
from frictive_kernels.variants import DPO_LOSSES

ROWS = tiny.friction_rows(12)
SIDES = ("chosen", "rejected")
MARKED = tiny.CHATML.replace(
    "{{ m.content }}<|im_end|>\n",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}",
)
FORMS = {
    "chat": lambda row: {"prompt": row["prompt"][1:]} | {side: said(row[side]) for side in SIDES},
    "implicit chat": lambda row: {side: row["prompt"][1:] + said(row[side]) for side in SIDES},
    "text": lambda row: {"prompt": row["frictive_state"] + " "} | {side: row[side] for side in SIDES},
    "implicit text": lambda row: {side: f"{row['frictive_state']} A: {row[side]}" for side in SIDES},
    "completion": lambda row: {"prompt": row["frictive_state"], "completion": " " + row["chosen"]},
    "chat completion": lambda row: {"prompt": row["prompt"], "completion": said(row["chosen"])},
    "conversation": lambda row: {"messages": [t for side in SIDES for t in (row["prompt"][1], *said(row[side]))]},
    "document": lambda row: {"text": row["chosen"]},
    "margin": lambda row: FORMS["text"](row) | {"margin": len(row["chosen"]) / 50},
}


def compare(method, model, form, ours=(), theirs=(), their_model=None, **trainer_options):
    rows, name = [FORMS[form](row) for row in ROWS], {"ipo": "DPO", "reward": "Reward"}.get(method, method.upper())
    common = {"max_steps": 3, "learning_rate": 1e-3, "seed": 3}
    data = tiny.write("rows.jsonl", rows)
    run = launch.train(
        method, model=model, data=data, batch_size=4, no_shuffle=True, max_tokens=150, **common, **dict(ours)
    )
    config = getattr(trl, f"{name}Config")(
        "trl",
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **common,
        **dict(theirs),
    )
    dataset = Dataset.from_list(rows)
    trainer = getattr(trl, f"{name}Trainer")(
        their_model or model, args=config, train_dataset=dataset, **trainer_options
    )
    trainer.train()
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in trainer.state.log_history if key in line]
        assert launch.curve(run, key) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    return run, trainer.model


@pytest.mark.parametrize("loss", DPO_LOSSES)
def test_each_dpo_variant(llama, loss):
    options = {"label_smoothing": 0.1} if loss in ("robust", "exo_pair") else {}
    compare("dpo", llama, "text", options | {"loss": loss}, options | {"loss_type": [loss]})


@pytest.mark.parametrize("form", ["chat", "implicit chat", "implicit text"])
def test_each_form_of_pair(llama, form):
    compare("ipo", llama, form, {"beta": 0.5}, {"loss_type": ["ipo"], "beta": 0.5})


def test_an_added_sft_term_with_warm_up_and_decay(llama):
    both = {"warmup_steps": 1, "weight_decay": 0.5}
    theirs = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3], "lr_scheduler_type": "cosine"}
    compare("dpo", llama, "chat", both | {"sft_weight": 0.3, "lr_schedule": "cosine"}, both | theirs)


def test_a_separate_reference(llama):
    other = tiny.save("other", tiny.model(seed=5))
    compare("dpo", llama, "chat", {"reference": other}, ref_model=AutoModelForCausalLM.from_pretrained(other))


@pytest.mark.parametrize("form", ["completion", "chat completion", "document"])
def test_sft(llama, form):
    compare("sft", llama, form)


def test_sft_on_every_assistant_turn(llama):
    marked = tiny.save("marked", AutoModelForCausalLM.from_pretrained(llama), MARKED)
    compare("sft", llama, "conversation", theirs={"assistant_only_loss": True}, their_model=marked)


@pytest.mark.parametrize(("form", "centering"), [("chat", 0), ("margin", 0.1)])
def test_the_reward_model(llama, form, centering):
    run, theirs = compare(
        "reward", llama, form, {"center_rewards": centering}, {"center_rewards_coefficient": centering}
    )
    assert launch.record(run)["layout"] == "tree"
    tokens = torch.arange(3, 43).view(2, 20)
    ours = AutoModelForSequenceClassification.from_pretrained(run / "model")
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-3, rtol=0)


def test_a_reward_model_whose_padding_is_its_end_of_text():
    tokenizer, folder = tiny.tokenizer(), tiny.save("model", tiny.model())
    tokenizer.pad_token = None
    tokenizer.save_pretrained(folder)
    compare("reward", folder, "text")


def test_a_reward_adapter_loads_with_its_head(llama):
    data = tiny.write("rows.jsonl", rows := [FORMS["text"](row) for row in ROWS])
    run = launch.train("reward", model=llama, data=data, eval_data=data, lora_r=2)
    model = AutoPeftModelForSequenceClassification.from_pretrained(run / "model", num_labels=1)
    tokenizer = tiny.tokenizer()

    def reward(text):
        return model(**tokenizer(text + tokenizer.eos_token, return_tensors="pt")).logits.item()

    margins = [reward(row["prompt"] + row["chosen"]) - reward(row["prompt"] + row["rejected"]) for row in rows]
    assert launch.curve(run, "eval_margin")[-1] == pytest.approx(sum(margins) / len(rows), abs=1e-4)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_sft_then_dpo_with_weighted_rows(llama, lora_r):
    rows = [row | {"weight": index % 3} for index, row in enumerate(ROWS)]
    flags = {"data": tiny.write("rows.jsonl", rows), "batch_size": 4, "no_shuffle": True, "learning_rate": 1e-3}
    tuned = launch.train("sft", "sft", model=llama, lora_r=lora_r, **flags) / "model"
    start = (AutoPeftModelForCausalLM if lora_r else AutoModelForCausalLM).from_pretrained(tuned)

    def loss(policy, reference, tokenizer, row):
        chosen, rejected, ref_chosen, ref_rejected = (
            plain.reply_logprobs(model, tokenizer, row["prompt"], row[side]).sum()
            for model in (policy, reference)
            for side in SIDES
        )
        return -row["weight"] * (0.1 * (chosen - ref_chosen - rejected + ref_rejected)).sigmoid().log()

    start = start.merge_and_unload().requires_grad_() if lora_r else start
    expected, _, _ = plain.train(llama, rows, 3, 4, 1e-3, loss, start=start)
    assert launch.curve(launch.train("dpo", model=tuned, **flags)) == pytest.approx(expected, rel=1e-4)
