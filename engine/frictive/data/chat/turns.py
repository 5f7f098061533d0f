"""A conversation as the texts that the model reads and writes at inference.

Each assistant turn is the template's generation prompt, then the reply through a stop token. Where a turn's text
starts the next turn's prompt, the two share a branch. Where the template rewrites history, a new branch begins.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from frictive.data.chat.dialects import Message
from frictive.data.chat.messages import Chat
from frictive.data.chat.reasoning import with_reasoning
from frictive.data.chat.stops import Stops
from frictive.data.chat.template import USER, Template, shared_start
from frictive.data.chat.tokens import MARK, SPLIT, Tokens
from frictive.errors import UnusableRow

FEW_TURNS = 16  # up to here, rendering every turn's whole history costs less than the ways around it


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: str
    trailer: str = ""  # what the template writes after the last turn of a conversation

    @property
    def text(self) -> str:
        return self.prompt + self.reply


@dataclass(frozen=True)
class Branch:
    text: str
    replies: list[tuple[int, int]]  # where each starts and ends in the text


@dataclass(frozen=True)
class Turns:
    template: Template
    stops: Stops
    tokens: Tokens

    def branches(self, chat: Chat, indices: list[int], first_prompt: str | None = None) -> list[Branch]:
        """The branches that together hold each of the replies at `indices` exactly once.

        `first_prompt` is the prompt for the first reply, if it has been rendered already.
        """
        self._check_earlier_prompts(chat, indices)
        if len(indices) > FEW_TURNS and (branch := self._single_branch(chat, indices)):
            return [branch]
        branches: list[Branch] = []
        for index in indices:
            prompt = first_prompt if index == indices[0] else None
            turn = self.turn(chat, index, is_last=index == indices[-1], prompt=prompt)
            earlier = branches.pop().replies if branches and turn.prompt.startswith(branches[-1].text) else []
            branches.append(Branch(turn.text + turn.trailer, [*earlier, (len(turn.prompt), len(turn.text))]))
        return branches

    def turn(self, chat: Chat, index: int, *, is_last: bool = True, prompt: str | None = None) -> Turn:
        """The assistant's message at `index`, after the prompt for the messages before it."""
        history = replace(chat, messages=chat.messages[:index])
        message = chat.messages[index]
        tags = self.template.tags
        prompt = prompt or self.template.render(history, open_turn=True)
        is_reasoning = prompt.rstrip().endswith(tags.opening)
        reply = self._with_reasoning(history, prompt, message)
        if is_reasoning and tags.closing not in reply:  # or else the answer would be read as reasoning
            reply = tags.after.lstrip() + reply
        reply, trailer = self.stops.closed(reply, calls_tools="tool_calls" in message, is_last=is_last)
        if is_reasoning and self.tokens.merge(prompt, reply):
            prompt += SPLIT  # the template's `<think>\n\n` is other tokens than the prompt's `<think>\n` and a new line
        return Turn(prompt, reply, trailer if is_last else "")

    def _check_earlier_prompts(self, chat: Chat, indices: list[int]) -> None:
        """What a prompt keeps may depend on who spoke last: Mistral's has no system prompt after a tool's result.

        One prompt is checked for each such role, which keeps the time linear.
        """
        latest = {chat.messages[index - 1]["role"]: index for index in indices if index < len(chat.messages) - 1}
        for index in latest.values():
            self.template.check(replace(chat, messages=chat.messages[: index + 1]))

    def _single_branch(self, chat: Chat, indices: list[int]) -> Branch | None:
        """The conversation as one branch, built in linear time. It is None if the template rewrites earlier turns.

        Each turn is rendered after the opening messages and the turn before it alone. The pieces must then add up to
        the last turn, rendered with all of its history.
        """
        opening = chat.messages[: indices[0]]
        first = self.turn(chat, indices[0], is_last=False)
        pieces = [first.text]
        replies = [(len(first.prompt), len(first.text))]
        for previous, index in pairwise(indices):
            window = replace(chat, messages=opening + chat.messages[previous : index + 1])
            try:
                before = self.turn(window, len(opening), is_last=False)
                turn = self.turn(window, len(window.messages) - 1, is_last=index == indices[-1])
            except UnusableRow:
                return None
            if not turn.prompt.startswith(before.text):
                return None
            pieces.append(turn.text[len(before.text) :])
            end = replies[-1][1] + len(pieces[-1])
            replies.append((end - len(turn.reply), end))
        last = self.turn(chat, indices[-1])
        return Branch(last.text + last.trailer, replies) if "".join(pieces) == last.text else None

    def _with_reasoning(self, history: Chat, prompt: str, message: Message) -> str:
        """The reply as the template writes it. If the template deletes its reasoning, that is put back."""
        tags = self.template.tags
        reasoning, answer = self.template.reasoning_of(message)
        plain = self._after(history, prompt, with_reasoning(message, None, answer))
        if answer.strip() not in plain:
            raise UnusableRow("the chat template leaves out part of a reply")
        if reasoning is None:
            return plain
        if prompt.rstrip().endswith(tags.closing):
            if reasoning:
                raise UnusableRow(
                    "a reply has reasoning, but the chat template's prompt turns thinking off "
                    "(chat_template_kwargs can turn it on)"
                )
            return plain
        in_content = with_reasoning(message, None, tags.before + reasoning + tags.after + answer)
        sign = reasoning or tags.closing
        for form in (message, in_content):
            rendered = self._after(history, prompt, form)
            if rendered.count(sign) > plain.count(sign) and answer.strip() in rendered:
                return rendered
        if not reasoning:
            return plain
        before = "" if prompt.rstrip().endswith(tags.opening) else tags.before
        empty_block, rest = tags.split(plain, needs_opening=False)
        return before + reasoning + tags.after + (rest if empty_block == "" else plain)

    def _after(self, history: Chat, prompt: str, message: Message) -> str:
        """What the template writes for the message, from where the prompt leaves off."""
        text = self.template.render(replace(history, messages=[*history.messages, message]))
        if text.startswith(prompt):
            return text[len(prompt) :]
        # The two differ in the history or in the turn's header, so line them up at the end of the message before.
        *earlier, previous = history.messages
        if previous["role"] == "assistant":  # its end may change once it is no longer last, as in OLMo 3
            earlier = history.messages
            previous = USER
        marked = [*earlier, previous | {"content": previous["content"] + MARK}]
        _, found, prompt = self.template.render(replace(history, messages=marked), open_turn=True).rpartition(MARK)
        _, found_too, text = self.template.render(replace(history, messages=[*marked, message])).rpartition(MARK)
        if not (found and found_too):
            raise UnusableRow("the chat template does not show where a reply starts")
        return text[shared_start(prompt, text) :]
