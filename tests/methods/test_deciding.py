"""Training on silent rows, against a plain loop that scores each sequence alone."""

import copy
import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

import launch
import plain
import templates
import tiny
from frictive.cli import main
from frictive.cli.train import show_agent
from frictive.config import Inputs, Settings
from frictive.data.chat.messages import Chat
from frictive.data.deciding_encoder import DecidingEncoder
from frictive.data.forms import said
from frictive.data.mixture import Mixture
from frictive.methods import DPO, FAAF, GRPO, ORPO, SFT, Reward
from frictive.models.agent_profile import AgentProfile
from frictive.models.source import Source
from frictive.trainer import order
from frictive.trainer.rows import Reader
from frictive.tree.batch import tree_size
from frictive.tree.scores import sequences_of

COMMON = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-3, "no_shuffle": True, "precision": "fp32"}
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def silent(row):
    return {"prompt": row["prompt"], "intervene": False}


def mixed_rows():
    """In steps of four: some silent rows, only silent rows, and none."""
    return [silent(row) if 2 <= index < 8 else row for index, row in enumerate(tiny.friction_rows(12))]


def after_decision(model, tokenizer, row, reply):
    """The log-probabilities of the decision to speak, and of the reply that follows it."""
    logprobs = plain.reply_logprobs(model, tokenizer, row["prompt"], f"Speak\n{reply}")
    return logprobs.tensor_split([len(tokenizer.encode("Speak\n"))])


def decision_loss(policy, tokenizer, row):
    if row.get("intervene") is False:
        return -plain.reply_logprobs(policy, tokenizer, row["prompt"], "Wait").sum()
    return -after_decision(policy, tokenizer, row, row["chosen"])[0].sum()


def state(row):
    return f"<frictive_state>{row['frictive_state']}</frictive_state>\n"


def margin(policy, reference, tokenizer, row, lead, reduce):
    def ratio(side):
        ours, theirs = (after_decision(model, tokenizer, row, lead + row[side])[1] for model in (policy, reference))
        return reduce(ours - theirs)

    return ratio("chosen") - ratio("rejected")


def own_losses(method, policy, reference, tokenizer, rows):
    """Of rows that speak."""
    margin_of = partial(margin, policy, reference, tokenizer)
    if method == "dpo":
        return [-logsigmoid(0.1 * margin_of(row, "", torch.sum)) for row in rows]
    if method == "faaf":
        return [(1 - margin_of(row, "", torch.mean) - margin_of(row, state(row), torch.mean)) ** 2 for row in rows]
    replies = [after_decision(policy, tokenizer, row, state(row) + row["chosen"])[1] for row in rows]
    return [-logprobs.sum() * len(rows) / sum(map(len, replies)) for logprobs in replies]


@torch.no_grad()
def is_decided_rightly(policy, tokenizer, row):
    asked = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    logits = policy(torch.tensor([asked])).logits[0, -1]
    speaks = logits[tokenizer.encode("Speak")[0]] > logits[tokenizer.encode("Wait")[0]]
    return bool(speaks) == row.get("intervene", True)


def plain_curves(method, folder, rows, weight):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    policy = AutoModelForCausalLM.from_pretrained(folder).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0)
    curves = {"loss": [], "grad_norm": [], "decision_loss": [], "decision_accuracy": []}
    for step in range(3):
        batch = rows[4 * step : 4 * step + 4]
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 3)
        decisions = sum(decision_loss(policy, tokenizer, row) for row in batch) / 4
        speaking = [row for row in batch if "chosen" in row]
        loss = weight * decisions + sum(own_losses(method, policy, reference, tokenizer, speaking)) / 4
        loss.backward()
        curves["loss"].append(loss.item())
        curves["decision_loss"].append(decisions.item())
        curves["decision_accuracy"].append(sum(is_decided_rightly(policy, tokenizer, row) for row in batch) / 4)
        curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return curves


def assert_as_plain(run, *arguments):
    for name, expected in plain_curves(*arguments).items():
        assert launch.curve(run, name) == pytest.approx(expected, rel=1e-3), name


