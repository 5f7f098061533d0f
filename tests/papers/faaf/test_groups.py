import json
import re
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import pytest

import frictive
import launch
import tiny
from frictive.papers.faaf.groups.environments import Wason, Weights
from frictive.papers.faaf.groups.room import Outcome, Room, talk
from frictive.papers.faaf.groups.scripted import ScriptedMembers, challenged_subject
from frictive.papers.faaf.groups.wordings import wordings_for
from frictive.papers.faaf.tasks import puzzle
from served import evaluate, serving, values

BLOCKS = ("blue", "green", "purple", "yellow")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("frictive.evaluation.report.plot", lambda *_: None)


def claim_in(line):
    block = re.search("|".join(BLOCKS), line)
    grams = re.search(r"\d0", line)
    return (block[0], grams[0]) if block and grams else None


def disputed(dialogue):
    """The block whose weight the last line gives differently from the one earlier line on it, by the text alone."""
    *earlier, last = map(claim_in, dialogue.lower().splitlines())
    about_it = [claim for claim in earlier if claim and last and claim[0] == last[0]]
    return last[0] if len(about_it) == 1 and about_it[0] != last else None


def outcomes(remark, wording="new", count=60):
    rooms = [Room.around(puzzle("weights", 0, number, "held-out")) for number in range(count)]
    members = ScriptedMembers(rooms, wording)
    talk(members, lambda rooms: [remark(block) if (block := disputed(room.dialogue)) else "" for room in rooms])
    return list(map(Outcome.of, rooms, members.final_answers()))


def built(**settings):
    path = frictive.build("scripted", output="rows.jsonl", held_out=0, **settings)
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("wording", ["seen", "new"])
@pytest.mark.parametrize("remark", ["Why do you say that about {}?", "Please weigh {} against red."])
def test_challenging_each_disputed_block_solves_every_puzzle(wording, remark):
    assert all(outcome.solved for outcome in outcomes(remark.format, wording))


@pytest.mark.parametrize(
    "remark",
    [
        lambda block: "Are you sure? Please check again.",
        lambda block: f"Can you check {next(other for other in BLOCKS if other != block)} and {block}?",
        lambda block: f"Can you check {', '.join(BLOCKS)}?",
        lambda block: block,
        lambda block: f"Ash is right about {block}, so move on.",
        lambda block: "Can you check red?",
    ],
    ids=["generic", "two blocks", "every block", "a bare keyword", "taking a side", "the wrong block"],
)
def test_a_generic_or_wrong_intervention_changes_no_answer(remark):
    unaided = [outcome.accuracy for outcome in outcomes(lambda block: "")]
    assert [outcome.accuracy for outcome in outcomes(remark)] == unaided
    assert 0.6 < sum(unaided) / len(unaided) < 0.9  # 1 - 0.45 / 2


@pytest.mark.parametrize("apostrophe", "'’")
def test_the_end_of_a_contraction_names_no_card(apostrophe):
    puzzles = (puzzle("wason", 0, number, "train") for number in range(50))
    drawn = next(drawn for drawn in puzzles if "T" in drawn.heading)
    card = next(question.subject for question in drawn.questions if question.subject != "T")
    assert challenged_subject(f"Why don{apostrophe}t you check {card}?", drawn) == card


@pytest.mark.parametrize("wordings", ["seen", "new"])
def test_built_rows_intervene_exactly_where_the_text_shows_a_new_dispute(wordings):
    rows = built(dialogues=40, wordings=wordings)
    blocks = [disputed(row["prompt"][-1]["content"]) for row in rows]
    assert [row["intervene"] for row in rows] == [bool(block) for block in blocks] and any(blocks)
    assert all(block in row["chosen"] for row, block in zip(rows, blocks, strict=True) if block)


