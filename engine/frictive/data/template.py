"""The tokenizer's chat template, with a rule for where it has none or takes no system turn."""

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
        self._tokenizer = tokenizer
        turns = [{"role": role, "content": f"({role})"} for role in ("system", "user", "assistant", "user")]
        try:
            self._takes_system = "(system)" in tokenizer.apply_chat_template(turns[:3], tokenize=False)
        except TemplateError:
            self._takes_system = False
        self.frame = self.render(Chat(turns))

    def render(self, chat: Chat, reply: list[Message] | None = None, *, open_turn: bool = False) -> str:
        """The chat, then the reply. With `open_turn`, the header of an assistant's turn follows."""
        turns = chat.messages + (reply or [])
        if not self._takes_system and len(turns) > 1 and turns[0]["role"] == "system":
            turns = [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]]
        try:
            return self._tokenizer.apply_chat_template(
                turns, **chat.options | {"tokenize": False, "add_generation_prompt": open_turn}
            )
        except (TemplateError, TypeError, ValueError) as refusal:
            raise UnusableRow(f"the chat template refuses it: {refusal!s:.120}") from None
