"""KTO, SimPO and ORPO give TRL's loss and gradient norm at each step, however the step is split."""

from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import launch
import plain
import tiny
from frictive.data import dataset as frictive_dataset
from frictive.data.forms import SIDES, said
from frictive.methods import KTO, ORPO, Encoder, Row, SimPO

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


@pytest.mark.parametrize("pairs", [CHATS, pytest.param(TEXTS, marks=pytest.mark.slow)], ids=["chat", "text"])
def test_kto_on_labelled_replies(llama, reference, pairs):
    options = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.4, "reference": reference}
    lines = by_trl(trl.KTOConfig, trl.KTOTrainer, llama, unpaired(pairs), **options)
    assert min(line["kl"] for line in lines) > 1
    run = launch.train("kto", **flags(llama, unpaired(pairs), **options))
    assert_same(run, lines, kl="kl", chosen_reward="rewards/chosen", rejected_reward="rewards/rejected")


def test_tokens_computed_includes_the_pass_for_ktos_kl_estimate(llama):
    """That pass swaps the two rows' replies, so it reads as many tokens again if no two sequences share any."""
    run = launch.train("kto", **flags(llama, unpaired(CHATS[:2]), batch_size=2, max_steps=1, max_tokens=1))
    [tokens] = launch.curve(run, "tokens_flat")
    assert launch.curve(run, "tokens_computed") == [2 * (tokens - 2)]  # a sequence's last token predicts nothing


@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
@pytest.mark.slow
def test_kto_on_pairs_is_trl_on_each_steps_chosen_and_then_rejected_replies(llama, loss):
    steps = [Dataset.from_list(CHATS[start : start + 4]) for start in (0, 4, 8)]
    rows = [row for step in steps for row in trl.unpair_preference_dataset(step)]
    lines = by_trl(trl.KTOConfig, trl.KTOTrainer, llama, rows, batch_size=8, loss_type=loss)
    assert_same(launch.train("kto", **flags(llama, CHATS, loss=loss)), lines)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(CHATS, {}, marks=pytest.mark.slow),
        (TEXTS, {"beta": 2, "simpo_gamma": 1, "label_smoothing": 0.1, "cpo_alpha": 0.3}),
    ],
)
def test_simpo(rows, options):
    model = tiny.save("model", tiny.model(), ENDS_IN_EOS)
    lines = by_trl(CPOConfig, CPOTrainer, model, rows, loss_type="simpo", **{"cpo_alpha": 0} | options)
    assert_same(launch.train("simpo", **flags(model, rows, **options)), lines, margin="rewards/margins")


@pytest.mark.parametrize(("rows", "options"), [(CHATS, {}), pytest.param(TEXTS, {"beta": 2}, marks=pytest.mark.slow)])
def test_orpo(rows, options):
    model = tiny.save("model", tiny.model(), ENDS_IN_EOS)
    lines = by_trl(ORPOConfig, ORPOTrainer, model, rows, **options)
    run = launch.train("orpo", **flags(model, rows, **options))
    assert_same(run, lines, sft_loss="nll_loss", log_odds_chosen="log_odds_chosen")


def test_kto_refuses_a_step_that_has_no_other_prompts(llama, capsys):
    data = tiny.write("rows.jsonl", CHATS)
    assert "Raise --batch-size" in launch.refusal(capsys, "train", "kto", model=llama, data=data, batch_size=1)
    assert "Leave --group" in launch.refusal(capsys, "train", "kto", model=llama, data=data, group_by_prompt=True)


def test_a_mismatched_reply_loses_its_end_if_it_is_too_long():
    rows = [
        {"prompt": "a b c d e f", "completion": " g", "label": 1},
        {"prompt": "h", "completion": " i j", "label": 0},
    ]
    tokenizer = tiny.tokenizer()
    examples = [KTO().encode(Row("", row), Encoder(tokenizer, 99)) for row in rows]
    sequences = KTO().baseline_sequences(examples, max_length=len(tokenizer.encode("a b c d e f i")))
    assert [tokenizer.decode(each.tokens) for each in sequences] == ["a b c d e f i", "h g<|im_end|>"]
    assert [tokenizer.decode(each.tokens[each.scored]) for each in sequences] == [" i", " g<|im_end|>"]


def test_orpo_knows_rows_with_one_prompt_although_it_scores_the_prompt():
    rows = [Row("", row) for row in CHATS]
    orpo, simpo = (
        frictive_dataset.Dataset(rows, partial(method.encode, encoder=Encoder(tiny.tokenizer(), 512)))
        for method in (ORPO(), SimPO())
    )
    assert orpo.prompts.tolist() == simpo.prompts.tolist()