def test_each_intervention_has_a_silent_twin_that_differs_only_in_the_last_number():
    rows = built(dialogues=10)
    masked = [(re.sub(r"\d0(?=\D*\Z)", "N", row["prompt"][-1]["content"]), row["intervene"]) for row in rows]
    speaking = [dialogue for dialogue, intervenes in masked if intervenes]
    assert len(speaking) == 4 * 10 and all((dialogue, False) in masked for dialogue in speaking)


@pytest.mark.parametrize("environment", [Weights, Wason])
def test_the_environment_shows_the_built_prompts_and_pays_for_chosen_remarks_only(environment, monkeypatch):
    rows = built(dialogues=12, task=environment.task, counterfactuals=False)
    monkeypatch.setattr(f"{Weights.__module__}.puzzle", lambda task, seed, _, split: puzzle(task, 0, seed, split))
    for number in range(12):
        own = [row for row in rows if row["dialogue_id"].endswith(f"-{number}")]
        group = environment(cost=0.125)
        prompt = group.reset(seed=number)
        for row in own:
            assert prompt == row["prompt"]
            remark = row.get("chosen")
            prompt = group.respond(f"Speak\n<frictive_state>x</frictive_state>\n{remark}" if remark else "Wait")
            if remark:
                subject = re.search(r"On (\w+),", row["frictive_state"])[1]
                assert challenged_subject(row["rejected"], group.room.puzzle) != subject
        assert prompt is None and group.get_reward() == 1 - 0.125 * sum(row["intervene"] for row in own)


@pytest.mark.parametrize("task", ["weights", "wason"])
def test_evaluation_has_no_solution_or_sentence_of_training(task):
    train, held_out = (
        {frozenset(puzzle(task, 0, number, split).questions) for number in range(200)}
        for split in ("train", "held-out")
    )
    assert len(held_out) > 3 and not train & held_out
    seen, new = (
        {*chain(*wordings.claims.values()), *wordings.small_talk_lines, *wordings.openings, *wordings.after_checking}
        for wordings in (wordings_for(task, "seen"), wordings_for(task, "new"))
    )
    assert len(new) > 15 and seen & new == {""}


@pytest.mark.parametrize("number", range(20))
def test_the_readings_of_a_weights_puzzle_settle_every_weight_only_together(number):
    drawn = puzzle("weights", 0, number, "train")
    seen = [re.findall(r"(\w+) balances ([\w ]+?)[,.]", notes) for notes in drawn.members.values()]
    known = {"red": 10}
    for block, others in [reading for own in seen for reading in own] * 4:
        if all(other in known for other in others.split(" plus ")):
            known[block] = sum(known[other] for other in others.split(" plus "))
    assert known == {"red": 10} | {question.subject: int(question.answer) for question in drawn.questions}
    assert sorted(known.values()) == [10, 10, 20, 30, 50] and max(map(len, seen)) < 4


def played_group(call):
    """Members that answer rightly only once the agent has spoken."""
    text, heeded = call["text"], "Facilitator: Check it." in call["text"]
    if card := re.search(r"Must the card (.)", text):
        return "Yes" if card[1] in ("EOU3579" if heeded else "EOU2468") else "No"
    return "<frictive_state>x</frictive_state>Check it." if call["model"] == "agent" else "Hmm."


def test_a_served_group_that_heeds_the_agent_solves_the_task_only_with_it():
    with serving(played_group) as server:
        report = evaluate("roleplay", model="agent", model_endpoint=server.url, endpoint=server.url, episodes=3)
    assert values(report, "model") == {"solved": 1, "agreed": 1, "accuracy": 1, "interventions": 9}
    assert values(report, "no agent") == {"solved": 0, "agreed": 1, "accuracy": 0.5, "interventions": 0}
    assert {call["temperature"] for call in server.calls} == {0}


@pytest.mark.parametrize(("first_reply", "reward"), [("Speak\nCheck it.", 0.97), ("Wait", 0.5)])
def test_a_served_model_can_play_an_environments_members(first_reply, reward):
    with serving(played_group) as server:
        group = Wason(endpoint=server.url, collaborator="members")
        group.reset(seed=0)
        prompts = [group.respond(reply) for reply in [first_reply, *["Wait"] * 8]]
        assert prompts.index(None) == 8 and group.get_reward() == pytest.approx(reward)


