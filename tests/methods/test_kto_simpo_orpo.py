"""KTO, SimPO and ORPO give TRL's loss and gradient norm at each step, however the step is split."""

import pytest
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import launch
import tiny
from frictive.data.forms import SIDES, said

ROWS = tiny.friction_rows(36)[::3]
CHATS = [{"prompt": row["prompt"][1:]} | {side: said(row[side]) for side in SIDES} for row in ROWS]
TEXTS = [{"prompt": row["frictive_state"]} | {side: f" {row[side]}" for side in SIDES} for row in ROWS]
COMMON = {"max_steps": 3, "learning_rate": 1e-3}
# TRL's CPO and ORPO trainers add an EOS to a reply that ends in anything else, such as ChatML's new line.
ENDS_IN_EOS = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")


def unpaired(pairs):
    sides = [SIDES[index % 3 == 0] for index in range(len(pairs))]
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(pairs, sides, strict=True)
    ]


def by_trl(config, trainer, model, rows, batch_size=4, reference=None, **options):
    """Its lines of metrics, at one micro-batch a step."""
    arguments = config(
        "trl",
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **COMMON | options,
    )
    if trainer is trl.KTOTrainer:  # it shuffles once, which this undoes
        order = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=arguments.seed)["row"]
        rows = [row for _, row in sorted(zip(order, rows, strict=True), key=lambda pair: pair[0])]
    training = trainer(
        AutoModelForCausalLM.from_pretrained(model),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        **({"ref_model": AutoModelForCausalLM.from_pretrained(reference)} if reference else {}),
    )
    training.train()
    return [line for line in training.state.log_history if "loss" in line]


def flags(model, rows, **changes):
    data = tiny.write("rows.jsonl", rows)
    return {"model": model, "data": data, "batch_size": 4, "no_shuffle": True, "max_tokens": 150} | COMMON | changes


def assert_same(run, lines, **metrics):
    for ours, theirs in ({"loss": "loss", "grad_norm": "grad_norm"} | metrics).items():
        expected = [line[theirs] for line in lines]
        assert launch.curve(run, ours) == pytest.approx(expected, rel=1e-4, abs=1e-5), ours


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Its sharp, random predictions are worse than the policy's, so the KL estimate is above its clamp at 0."""
    return tiny.save(tmp_path_factory.mktemp("reference"), tiny.model(seed=5, initializer_range=0.2))


@pytest.mark.parametrize("pairs", [CHATS, TEXTS], ids=["chat", "text"])
def test_kto_on_labelled_replies(llama, reference, pairs):
    options = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.4, "reference": reference}
    lines = by_trl(trl.KTOConfig, trl.KTOTrainer, llama, unpaired(pairs), **options)
    assert min(line["kl"] for line in lines) > 1
    run = launch.train("kto", **flags(llama, unpaired(pairs), **options))
    assert_same(run, lines, kl="kl", chosen_reward="rewards/chosen", rejected_reward="rewards/rejected")


@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_kto_on_pairs_is_trl_on_each_steps_chosen_and_then_rejected_replies(llama, loss):
    steps = [Dataset.from_list(CHATS[start : start + 4]) for start in (0, 4, 8)]
    rows = [row for step in steps for row in trl.unpair_preference_dataset(step)]
    lines = by_trl(trl.KTOConfig, trl.KTOTrainer, llama, rows, batch_size=8, loss_type=loss)
    assert_same(launch.train("kto", **flags(llama, CHATS, loss=loss)), lines)


@pytest.mark.parametrize(
    ("rows", "options"),
    [(CHATS, {}), (TEXTS, {"beta": 2, "simpo_gamma": 1, "label_smoothing": 0.1, "cpo_alpha": 0.3})],
)
def test_simpo(rows, options):
    model = tiny.save("model", tiny.model(), ENDS_IN_EOS)
    lines = by_trl(CPOConfig, CPOTrainer, model, rows, loss_type="simpo", **{"cpo_alpha": 0} | options)
    assert_same(launch.train("simpo", **flags(model, rows, **options)), lines, margin="rewards/margins")


@pytest.mark.parametrize(("rows", "options"), [(CHATS, {}), (TEXTS, {"beta": 2})])
def test_orpo(rows, options):
    model = tiny.save("model", tiny.model(), ENDS_IN_EOS)
    lines = by_trl(ORPOConfig, ORPOTrainer, model, rows, **options)
    run = launch.train("orpo", **flags(model, rows, **options))
    assert_same(run, lines, sft_loss="nll_loss", log_odds_chosen="log_odds_chosen")
