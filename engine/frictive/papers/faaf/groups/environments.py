"""The two tasks as environments for online methods: `--environment weights` and `--environment wason`."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from frictive.data.chat.dialects import Message
from frictive.data.decision import heard
from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.papers.faaf.groups.played import PlayedMembers
from frictive.papers.faaf.groups.room import Members, Outcome, Room
from frictive.papers.faaf.groups.scripted import ScriptedMembers
from frictive.papers.faaf.tasks import Task, puzzle


class GroupEnvironment:
    """After each member's turn, the agent sees the dialogue so far, as it would in a live conversation.

    The reward is the group's final accuracy, less `cost` for each intervention. The members are scripted, unless
    `endpoint` names a server whose model `collaborator` plays them.
    """

    task: ClassVar[Task]

    def __init__(self, cost: float = 0.03, endpoint: str | None = None, collaborator: str | None = None) -> None:
        self.cost = cost
        self.seat: Callable[[list[Room]], Members] = partial(ScriptedMembers, wording="seen")
        if collaborator and not endpoint:  # each of a rollout's episodes would load a copy of it
            raise UserError("An environment's collaborator must be served. Pass the server's URL as endpoint")
        if endpoint:
            teacher = Access(endpoint=endpoint).teacher(collaborator)
            self.seat = partial(PlayedMembers, collaborator=teacher, show_progress=False)

    def reset(self, seed: int) -> list[Message] | None:
        self.room = Room.around(puzzle(self.task, seed, 0, "train"))
        self.members = self.seat([self.room])
        return self._next_prompt()

    def respond(self, reply: str) -> list[Message] | None:
        self.room.hear(heard(reply))
        return self._next_prompt()

    def get_reward(self) -> float:
        (answers,) = self.members.final_answers()
        outcome = Outcome.of(self.room, answers)
        return outcome.accuracy - self.cost * outcome.interventions

    def _next_prompt(self) -> list[Message] | None:
        return self.room.agent_prompt.messages if self.members.take_turn() else None


class Weights(GroupEnvironment):
    task = "weights"


class Wason(GroupEnvironment):
    task = "wason"
