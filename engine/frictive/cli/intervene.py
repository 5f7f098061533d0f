"""`frictive intervene`"""

import json
from dataclasses import asdict, dataclass
from itertools import islice

from frictive.cli.flags import parse
from frictive.config import Inputs
from frictive.console import console
from frictive.data import friction, samples
from frictive.data.account import interpreted
from frictive.data.chat.messages import Chat
from frictive.data.chunks import chunks
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.inference.requests import Answer, Write
from frictive.options import PositiveInt, sources_label
from frictive.papers.faaf.intervene import intervene


@dataclass(frozen=True)
class Options(Inputs):
    """Writes the frictive state and an intervention for each dialogue."""

    limit: PositiveInt | None = None
    """Stop after this many dialogues."""
    max_new_tokens: PositiveInt = 128
    """For the state, and again for the intervention."""
    batch_size: PositiveInt = 8
    """Dialogues generated at once."""
    json: bool = False
    """Print one JSON line for each dialogue."""


def main(arguments: list[str]) -> None:
    (options,), _ = parse("frictive intervene", arguments, Options)
    show(options)


def show(options: Options) -> None:
    from frictive.inference.local import Local

    agent = Local(options.model, max_length=options.max_length, shortens=True, may_think=True)

    def ask(requests: list[Write]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        if requests:
            agent.answer(list(requests), answers.update)
        return [answers[index] for index in range(len(requests))]

    def fitting(row: Row) -> Chat:
        dialogue = friction.dialogue(row)
        agent.encoder.opening(dialogue, "".join(friction.STATE), 2 * options.max_new_tokens + 8)
        return dialogue

    source = options.data or samples.HELD_OUT
    rows = read_rows(source, friction.COLUMNS, options.renames, "test")
    dialogues = interpreted(sources_label(source), islice(rows, options.limit), fitting)
    for batch in map(dict, chunks(dialogues.items(), options.batch_size)):
        replies = intervene(ask, [Write(chat, options.max_new_tokens) for chat in batch.values()])
        for (index, dialogue), reply in zip(batch.items(), replies, strict=True):
            parts = {name: text for name, text in asdict(reply).items() if text or name != "fault"}
            if options.json:
                print(json.dumps({"row": index} | parts), flush=True)
                continue
            console.print(
                *(turn["content"] for turn in dialogue.messages if turn["role"] != "system"), sep="\n", style="dim"
            )
            for name, text in parts.items():
                if text or name != "rationale":
                    console.print(f"{name.replace('_', ' ')}: {text}", style="bold" if name == "intervention" else None)
            console.print()