@pytest.mark.parametrize(
    ("method", "weight"), [("sft", 1), ("faaf", 0.25), pytest.param("dpo", 1, marks=pytest.mark.slow)]
)
def test_the_decision_is_a_term_of_its_own(method, weight, llama):
    rows = mixed_rows()
    run = launch.train(method, model=llama, data=tiny.write("rows.jsonl", rows), decision_weight=weight, **COMMON)
    assert_as_plain(run, method, llama, rows, weight)
    assert AgentProfile.read(run / "model").decides


@pytest.mark.slow
def test_a_rank_or_a_micro_batch_may_have_only_silent_rows(llama):
    rows = mixed_rows()
    rows[1] = silent(rows[1])  # so the first step has one row that speaks
    Path("sharded.json").write_text(json.dumps({"zero_optimization": SHARDED}))
    flags = COMMON | {"data": tiny.write("rows.jsonl", rows), "ds": "sharded.json"}
    bloom = tiny.save("bloom", tiny.model("bloom"))  # it cannot share tokens
    runs = {"tree": {"model": llama}, "rows": {"model": llama, "max_tokens": 1}, "padded": {"model": bloom}}
    launch.commands_on_two_ranks(
        [launch.words("train", "faaf", output_dir=name, **flags, **own) for name, own in runs.items()]
    )
    for name, own in runs.items():
        assert_as_plain(name, "faaf", own["model"], rows, 1)


