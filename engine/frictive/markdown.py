"""Users' text in a Markdown page."""

import re


def escaped(text: str) -> str:
    """On one line, where it can neither end a table's cell nor start a link, a tag or code."""
    return re.sub(r"([\\`*<\[|])", r"\\\1", " ".join(text.split()))
