"""`frictive intervene`"""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from frictive.cli.flags import parse
from frictive.config import Inputs
from frictive.console import console
from frictive.data import friction, samples
from frictive.data.account import interpreted
from frictive.data.chat.messages import Chat
from frictive.data.chunks import chunks
from frictive.data.reading.sources import read_rows
from frictive.data.reading.transcripts import holds_transcripts, read_transcripts, summary
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.inference.requests import Write
from frictive.options import PositiveInt, Probability, Sources, sources_label
from frictive.papers.faaf.conversation import ContextWindow
from frictive.papers.faaf.groups.room import AGENT
from frictive.papers.faaf.intervene import Decision
from frictive.papers.faaf.live_agent import FrictionAgent, open_responder

TURN = re.compile(r"(?P<speaker>[^:\s].*?): (?P<text>.*)")
TIGHT_TURN = re.compile(r"(?P<speaker>[^:：\s][^:：]*)[:：](?P<text>.*)")


@dataclass(frozen=True)
class Options(Inputs):
    """Runs a friction agent. It decides whether to speak after each row's dialogue, or after each turn of a transcript
    or a live conversation."""

    limit: PositiveInt | None = None
    """Stop after this many dialogues."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in the frictive state, and in the intervention. By default 128, or an eighth of --max-length if
    that is lower."""
    batch_size: PositiveInt = 8
    """How many rows to generate for at once."""
    json: bool = False
    """Print one JSON line for each row or turn."""
    threshold: Probability = 0.5
    """The agent speaks when its probability of speaking is at least this."""
    live: bool = False
    """Read lines of the form `speaker: text` from standard input, and respond to each as it arrives."""
    heading: str = ""
    """For --live and transcripts, text that the group can see throughout, such as the cards of a puzzle."""
    system: str | None = None
    """For --live and transcripts, the system prompt. By default, the one that the model was trained with."""
    model_endpoint: str | None = None
    """The URL of a server that hosts --model. The API key is read from FRICTIVE_MODEL_API_KEY."""


def main(arguments: list[str]) -> None:
    (options,), given = parse("frictive intervene", arguments, Options)
    show(replace(options, model="") if options.model_endpoint and "model" not in given else options)


def show(options: Options) -> None:
    source = options.data or samples.HELD_OUT
    if options.live and options.data:
        raise UserError("--live reads standard input, so it takes no --data.")
    if options.live:
        _follow(_agent(options), _typed_turns(), options, {})
    elif holds_transcripts(source, options.renames):
        _show_transcripts(source, options)
    elif options.heading or options.system is not None:
        raise UserError("--heading and --system are for --live and for transcripts. A row holds its own prompt.")
    else:
        _show_rows(source, options)


def _show_rows(source: Sources, options: Options) -> None:
    from frictive.inference.local import Local

    responder = open_responder(options.model, options.model_endpoint, options.max_length)
    max_new_tokens = ContextWindow.of(responder.backend, options.max_length, options.max_new_tokens).max_new_tokens

    def fitting(row: Row) -> Chat:
        dialogue = responder.as_trained(friction.dialogue(row))
        if isinstance(responder.backend, Local):
            responder.backend.encoder.opening(dialogue, "".join(friction.STATE), 2 * max_new_tokens + 8)
        return dialogue

    rows = read_rows(source, friction.COLUMNS, options.renames, "test")
    dialogues = interpreted(sources_label(source), islice(rows, options.limit), fitting)
    for batch in map(dict, chunks(dialogues.items(), options.batch_size)):
        requests = [Write(chat, responder.reply_tokens(max_new_tokens)) for chat in batch.values()]
        for (index, dialogue), decision in zip(
            batch.items(), responder.decisions(requests, options.threshold), strict=True
        ):
            if options.json:
                _print_json({"row": index}, decision)
                continue
            said = (turn["content"] for turn in dialogue.messages if turn["role"] != "system")
            console.print(*said, sep="\n", style="dim")
            if responder.profile.decides:
                verdict = "stays silent" if decision.intervention is None else "speaks"
                console.print(f"{verdict}: its probability of speaking is {decision.probability:.2f}")
            for name, text in asdict(decision).items():
                if isinstance(text, str) and (text or name in ("frictive_state", "intervention")):
                    console.print(f"{name.replace('_', ' ')}: {text}", style="bold" if name == "intervention" else None)
            console.print()


def _show_transcripts(source: Sources, options: Options) -> None:
    transcripts = list(islice(read_transcripts(source, options.renames), options.limit))
    print(summary(transcripts), file=sys.stderr)
    agent = _agent(options)
    for number, transcript in enumerate(transcripts):
        agent.reset(options.heading or transcript.heading, transcript.task)
        if not options.json:
            title = filter(None, [transcript.name, agent.transcript.heading])
            console.print(("\n" if number else "") + "\n".join(title), style="underline")
        turns = (line.partition(": ")[::2] for line in transcript.lines)
        _follow(agent, turns, options, {"dialogue": transcript.name})


def _agent(options: Options) -> FrictionAgent:
    names = ("heading", "system", "max_length", "max_new_tokens")
    settings = {name: getattr(options, name) for name in names}
    agent = FrictionAgent(options.model, options.threshold, endpoint=options.model_endpoint, **settings)
    if not (agent.decides or options.model_endpoint):
        print(f"{options.model} has not learnt to stay silent, so it speaks after every turn.", file=sys.stderr)
    return agent


def _typed_turns() -> Iterator[tuple[str, str]]:
    """Reads turns from standard input. A malformed line is reported and skipped."""
    if sys.stdin.isatty():
        print("Write each turn as `speaker: text`. Ctrl-D ends the conversation.", file=sys.stderr)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    for number, line in enumerate(map(str.strip, sys.stdin), 1):
        if (turn := TURN.fullmatch(line) or TIGHT_TURN.fullmatch(line)) and turn["text"].strip():
            yield turn["speaker"].strip(), turn["text"].strip()
        elif line:
            print(f"Line {number} is left out, as it does not have the form `speaker: text`.", file=sys.stderr)


def _follow(agent: FrictionAgent, turns: Iterable[tuple[str, str]], options: Options, labels: dict[str, str]) -> None:
    for number, (speaker, text) in enumerate(turns):
        dropped = agent.dropped_turns
        decision = agent.observe(speaker, text)
        if agent.dropped_turns > dropped:
            print(f"The context is full, so the agent no longer sees {agent.dropped_turns} old turns.", file=sys.stderr)
        if options.json:
            _print_json(labels | {"turn": number, "speaker": speaker, "text": text}, decision)
            continue
        if not options.live:
            console.print(f"{speaker}: {text}", style="dim")
        if decision.intervention:
            console.print(f"{AGENT}: {' '.join(decision.intervention.split())}", style="bold")
        if decision.intervention is not None or decision.fault:
            remarks = [f"probability {decision.probability:.2f}", decision.fault, decision.frictive_state or ""]
            console.print(f"  ({'; '.join(' '.join(remark.split()) for remark in remarks if remark)})", style="dim")


def _print_json(labels: dict[str, Any], decision: Decision) -> None:
    parts = {name: value for name, value in asdict(decision).items() if value or name != "fault"}
    print(json.dumps(labels | parts), flush=True)