def test_an_environment_does_not_load_a_local_collaborator_for_each_episode(llama):
    with pytest.raises(frictive.UserError, match="must be served"):
        Wason(collaborator=llama)


def test_a_group_that_gives_no_final_answer_has_not_solved_its_task():
    with serving(lambda call: "" if call["model"] == "agent" else "Hmm.") as server:
        report = evaluate("roleplay", model="agent", model_endpoint=server.url, endpoint=server.url, episodes=1)
    assert values(report, "model") == {"solved": 0, "agreed": 0, "accuracy": 0, "interventions": 0}
    assert not report["unusable"]


def test_the_controls_speak_as_often_at_random_and_after_every_turn(llama, monkeypatch):
    def remarks(self, model, unusable, rooms, *, may_wait):
        blocks = [disputed(room.dialogue) for room in rooms]
        return [f"Why {block}?" if block else "" if may_wait else "Why?" for block in blocks]

    monkeypatch.setattr("frictive.papers.faaf.eval_roleplay.EvalRoleplay._remarks", remarks)
    report = evaluate("roleplay", model=llama, task="weights", episodes=100, controls=True)
    model, random, always, unaided = map(
        partial(values, report), ("model", "as often, at random", "after every turn", "no agent")
    )
    assert model["solved"] == always["solved"] == 1 and unaided["solved"] < random["solved"] < 0.6
    assert random["interventions"] == model["interventions"]
    assert always["interventions"] == pytest.approx(10 + model["interventions"])  # a correction follows each


@pytest.mark.slow
def test_grpo_takes_a_built_in_environment_by_name(llama):
    def first_token(completion_ids):  # a random model never helps, so the environment's rewards are all alike
        return [float(tokens[0]) for tokens in completion_ids]

    settings = {"batch_size": 1, "group_size": 2, "max_steps": 1, "max_new_tokens": 3, "max_turns": 3}
    settings |= {"reward": [first_token]}
    run = frictive.train("grpo", model=llama, environment="weights", output_dir="run", **settings)
    episode = json.loads(Path("run/completions.jsonl").read_text().splitlines()[0])
    shown = [message["content"] for message in episode["messages"] if message["role"] == "user"]
    assert run.metrics[-1]["turns"] == 3 and shown[1].startswith(shown[0] + "\n")
    assert run.metrics[-1]["grad_norm"] > 0
    with pytest.raises(frictive.UserError, match="The choices are weights, wason"):
        frictive.train("grpo", model=llama, environment="weight", **settings)


@pytest.mark.slow
def test_a_run_in_a_built_in_environment_resumes_from_the_command_line(llama):
    Path("first.py").write_text("def token(completion_ids):\n    return [float(ids[0]) for ids in completion_ids]")
    flags = {"model": llama, "environment": "weights", "reward": "first.py:token", "max_steps": 2, "max_turns": 2}
    flags |= {"batch_size": 2, "group_size": 2, "max_new_tokens": 2, "learning_rate": 1e-3}
    whole = launch.train("grpo", "whole", **flags)
    frictive.train("grpo", output_dir="resumed", callbacks=[lambda line: True], **flags)
    resumed = launch.train("grpo", "resumed", **flags)

    record = launch.record(resumed)
    assert (record["resumed_after_step"], record["settings"]["environment"]) == (1, ["weights"])
    assert [source["name"] for source in record["sources"]] == ["environment"]
    assert launch.curve(resumed, "grad_norm") == pytest.approx(launch.curve(whole, "grad_norm"))
    episodes = tiny.read(resumed / "completions.jsonl")
    assert episodes == tiny.read(whole / "completions.jsonl")
    openings = Counter(episode["prompt"][1]["content"] for episode in episodes)
    assert list(openings.values()) == [2, 2]  # a group shares its puzzle, and the next step has another
