"""A reply's reasoning, which rows keep between tags in the content or in a field of its own."""

import re
from dataclasses import dataclass
from functools import cached_property

from frictive.data.chat.dialects import REASONING, Message
from frictive.data.chat.tokens import BREAK


@dataclass(frozen=True)
class ReasoningTags:
    """What a family of models writes before and after its reasoning, with the whitespace that it uses."""

    before: str
    after: str

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()

    def restored(self, content: str) -> str:
        """Escaped text in which the tags around the leading reasoning are tags again."""
        if not (found := self._block.match(content)):
            return content
        opening, closing = ((found[name] or "").replace(BREAK, "") for name in ("opening", "closing"))
        return opening + found["reasoning"] + closing + content[found.end() :]

    def split(self, content: str, *, needs_opening: bool = True) -> tuple[str | None, str]:
        """The reasoning, or None if the content starts with none, and the answer."""
        found = self.closing[1:] in content and self._block.match(content)
        if not found or (needs_opening and not found["opening"]):
            return None, content
        return found["reasoning"].strip(), content[found.end() :].lstrip("\n")

    @cached_property
    def _block(self) -> re.Pattern[str]:
        """The opening tag is optional, since a prompt may have written it."""
        opening, closing = (f"{re.escape(tag[0])}{BREAK}?{re.escape(tag[1:])}" for tag in (self.opening, self.closing))
        return re.compile(
            rf"(?P<opening>\s*{opening})?(?P<reasoning>(?(opening).*?|(?:(?!{opening}).)*?))(?P<closing>{closing})",
            re.DOTALL,
        )


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
KNOWN_TAGS = (THINK, ReasoningTags("<|channel>thought\n", "\n<channel|>"), ReasoningTags("[THINK]", "[/THINK]"))


def with_reasoning(message: Message, reasoning: str | None, answer: str) -> Message:
    """The message with this answer as its content, and this reasoning in the field."""
    rest = {key: value for key, value in message.items() if key != REASONING}
    return rest | {"content": answer} | ({REASONING: reasoning} if reasoning else {})