@pytest.mark.slow
def test_neither_micro_batches_nor_the_cache_change_kto(llama, reference):
    common = flags(llama, CHATS[:5] + unpaired(CHATS[5:]), reference=reference, eval_data="rows.jsonl", max_steps=4)
    del common["no_shuffle"]
    whole, split = (launch.train("kto", f"{tokens}", **common | {"max_tokens": tokens}) for tokens in (4096, 1))
    for name in ("loss", "grad_norm", "kl", "eval_loss", "eval_kl"):
        assert launch.curve(split, name) == pytest.approx(launch.curve(whole, name), rel=1e-4)
    assert launch.record(split)["reference_tokens_computed"] == 0
    assert not launch.record(split)["settings"]["group_by_prompt"]


@pytest.mark.slow
def test_ranks_do_not_change_kto(llama, reference):
    """Steps of five rows leave a rank a dummy micro-batch, and the last step of the epoch has a single row."""
    sharded = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    rows = CHATS[:4] + unpaired(CHATS[5:])
    common = flags(llama, rows, reference=reference, eval_data="rows.jsonl", batch_size=5, max_steps=4)
    cases = {"replicated": {"max_tokens": 4096}, "sharded": {"ds": tiny.write("ds.json", [sharded]), "max_tokens": 1}}
    launch.commands_on_two_ranks(
        [
            launch.words("train", "kto", output_dir=name, cache_dir=f"{name}-cache", **common | case)
            for name, case in cases.items()
        ]
    )
    alone = launch.train("kto", **common)
    assert max(launch.curve(alone, "kl")) > 1
    for run in cases:
        assert (launch.record(run)["ranks"], launch.record(run)["weights_whole"]) == (2, run == "replicated")
        for name in ("loss", "grad_norm", "kl", "chosen_reward", "eval_loss", "eval_kl"):
            assert launch.curve(run, name) == pytest.approx(launch.curve(alone, name), rel=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kto", "simpo", "orpo"])
def test_silent_rows_leave_a_methods_own_loss_as_it_is(llama, method):
    """The silent rows are half of the first step, and all of the second. The expected loss is from a plain loop."""
    pairs = [row | {"prompt": row["prompt"][1:]} for row in ROWS[:2]]
    silent = [{"prompt": row["prompt"], "intervene": False} for row in CHATS[2:8]]
    reference = tiny.save("reference", tiny.model(seed=5, initializer_range=0.25))
    options = {"reference": reference} if method == "kto" else {}
    run = launch.train(method, **flags(llama, [pairs[0], *silent[:2], pairs[1], *silent[2:]], max_steps=2, **options))
    policy, frozen = (AutoModelForCausalLM.from_pretrained(folder) for folder in (llama, reference))
    tokenizer = tiny.tokenizer()

    def logprobs(model, asked, row, side):
        whole = plain.reply_logprobs(model, tokenizer, asked["prompt"], f"Speak\n{row[side]}")
        return whole[len(tokenizer.encode("Speak\n")) :]

    def logratio(*where):
        return (logprobs(policy, *where) - logprobs(frozen, *where)).sum()

    chosen, rejected = (torch.stack([logprobs(policy, row, row, side).mean() for row in pairs]) for side in SIDES)
    if method == "kto":
        kl = sum(logratio(asked, row, side) for asked, row in (pairs, pairs[::-1]) for side in SIDES) / 4
        assert launch.curve(run, "kl") == [pytest.approx(kl.item(), rel=1e-4)]
        gains = [
            sign * (logratio(row, row, side) - kl) for row in pairs for side, sign in zip(SIDES, (1, -1), strict=True)
        ]
        expected = (1 - torch.sigmoid(0.1 * torch.stack(gains))).mean()
    elif method == "simpo":
        expected = -logsigmoid(0.1 * (chosen - rejected) - 0.5).mean()
    else:
        asked = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in pairs]
        prompts = [plain.logprobs(policy, tokens) for tokens in asked]
        imitation = -torch.cat([*prompts, *(logprobs(policy, row, row, "chosen") for row in pairs)]).mean()
        expected = imitation - 0.1 * logsigmoid(chosen.exp().logit() - rejected.exp().logit()).mean()
    own = [
        loss - decision for loss, decision in zip(launch.curve(run), launch.curve(run, "decision_loss"), strict=True)
    ]
    assert own == pytest.approx([expected.item() / 2, 0], abs=1e-4)
