"""`frictive intervene`"""

import json
import sys
from dataclasses import asdict, dataclass
from itertools import islice

import torch

from frictive.cli.flags import parse
from frictive.data import friction, samples
from frictive.data.dataset import Account
from frictive.data.sources import read_rows
from frictive.errors import UnusableRow
from frictive.training.console import console
from frictive.training.settings import Inputs


@dataclass(frozen=True)
class Options(Inputs):
    """Writes the frictive state and an intervention for each dialogue."""

    limit: int | None = None
    """Stop after this many dialogues."""
    max_new_tokens: int = 128
    """For the state, and again for the intervention."""
    batch_size: int = 8
    """Dialogues generated at once."""
    json: bool = False
    """Print one JSON line for each dialogue."""


def main(arguments: list[str]) -> None:
    (options,), _ = parse("frictive intervene", arguments, Options)
    show(options)


def show(options: Options) -> None:
    from frictive.friction.intervene import intervene
    from frictive.training.models import load
    from frictive.training.source import Source
    from frictive.tree.probe import probe

    source = Source.find(options.model)
    encoder, account, dialogues = source.encoder(options.max_length), Account(), {}
    rows = read_rows(options.data or samples.HELD_OUT, friction.COLUMNS, options.renames, "test")
    for index, row in enumerate(islice(rows, options.limit)):
        try:
            dialogue = friction.dialogue(row)
            encoder.opening(dialogue, "".join(friction.STATE), 2 * options.max_new_tokens + 8)
            dialogues[index] = dialogue
            account.keep()
        except UnusableRow as reason:
            account.skip(row.where, str(reason))
    account.check()
    if account.skipped:
        print(account, file=sys.stderr)

    model = load(source, torch.bfloat16 if torch.cuda.is_available() else torch.float32)
    layout = probe(model, encoder.max_length, model.device).layout
    waiting = iter(dialogues.items())
    while batch := dict(islice(waiting, options.batch_size)):
        replies = intervene(model, layout, encoder, list(batch.values()), options.max_new_tokens)
        for (index, dialogue), reply in zip(batch.items(), replies, strict=True):
            if options.json:
                print(json.dumps({"row": index} | asdict(reply)), flush=True)
                continue
            console.print(
                *(turn["content"] for turn in dialogue.messages if turn["role"] != "system"), sep="\n", style="dim"
            )
            for name, text in asdict(reply).items():
                if text or name != "rationale":
                    console.print(f"{name.replace('_', ' ')}: {text}", style="bold" if name == "intervention" else None)
            console.print()
