"""Chat templates that print today's date, as those of Llama 3.2 and gpt-oss do."""

import json
import re
from datetime import date
from functools import lru_cache
from typing import Any

from frictive.data.chat.template import Template


class DatedTemplate(Template):
    """Its date is `today`, which stays the same from row to row. A run that resumes sets that of its first day."""

    def __init__(self, tokenizer: Any) -> None:
        self.today = date.today() if "strftime_now" in str(tokenizer.chat_template) else None
        super().__init__(tokenizer)

    def _source(self, options: dict[str, Any]) -> str:
        source = super()._source(options)
        return _on(self.today, source) if self.today else source


@lru_cache(maxsize=8)
def _on(day: date, source: str) -> str:
    """`transformers` passes no function to a template, so a macro takes the place of its clock."""
    directives = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace('{directive}', {json.dumps(day.strftime(directive))})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
