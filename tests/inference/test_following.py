"""A model that keeps many dialogues cached, against one that reads each prompt whole."""

from random import Random

import pytest

import families
import hybrids
import tiny
from frictive import distributed
from frictive.inference import following
from frictive.inference.following import Following
from frictive.inference.local import Local
from frictive.inference.requests import Decide, Write, answers_of, asking
from frictive.rollout.builtin.runner import Runner

SYSTEM = "Help the group."
WORDS = ["the", "card", "vowel", "turn", "rule", "even", "7", "why?"]


def growing_dialogues(count, turns):
    """Yields the dialogues that have just gained a line. They start alike, and some sit out a turn."""
    random = Random(0)
    dialogues = ["Ann: Hello"] * count
    for _ in range(turns):
        grown = random.sample(range(count), count - 1)
        for index in grown:
            dialogues[index] += f"\nBo{index}: " + " ".join(random.choices(WORDS, k=random.randint(1, 6)))
        yield [asking(dialogues[index], SYSTEM) for index in grown]


@pytest.mark.parametrize(
    ("family", "free_bytes"),
    [
        ("llama", 2**30),
        ("llama", 2**17),
        *(pytest.param(name, 2**30, marks=pytest.mark.slow) for name in ("lfm2", "gemma3_text", "mamba")),
    ],
)
def test_it_answers_as_a_model_that_reads_each_prompt_whole(family, free_bytes, monkeypatch):
    monkeypatch.setattr(distributed, "own_free_bytes", lambda: free_bytes)
    model = families.model(family) if family in families.ALL else hybrids.model(family, tie_word_embeddings=False)
    folder = tiny.save("agent", model)
    cached, plain = Following(folder, "fp32"), Local(folder, "fp32")
    for turn, chats in enumerate(growing_dialogues(4, 3)):
        decisions = [Decide(chat) for chat in chats]
        for ours, theirs in zip(answers_of(cached, decisions), answers_of(plain, decisions), strict=True):
            assert ours.scores == pytest.approx(theirs.scores, abs=2e-4)
        writes = [Write(chat, 3, temperature=turn % 2, start="Speak\n") for chat in chats[1:]]
        assert answers_of(cached, writes) == answers_of(plain, writes)


def test_a_turn_costs_its_own_tokens_and_all_dialogues_share_one_call(llama, monkeypatch):
    agent = Following(llama, "fp32")
    dialogues = ["Ann: Hello", "Bo: Turn the 7", "Cy: The vowel"]
    answers_of(agent, [Decide(asking(dialogue, SYSTEM)) for dialogue in dialogues])
    calls = []
    read = Runner.read

    def counted(runner, segments, *rest):
        calls.append([len(segment.tokens) for segment in segments])
        return read(runner, segments, *rest)

    monkeypatch.setattr(Runner, "read", counted)
    line = "\nDi: why?"
    for turn in (1, 2, 3):
        answers_of(agent, [Decide(asking(dialogue + line * turn, SYSTEM)) for dialogue in dialogues])
    new_tokens = len(tiny.tokenizer().encode(f"{line}<|im_end|>\n<|im_start|>assistant\n"))
    assert calls == [[new_tokens] * 3] * 3


def test_the_cache_stops_growing_however_many_dialogues_pass(llama, monkeypatch):
    monkeypatch.setattr(following, "DIALOGUES_AT_ONCE", 2)
    slots = []
    resize = Runner.resize
    monkeypatch.setattr(Runner, "resize", lambda runner, count: slots.append(count) or resize(runner, count))
    agent = Following(llama, "fp32")
    for name in "ABCDEFGHIJKL":
        answers_of(agent, [Decide(asking(f"{name}: " + "the card " * 20))])
    assert slots[-1] == slots[-10]
