"""`frictive inspect METHOD`"""

import json
import sys
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from frictive.cli.flags import parse
from frictive.cli.methods import method_named
from frictive.config import Inputs, Settings
from frictive.console import console
from frictive.data.chunks import chunks
from frictive.data.deciding_encoder import trained_sequences
from frictive.data.example import Example, TokenSequence
from frictive.options import PositiveInt


@dataclass(frozen=True)
class Options(Inputs):
    limit: PositiveInt = 2
    """How many rows to print. The summary covers all rows."""
    batch_size: PositiveInt = Settings.batch_size
    """The batch size to assume when counting how many tokens are shared."""
    json: bool = False
    """Print every usable row as one line of JSON, with its tokens and a mask of those that are scored."""


def main(arguments: list[str]) -> None:
    kind, flags = method_named("frictive inspect", arguments)
    (method, options), _ = parse(f"frictive inspect {arguments[0]}", flags, kind, Options, others=[Settings])

    from frictive.models.source import Source
    from frictive.trainer.rows import Reader
    from frictive.tree.batch import tree_size

    source = Source.find(options.model)
    encoder = source.encoder(options.max_length)
    sources = options.data or method.demonstration["data"]
    data, _ = Reader(method, encoder, options).training_data(sources, 1.0, decides=source.profile().decides)
    account = data.account
    if options.json:
        for example in data:
            print(_as_json(example))
        print(account, file=sys.stderr)
        return

    lengths = []
    tokens = 0
    scored = 0
    nodes = 0
    shown = 0
    for batch in chunks(data, options.batch_size):
        for example in batch[: max(0, options.limit - shown)]:
            _show(example, encoder.tokenizer)
        sequences = [sequence for example in batch for sequence in trained_sequences(example).values()]
        shown += len(batch)
        lengths += [len(sequence.tokens) for sequence in sequences]
        tokens += sum(example.flat_token_count for example in batch)
        scored += sum(sequence.scored_count for sequence in sequences)
        nodes += tree_size(sequences)
    console.print(str(account))
    console.print(
        f"Sequences: median {np.median(lengths):.0f} tokens, longest {max(lengths)}; "
        f"{scored / tokens:.0%} of tokens scored"
    )
    console.print(
        f"Sharing ratio {tokens / nodes:.2f}: {tokens:,} tokens make {nodes:,} tree nodes, "
        f"in batches of {options.batch_size} in the file's order"
    )
    console.print(f"The largest row has {data.largest} tokens, counting a shared prefix once")


def _as_json(example: Example) -> str:
    sequences = {
        name: {"tokens": sequence.tokens.tolist(), "scored": sequence.scored.astype(int).tolist()}
        for name, sequence in trained_sequences(example).items()
    }
    return json.dumps({"row": example.row, "sequences": sequences})


def _show(example: Example, tokenizer: Any) -> None:
    for name, sequence in trained_sequences(example).items():
        note = ", shortened" if sequence.shortened else ""
        console.print(
            f"{example.where}: {name}, {len(sequence.tokens)} tokens, {sequence.scored_count} scored{note}",
            style="bold",
        )
        console.print(_highlighted(sequence, tokenizer), end="\n\n")


def _highlighted(sequence: TokenSequence, tokenizer: Any) -> Text:
    """Marks scored tokens with ⟦brackets⟧ as well as colour, since colour is lost in a pipe."""
    text = Text()
    for scored, span in groupby(zip(sequence.tokens.tolist(), sequence.scored, strict=True), key=lambda pair: pair[1]):
        decoded = tokenizer.decode([token for token, _ in span])
        text.append(f"⟦{decoded}⟧" if scored else decoded, style="green" if scored else "dim")
    return text
