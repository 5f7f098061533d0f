"""Plays one episode, as a generator that yields each thing that it must wait for and is sent the result."""

from collections.abc import Coroutine, Generator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from frictive.data.chat.dialects import Message, is_blank, read_message
from frictive.data.chat.history import History
from frictive.data.chat.messages import Chat, chat
from frictive.data.chat.tokens import NEAR
from frictive.data.example import Example
from frictive.data.row import Row
from frictive.errors import UnusableRow
from frictive.methods.online import Online
from frictive.rollout.episodes.environments import Environments
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.replies import Reply, ReplyReader
from frictive.rollout.episodes.session import EnvironmentFailure, Session
from frictive.rollout.sampling import Key, Request

Need = Request | Coroutine  # a turn from the sampler, or an answer from the user's code
Play = Generator[Need, Any, Episode]
MALFORMED = "Your tool call could not be read, as {fault}. No tool was called."
CUT = "\n[The result is too long, and was cut here.]"
NO_ROOM = "it reached --max-length"


class FollowUp(NamedTuple):
    """What the tools or the environment say after a reply."""

    messages: list[Message]  # with none, the episode is over
    replacement: list[Message] | None = None  # a whole conversation that ends with them, to see in place of the history


def one_turn(example: Example, request: Request, reader: ReplyReader) -> Play:
    episode = Episode(example.fields["prompt"])
    completion = yield request
    episode.add_turn(request.prompt, completion, reader.read(request.prompt.tolist(), completion.tokens))
    return episode


@dataclass(frozen=True)
class Player:
    """Plays episodes with tools or an environment."""

    method: Online
    environments: Environments
    reader: ReplyReader

    def play(self, example: Example, first: Request, session: Session) -> Play:
        """`first` requests the first turn.

        Its prompt is rebuilt here, with the tools and the text that `reset` returns.
        """
        environment = self.environments.of(example)
        messages = example.fields["prompt"]
        if session.factory:
            observation = yield session.reset(self.environments.reset_keywords(example), first.seed)
            messages = observation if isinstance(observation, list) else _extended(messages, observation or "")
            if is_blank(messages):
                raise EnvironmentFailure("The episode has no prompt in its row, and reset returned none")
        options = chat(Row(example.where, example.fields), []).options
        opening = Chat(messages, options | ({"tools": environment.schemas} if environment.schemas else {}))
        try:
            prompt = self.reader.encoder.prompt(opening, first.max_new_tokens)
        except UnusableRow as reason:
            raise EnvironmentFailure(f"The episode cannot start, as {reason}") from None
        episode = Episode(messages, prompt.shortened)
        yield from self._turns(episode, opening, replace(first, prompt=prompt.tokens), session, environment.schemas)
        if environment.reward_name:
            episode.own_rewards[environment.reward_name] = _number((yield session.reward()))
        return episode

    def _turns(
        self, episode: Episode, opening: Chat, first: Request, session: Session, schemas: list[dict[str, Any]]
    ) -> Generator[Need, Any, None]:
        encoder = self.reader.encoder
        history = History(encoder, opening, first.prompt)
        conversation = opening
        request = first
        for turn in count(1):
            completion = yield request
            reply = self.reader.read(request.prompt.tolist(), completion.tokens, schemas)
            episode.add_turn(request.prompt, completion, reply)
            answers, replacement = yield from self._follow_up(episode, reply, session, has_tools=bool(schemas))
            episode.unread = answers
            if not answers or turn == self.method.max_turns:
                return
            messages = replacement or [*conversation.messages, *self._in_history(reply), *answers]
            conversation = replace(conversation, messages=messages)
            try:
                prompt = history.next_prompt(completion.tokens[: -1 if reply.finished else None], conversation)
            except UnusableRow as reason:
                episode.interruption = str(reason)
                return
            if (room := encoder.max_length - episode.distinct_tokens_with(prompt)) < 1:
                episode.interruption = NO_ROOM
                return
            episode.messages += answers
            seed = int(np.random.SeedSequence([first.seed, first.index, turn]).generate_state(1)[0])
            request = Request(Key(first.key.episode, turn), prompt, seed, 0, min(first.max_new_tokens, room))

    def _follow_up(
        self, episode: Episode, reply: Reply, session: Session, *, has_tools: bool
    ) -> Generator[Need, Any, FollowUp]:
        if reply.fault:  # a template may refuse a tool's message that follows no call, so this is the user's
            episode.tool_calls += 1
            episode.tool_errors.append(("the model wrote a malformed call", MALFORMED.format(fault=reply.fault)))
            return FollowUp([{"role": "user", "content": MALFORMED.format(fault=reply.fault)}])
        if has_tools and reply.tool_calls:
            return FollowUp((yield from self._tool_messages(episode, reply.tool_calls, session)))
        observation = (yield session.respond(reply.spoken)) if session.has("respond") else None
        if isinstance(observation, list):
            return FollowUp(observation[-1:], replacement=observation)
        return FollowUp([] if observation is None else [{"role": "user", "content": observation}])

    def _tool_messages(
        self, episode: Episode, calls: list[dict[str, Any]], session: Session
    ) -> Generator[Need, Any, list[Message]]:
        results = yield session.call_tools([call["function"] for call in calls], self.method.tool_timeout)
        room = self.reader.encoder.max_length - episode.distinct_tokens
        limit = min(self.method.max_result_tokens, room // (2 * len(calls)))  # half is left to go on with
        messages = []
        for call, result in zip(calls, results, strict=True):
            text, was_cut = self._within(result.text, limit)
            message = {"role": "tool", "name": call["function"]["name"], "content": text}
            messages.append(message | ({"tool_call_id": call["id"]} if "id" in call else {}))
            episode.tool_calls += 1
            if result.problem:
                episode.tool_errors.append((result.problem, text))
            elif was_cut:
                episode.tool_errors.append((f"{message['name']} gave too long a result", CUT.strip()))
        return messages

    def _within(self, text: str, limit: int) -> tuple[str, bool]:
        """The first `limit` tokens of a text, and whether it has more. Only its start is ever tokenised."""
        start = text[: (limit + 1) * NEAR]
        spans = self.reader.encoder.tokenizer.backend_tokenizer.encode(start, add_special_tokens=False).offsets
        end = spans[limit][0] if len(spans) > limit else len(start)
        return (start, False) if end == len(text) else (start[:end] + CUT, True)

    def _in_history(self, reply: Reply) -> list[Message]:
        if reply.parsed:
            return read_message(reply.parsed, "A reply")
        opening = self.reader.encoder.template.tags.before if reply.opening else ""
        return [{"role": "assistant", "content": opening + reply.text}]


def _extended(messages: list[Message], text: str) -> list[Message]:
    *earlier, last = messages
    return [*earlier, last | {"content": last["content"] + text}]


def _number(reward: Any) -> float | None:
    try:
        return None if reward is None else float(reward)
    except (TypeError, ValueError):
        raise EnvironmentFailure(f"The environment's get_reward must return a number, not {reward!r:.60}") from None
