"""The tokens that end an assistant's turn, from the chat template and the generation config together."""

import re
from collections.abc import Iterable
from typing import Any

from frictive.data.chat.template import ASSISTANT, CALL, RESULT, SYSTEM, TOOLS, USER, Template, shared_start
from frictive.data.chat.tokens import any_of


class Stops:
    def __init__(self, template: Template, tokenizer: Any, configured: Iterable[int] = ()) -> None:
        """`configured` holds the generation config's stop tokens."""
        added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        self.ids = list(dict.fromkeys(token for token in (*configured, tokenizer.eos_token_id) if token is not None))
        known = [text for text, token in added.items() if token in self.ids]

        # What follows a reply and a tool call: at the end of the text, and once the conversation has gone on.
        last = template.probe([USER, ASSISTANT]).partition("(assistant)")[2]
        earlier = template.probe([USER, ASSISTANT, USER]).partition("(assistant)")[2].partition("(user)")[0]
        last_call = template.probe([USER, CALL], tools=TOOLS).partition("(argument)")[2]
        earlier_call = template.probe([USER, CALL, RESULT], tools=TOOLS).partition("(argument)")[2]
        around_result = earlier_call[shared_start(last_call, earlier_call) :]
        marker = any_of([text for text in added if text in last + earlier + last_call + earlier_call]).pattern

        def stop_that_starts(text: str) -> str:
            """With any whitespace before it. Empty if there is none."""
            found = re.match(rf"\s*({marker})", text)
            return found[0] if found and found[1] in known else ""

        # The turn ends at its last marker. One that a word follows opens the next turn, as in `<|im_start|>user`.
        closers = list(re.finditer(rf"({marker})\s*(?=\Z|{marker})", last))
        kept_in_history = [found for found in closers if earlier.startswith(last[: found.end(1)])]
        own = []
        self._trailer = ""  # what the template writes after the last turn's end, such as Phi's end-of-text token
        self._in_history = ""  # a stop token that takes the last turn's place in earlier ones, as in OLMo 3
        if closers:
            closer = (kept_in_history or closers)[-1]
            self._trailer = last[closer.end() :]
            self._in_history = "" if kept_in_history else stop_that_starts(earlier)
            own = [closer[1], *re.findall(rf"({marker})\s*\Z", last_call.removesuffix(self._trailer))]
        self.ids += [added[text] for text in dict.fromkeys(own) if added[text] not in self.ids]
        self._at_end = re.compile(rf"(?:{any_of([*known, *own]).pattern})\s*\Z")
        # Where the template writes no stop, the next role's marker may be one, as in GLM.
        fallback = tokenizer.eos_token or next(iter(known), "")
        self._after_reply = stop_that_starts(earlier) or fallback
        self._after_call = stop_that_starts(around_result) or fallback
        self.frame = "".join([template.probe([SYSTEM, USER, ASSISTANT, USER]), around_result, *own])

    def closed(self, reply: str, *, calls_tools: bool, is_last: bool) -> tuple[str, str]:
        """A rendered reply through its stop token and the whitespace after that, and what the template adds to it."""
        trailer = self._trailer if reply.endswith(self._trailer) else ""
        reply = reply.removesuffix(trailer)
        if not (stop := self._at_end.search(reply)):
            return reply + (self._after_call if calls_tools else self._after_reply), ""
        if self._in_history and not is_last:
            return reply[: stop.start()] + self._in_history, ""
        return reply, trailer


def configured_stops(config: Any) -> list[int]:
    """Of a generation config or a model's config, which give one token, several or none."""
    stops = getattr(config, "eos_token_id", None)
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


def stop_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """The config's own come first, in their order."""
    return Stops(Template(tokenizer), tokenizer, configured_stops(generation_config)).ids
