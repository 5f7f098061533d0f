"""Draws the rows of a race, and puts them in the form that TRL's trainers take."""

import random
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from frictive.data import forms, friction
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.errors import UnusableRow
from frictive.methods import Encoder, Method, read
from frictive.models.source import Source
from frictive.papers.fpo.contexts import as_pair
from race_options import Race


def draw(race: Race, method: Method) -> list[Row]:
    """Shuffled rows that Frictive neither skips nor shortens."""
    encoder = Source.find(race.model).encoder(race.max_length)
    rows, drawn, rng = list(read_rows(race.data, method.columns)), [], random.Random(race.seed)
    rng.shuffle(rows)
    rows = by_prompt(rows) if race.grouped else rows
    words = " ".join(row.fields["chosen"] for row in rows).split() if race.words else []
    for row in rows:
        for name in ("frictive_state", *forms.SIDES) if race.words else ():
            start = rng.randrange(len(words) - race.words[1])
            row = replace(row, fields=row.fields | {name: " ".join(words[start:][: rng.randint(*race.words)])})
        with suppress(UnusableRow):
            if race.unpaired:
                row = Row(row.where, for_kto(row)[len(drawn) % 2])
            if not any(sequence.shortened for sequence in method.encode(row, encoder).sequences.values()):
                drawn.append(row)
        if len(drawn) == (race.steps + 1) * race.batch_size:
            return drawn
    sys.exit(f"{race.data} has only {len(drawn)} usable rows. Lower --steps.")


def by_prompt(rows: list[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        groups[str(forms.pair(row).prompt)].append(row)
    return [*chain(*groups.values())]


def dealt_out(rows: list[Row], race: Race) -> list[Row]:
    """The same rows, with the timed ones dealt to the steps in turn, which separates neighbours."""
    warm_up, timed = rows[: race.batch_size], rows[race.batch_size :]
    return warm_up + [row for step in range(race.steps) for row in timed[step :: race.steps]]


def columns_of(replies: forms.ChatReplies | forms.TextReplies) -> dict[str, Any]:
    return {"prompt": replies.prompt if isinstance(replies.prompt, str) else replies.prompt.messages} | replies.replies


def for_kto(row: Row) -> list[dict[str, Any]]:
    if not forms.is_pair(row):
        return [columns_of(read.completion(row)) | {"label": read.label(row)}]
    pair = columns_of(forms.pair(row))
    return [{"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"} for side in forms.SIDES]


def token_columns(pair: forms.ChatReplies | forms.TextReplies, encoder: Encoder) -> dict[str, list[int]]:
    """Our tokens for TRL's CPO and ORPO trainers, which would add a BOS and an EOS of their own."""
    columns = {}
    for side, sequence in encoder.replies(pair).items():
        columns[f"{side}_input_ids"] = sequence.tokens.tolist()
        columns[f"{side}_attention_mask"] = [1] * len(sequence.tokens)
        columns[f"{side}_labels"] = np.where(sequence.scored, sequence.tokens, -100).tolist()
    return columns


def for_trl(row: Row, method: str, encoder: Encoder) -> list[dict[str, Any]]:
    """TRL has no FAAF. IPO on the conditioned and the unconditioned pair scores the same four sequences."""
    if method == "kto":
        return for_kto(row)
    row = as_pair(row) if method == "fpp" else row
    pair: Any = forms.demonstration(row) if method == "sft" else forms.pair(row)
    plain = columns_of(pair)
    if method in ("simpo", "orpo"):
        return [plain | token_columns(pair, encoder)]
    if method == "sft":
        return [{"prompt": plain["prompt"], "completion": plain["chosen"]}]
    if method != "faaf":
        return [plain]
    return [plain | {side: forms.said(friction.intervention(row, side).conditioned) for side in forms.SIDES}, plain]
