import asyncio
import sys
from pathlib import Path

import pytest

from frictive.data.example import Example
from frictive.errors import RolloutError, UserError
from frictive.methods.online import WeightedReward
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.replies import Reply
from frictive.rollout.rewards.calling import rate
from frictive.rollout.rewards.group import Group
from frictive.rollout.rewards.parsing import parse
from frictive.rollout.sampling import Completion

EPISODES = [Episode("p", completions=[Completion([5])], replies=[Reply(text, "", True)]) for text in "ab"]
GROUPS = [Group(Example(0, "line 1", {}, fields={"prompt": "p"}), EPISODES)]
MEETING = """
import asyncio
both = asyncio.Barrier(2)

async def first(completions, **_):
    await asyncio.wait_for(both.wait(), 20)
    return [1, 2]

class Second:
    async def __call__(self, completions, **_):
        await asyncio.wait_for(both.wait(), 20)
        return [3, 4]

second = Second()
"""


def test_async_rewards_run_at_once_even_under_a_running_loop():
    Path("mine.py").write_text(MEETING)

    async def as_in_a_notebook():
        return rate(parse(("mine.py:first", "mine.py:second")), GROUPS, None)

    assert [rated.values.tolist() for rated in asyncio.run(as_in_a_notebook()).values()] == [[[1, 2]], [[3, 4]]]


def test_a_function_without_kwargs_gets_what_it_names():
    def narrow(completions, finished):
        return list(map(ord, completions))

    assert rate([WeightedReward("narrow", 1, narrow)], GROUPS, None)["narrow"].values.tolist() == [[97, 98]]


async def exits_in_a_task(**_):
    async def task():
        sys.exit(0)

    return await asyncio.create_task(task())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: sys.exit(0), "raised SystemExit"),
        (exits_in_a_task, "raised SystemExit"),
        (lambda **_: {0: 0.5, 1: 0.5}, "must return a list"),
        (lambda log_extra, **_: log_extra("why", ["x"]) or [0, 0], "gave log_extra 1 value of"),
    ],
)
def test_a_function_that_misbehaves_is_an_error(function, message):
    with pytest.raises(RolloutError, match=message):
        rate([WeightedReward("mine", 1, function)], GROUPS, None)


def test_a_file_that_exits_as_it_is_read_is_an_error():
    Path("mine.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(UserError, match="line 2: SystemExit"):
        parse(("mine.py:mine",))