@pytest.mark.slow
def test_a_methods_metrics_and_its_reference_pass_leave_out_silent_rows(llama, monkeypatch):
    monkeypatch.setattr("frictive.trainer.feeds.offline.EVALUATED_AT_ONCE", 5)
    rows = mixed_rows()
    data = tiny.write("rows.jsonl", rows)
    mixed = launch.train("dpo", model=llama, data=data, eval_data=data, cache_dir="first", sft_weight=1, **COMMON)
    assert len(launch.curve(mixed, "margin")) == 2  # the second step has no pair
    assert AgentProfile.read(mixed / "model").system_prompts[0] in {row["prompt"][0]["content"] for row in rows}

    tokenizer = AutoTokenizer.from_pretrained(llama)
    policy, reference = map(AutoModelForCausalLM.from_pretrained, (mixed / "model", llama))
    speaking = [row for row in rows if "chosen" in row]
    margins = [0.1 * margin(policy, reference, tokenizer, row, "", torch.sum).item() for row in speaking]
    assert launch.curve(mixed, "eval_margin")[-1] == pytest.approx(np.mean(margins), rel=1e-3)
    replies = [f"Speak\n{row[side]}" for row in speaking for side in ("chosen", "rejected")]
    read = [plain.with_reply(tokenizer, speaking[index // 2]["prompt"], reply) for index, reply in enumerate(replies)]
    prefixes = {tuple(tokens[:end]) for tokens in read for end in range(1, len(tokens))}
    assert launch.record(mixed)["reference_tokens_computed"] == len(prefixes)


def read(method, llama, path, decides=False):
    encoder = Source.find(llama).encoder(None)
    data, _ = Reader(method, encoder, Inputs()).training_data(path, 1.0, decides=decides)
    return data


def scored_text(example):
    sequences = example.sequences.items()
    return {name: tiny.tokenizer().decode(sequence.tokens[sequence.scored]) for name, sequence in sequences}


def test_rows_that_continue_one_dialogue_share_a_step_and_its_tokens(llama):
    """Every dialogue opens with the same greeting, and the file holds the rows in no order."""
    generator = np.random.default_rng(0)
    turns = [["Ana: Hello.", *(f"Ben: {generator.integers(10**9)}" for _ in range(4))] for _ in range(12)]
    rows = [{"prompt": "\n".join(lines[:end]), "intervene": False} for lines in turns for end in (2, 3, 4)]
    rows += [{"prompt": "\n".join(lines), "chosen": "Why?", "rejected": "Fine."} for lines in turns]
    data = read(DPO(), llama, tiny.write("rows.jsonl", generator.permutation(rows)))
    tokenizer = tiny.tokenizer()
    opened = len(tokenizer.encode("<|im_end|>\n<|im_start|>assistant\nWait<|im_end|>"))
    for step in order.steps(data.prompts, Mixture.of(data.sources, [1], 0), Settings(batch_size=8)):
        examples = [data[row] for row in step]
        speaking = [example for example in examples if "chosen" in example.sequences]
        assert len(speaking) == 2
        assert tree_size(sequences_of(examples)) <= tree_size(sequences_of(speaking)) + 6 * opened


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_table_marks_silent_rows_in_any_usual_spelling(form, llama):
    marks = ["false", "False", "0", "no", "true", None] if form == "csv" else [0, 0, 0, 0, 1, None]
    replies = [None] * 4 + ["Why?"] * 2
    columns = {"prompt": [f"Ana: {number}" for number in range(6)], "intervene": marks, "chosen": replies}
    if form == "csv":
        with Path("rows.csv").open("w") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    else:
        pq.write_table(pa.table(columns), "rows.parquet")
    texts = [scored_text(example) for example in read(SFT(), llama, f"rows.{form}")]
    assert [text["decision_wait"] for text in texts[:4]] == ["Wait<|im_end|>\n"] * 4
    assert [(text["decision_speak"], text["chosen"]) for text in texts[4:]] == [("Speak\n", "Why?<|im_end|>\n")] * 2


@pytest.mark.parametrize(
    ("mark", "message"), [("maybe", "line 1: 'intervene' must be true or false"), (False, "every row is silent")]
)
def test_data_that_teaches_no_decision_is_refused(mark, message, llama, capsys):
    data = tiny.write("rows.jsonl", [{"prompt": "Ana: Hello.", "intervene": mark}])
    assert message in launch.refusal(capsys, "inspect", "sft", model=llama, data=data)


def test_each_form_of_row_follows_the_decision_and_a_long_one_is_cut_with_it(llama):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "ABCD", strict=True)]
    thinking = {"prompt": turns[:1], "completion": [{"role": "assistant", "content": "B", "reasoning": "Hm"}]}
    long = {"prompt": "Ana: Hello. " * 2000, "completion": "B"}
    rows = [{"messages": turns}, long, {"text": "A document."}, thinking, {"prompt": "A", "intervene": False}]
    data = read(SFT(), llama, tiny.write("rows.jsonl", rows))
    assert scored_text(data[0])["chosen"] == "B<|im_end|>\nD<|im_end|>\n"
    reply, decision = (data[1].sequences[name].tokens.tolist() for name in ("chosen", "decision_speak"))
    assert len(reply) == 2048 and reply[: len(decision)] == decision
    assert scored_text(data[2]) == {"chosen": " document.<|im_end|>"}
    assert list(data.account.skipped) == ["something, such as reasoning, would come before the decision to speak"]


def test_a_frictive_state_stays_a_preamble_after_the_decision(llama):
    rows = mixed_rows()
    sequence = read(FAAF(), llama, tiny.write("rows.jsonl", rows))[0].sequences["chosen_conditioned"]
    preamble = sequence.tokens[sequence.scored][: sequence.preamble_length]
    assert tiny.tokenizer().decode(preamble) == state(rows[0]).strip()


def test_a_method_that_scores_its_prompt_does_not_score_the_decision(llama):
    rows = [{"prompt": "A", "chosen": "Why?", "rejected": "Fine."}, {"prompt": "B", "intervene": False}]
    example = read(ORPO(), llama, tiny.write("rows.jsonl", rows))[0]
    asked = "user\nA<|im_end|>\n<|im_start|>assistant\n"
    assert scored_text(example)["chosen"] == f"{asked}Why?<|im_end|>\n"
    assert example.sequences["chosen"].preamble_length == len(tiny.tokenizer().encode(asked))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kto", "orpo"])
def test_silent_rows_leave_any_other_methods_loss_as_it_is(method, llama):
    rows = tiny.friction_rows(8)
    flags = COMMON | {"model": llama, "max_steps": 2, "decision_weight": 0, "max_grad_norm": 0, "max_tokens": 1}
    agent = tiny.save("agent", AutoModelForCausalLM.from_pretrained(llama))
    AgentProfile(decides=True).write(Path(agent))
    alone = launch.train(method, "alone", data=tiny.write("a.jsonl", rows), **flags | {"model": agent})
    mixed_data = tiny.write("b.jsonl", [each for row in rows for each in (row, silent(row))])
    mixed = launch.train(method, "mixed", data=mixed_data, **flags | {"batch_size": 8})
    for name in ("loss", "grad_norm"):  # half of the rows have the method's loss
        assert [2 * value for value in launch.curve(mixed, name)] == pytest.approx(launch.curve(alone, name), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", templates.NAMES)
def test_on_any_chat_template_the_decision_starts_where_generation_does(name):
    encoder = templates.encoder(name)
    dialogue = Chat([{"role": "user", "content": "Ana: Hello."}])
    deciding = DecidingEncoder(encoder)
    reply = deciding.chat(dialogue, {"chosen": said("Why?")})["chosen"]
    speaks, waits = (templates.scored_text(encoder.tokenizer, each)[0] for each in deciding.decisions.values())
    assert speaks.endswith("Speak\n") and "Wait".startswith(waits.removeprefix(speaks[:-6].rstrip(" ")).strip())
    assert templates.scored_text(encoder.tokenizer, reply)[0].startswith("Why?")
    prompt = encoder.prompt(dialogue, 0).tokens
    assert reply.tokens[: len(prompt)].tolist() == prompt.tolist()


def test_a_reward_model_skips_silent_rows_and_an_online_method_samples_from_them(llama):
    path = tiny.write("rows.jsonl", mixed_rows())
    assert read(Reward(), llama, path).account.skipped == {"it is a silent row, which has no reply": 6}
    assert len(read(GRPO(reward=("finished",)), llama, path)) == 12


def test_inspect_shows_only_the_decision_that_a_row_takes(llama, capsys):
    main(launch.words("inspect", "faaf", model=llama, data=tiny.write("rows.jsonl", mixed_rows()[1:3])))
    shown = capsys.readouterr().out
    assert (shown.count("⟦Sp"), shown.count("⟦Wait"), shown.count("1 row is silent")) == (1, 1, 1)


@pytest.mark.slow
def test_an_agent_keeps_its_decision_and_its_profile_through_further_training(llama, friction_file):
    agent = tiny.save("agent", AutoModelForCausalLM.from_pretrained(llama))
    AgentProfile(decides=True, system_prompts=("Earlier.",)).write(Path(agent))
    rows = [row | {"prompt": row["prompt"][1:]} for row in tiny.friction_rows(12)]
    run = launch.train("dpo", model=agent, data=tiny.write("rows.jsonl", rows), **COMMON)
    assert_as_plain(run, "dpo", agent, rows, 0)

    questions = tiny.write("questions.jsonl", [{"prompt": "Why?"}])
    flags = {"reward": "finished", "max_new_tokens": 2, "max_steps": 1, "batch_size": 1, "lora_r": 2}
    adapter = launch.train("grpo", "adapter", model=run / "model", data=questions, **flags)
    main(launch.words("export", adapter, output="merged"))
    for folder in (run / "model", adapter / "model", Path("merged")):
        assert AgentProfile.read(folder) == AgentProfile(decides=True, system_prompts=("", "Earlier."))


@pytest.mark.slow
def test_the_demonstration_trains_an_agent_and_shows_its_decision_after_each_turn(llama, capsys):
    model = (
        launch.train("faaf", model=llama, max_steps=1, eval_data=tiny.write("one.jsonl", mixed_rows()[:1])) / "model"
    )
    assert "everyday plan" in AgentProfile.read(model).system_prompts[0]  # which the conversation is about
    show_agent(model)
    assert capsys.readouterr().out.count("its probability of speaking is") == 5
