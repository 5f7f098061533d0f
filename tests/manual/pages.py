"""Reads the manual's pages: their code blocks, links and headings."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?:<!-- (?P<mark>not run|file): (?P<value>[^\n]+?) -->\s*?)?"
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)
PAGE_NOT_RUN = re.compile(r"<!-- page not run: (.+?) -->")


@dataclass(frozen=True)
class Block:
    line: int  # of its opening fence
    language: str
    text: str
    file: str | None  # where the reader is to save it
    reason_not_run: str | None


def read(page):
    return (ROOT / page).read_text()


def blocks(page):
    text = read(page)
    whole_page = PAGE_NOT_RUN.search(text)
    return [
        Block(
            line=text.count("\n", 0, match.start("indent")) + 1,
            language=match["language"],
            text=textwrap.dedent(match["text"]),
            file=match["value"] if match["mark"] == "file" else None,
            reason_not_run=match["value"] if match["mark"] == "not run" else whole_page and whole_page[1],
        )
        for match in BLOCK.finditer(text)
    ]


def links(page):
    """The targets of the links that stay in the repository."""
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def anchors(page):
    """Of its headings, as GitHub names them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    titles = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}
