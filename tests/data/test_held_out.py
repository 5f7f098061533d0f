import random
from collections import Counter

import numpy as np
import pytest

from frictive.data.held_out import held_out
from frictive.data.row import Row


def said(dialogue, turn):
    return f"Speaker {turn % 3}: point {turn} of talk {dialogue}"


def chat(dialogue, end):
    return [{"role": ("user", "assistant")[turn % 2], "content": said(dialogue, turn)} for turn in range(end)]


def lines(dialogue, start, end):
    return "\n".join(said(dialogue, turn) for turn in range(start, end))


def transcript(dialogue, end):
    return "".join(f"\n\n{('Human', 'Assistant')[turn % 2]}: {said(dialogue, turn)}" for turn in range(end))


WINDOWS = {
    "messages": lambda dialogue, end: {"messages": chat(dialogue, end + 1)},
    "prompt and reply": lambda dialogue, end: {"prompt": chat(dialogue, end), "completion": "Go on."},
    "whole conversations": lambda dialogue, end: {"chosen": chat(dialogue, end + 1), "rejected": chat(dialogue, 2)},
    "transcript": lambda dialogue, end: {"chosen": transcript(dialogue, end + 1), "rejected": "No."},
    "growing text": lambda dialogue, end: {"context": lines(dialogue, 0, end), "frictive_state": "Doubt."},
    "with a footer": lambda dialogue, end: {"prompt": f"Read.\n{lines(dialogue, 0, end)}\nWell? Say. Be brief."},
    "sliding text": lambda dialogue, end: {"prompt": f"Cards: E, K\n{lines(dialogue, end, end + 6)}"},
    "by id": lambda dialogue, end: {"prompt": said(dialogue, end), "dialogue_id": dialogue},
    "documents": lambda dialogue, end: {"text": lines(dialogue, 0, end)},
}


@pytest.mark.parametrize("form", WINDOWS)
def test_the_windows_of_a_dialogue_stay_on_one_side_in_whatever_order_they_come(form):
    windows = [(dialogue, end) for dialogue in range(20) for end in (1, 3, 5, 7)]
    sides = []
    for order in range(2):
        random.Random(order).shuffle(windows)
        is_held_out = held_out([Row("", WINDOWS[form](*window)) for window in windows], 0.2, seed=0)
        sides.append(Counter(dialogue for (dialogue, _), held in zip(windows, is_held_out, strict=True) if held))
    assert list(sides[0].values()) == [4] * 4 and sides[0] == sides[1]


@pytest.mark.parametrize("seed", range(5))
def test_one_prompt_in_sources_of_two_forms_stays_on_one_side_and_each_source_gives_its_share(seed):
    plain = [Row("", {"prompt": f"What is {n}?", "completion": "A number.", "id": n}) for n in range(100)]
    asked = [
        [{"role": "system", "content": "Be kind."}, {"role": "user", "content": f"what is  {n}?"}]
        for n in range(80, 120)
    ]
    chats = [Row("", {"prompt": prompt, "id": n}, source=1) for n, prompt in enumerate(asked)]
    first, second = np.split(held_out(plain + chats, 0.25, seed), [100])
    assert first[80:].tolist() == second[:20].tolist()
    assert abs(first.sum() - 25) <= 1 and abs(second.sum() - 10) <= 1
    assert held_out(plain, 0.25, seed).tolist() != held_out(plain, 0.25, seed + 1).tolist()


def test_a_small_source_gives_one_dialogue_unless_it_is_its_only_one():
    sources = [0] * 60 + [1] * 3 + [2]
    rows = [Row("", {"prompt": f"Number {n}"}, source=source) for n, source in enumerate(sources)]
    assert Counter(np.array(sources)[held_out(rows, 0.05, 0)].tolist()) == {0: 3, 1: 1}
