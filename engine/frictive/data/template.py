"""The tokenizer's chat template, with a rule for where it has none or takes no system turn."""

import re
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from frictive.data.messages import Chat, Message
from frictive.errors import UnusableRow

# For a tokenizer with no template. It is saved with the trained model, so that use matches training.
PLAIN = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '' if loop.last and not add_generation_prompt "
    "else '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN
        self._tokenizer, self._special = tokenizer, tokenizer.special_tokens_map
        turns = [{"role": role, "content": f"({role})"} for role in ("system", "user", "assistant", "user")]
        try:
            self._takes_system = "(system)" in tokenizer.apply_chat_template(turns[:3], tokenize=False)
        except TemplateError:
            self._takes_system = False
        self.frame = self.render(Chat(turns))
        # What ends an assistant's turn, whether or not another follows.
        endings = [text.partition("(assistant)")[2] for text in (self.frame, self.render(Chat(turns[:3])))]
        self._end_of_turn = commonprefix(endings)

    def render(self, chat: Chat, reply: list[Message] | None = None, *, open_turn: bool = False) -> str:
        """The chat, then the reply. With `open_turn`, the header of an assistant's turn follows."""
        return self._render(chat.messages + (reply or []), chat.options | {"add_generation_prompt": open_turn})[0]

    def assistant_spans(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where each of the assistant's turns lies in it: from after its header to after its end."""
        if re.search(r"\{%-?\s*generation\s*-?%\}", self._source(chat.options)):
            return self._render(chat.messages, chat.options | {"return_assistant_tokens_mask": True})
        text, spans = self.render(chat), []
        for index, turn in enumerate(chat.messages):
            if turn["role"] == "assistant" and index:
                before, through = (replace(chat, messages=chat.messages[:end]) for end in (index, index + 1))
                start, closed = len(commonprefix([self.render(before, open_turn=True), text])), self.render(through)
                if text.startswith(closed):
                    spans.append((start, len(closed)))
                elif self._end_of_turn and (end := text.find(self._end_of_turn, start)) >= 0:
                    spans.append((start, end + len(self._end_of_turn)))  # the template rewrites earlier turns
                else:
                    raise UnusableRow("the chat template does not show where the assistant's turns end")
        return text, spans

    def _source(self, options: dict[str, Any]) -> str:
        return self._tokenizer.get_chat_template(None, options.get("tools"))

    def _render(self, turns: list[Message], options: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
        from transformers.utils.chat_template_utils import render_jinja_template  # not for --help, as it takes seconds

        if any(turn.get("tool_calls") for turn in turns) and "tool_calls" not in self._source(options):
            raise UnusableRow("the chat template has no place for tool calls")
        if not self._takes_system and len(turns) > 1 and turns[0]["role"] == "system":
            turns = [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]]
        try:
            # A row's options come before ours, so that no row can bring a template of its own.
            texts, spans = render_jinja_template(
                [turns], **self._special | options | {"chat_template": self._source(options)}
            )
        except (TemplateError, TypeError, ValueError, IndexError) as refusal:
            raise UnusableRow(f"the chat template refuses it: {refusal!s:.120}") from None
        return texts[0], spans[0] if spans else []
