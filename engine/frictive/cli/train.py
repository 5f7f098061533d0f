"""`frictive train METHOD`"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from frictive.api.functions import train
from frictive.cli.flags import parse
from frictive.cli.methods import method_named
from frictive.config import Settings
from frictive.console import console
from frictive.data import samples
from frictive.data.mixture import unweighted
from frictive.data.reading.transcripts import read_transcripts
from frictive.methods import FAAF, Method
from frictive.options import field_types

DEMO_STEPS = 10
DEMO_NEW_TOKENS = 24
DEMO_THRESHOLD = 0.2  # after so few steps, the probability of speaking stays below the usual 0.5
DEMO_LEARNING_RATES = (2e-5, 2e-4)  # for all weights and for LoRA: high enough to show in so few steps
# A demonstration must not set these over the user's.
OUTRANKED = {"epochs": "max_steps", "sft_epochs": "sft_steps", "held_out": "eval_data"}


def main(arguments: list[str]) -> None:
    kind, flags = method_named("frictive train", arguments)
    (method, settings), given = parse(f"frictive train {arguments[0]}", flags, kind, Settings)
    keywords = {
        name: getattr(part, name) for part in (method, settings) for name in given & field_types(type(part)).keys()
    }
    if demonstration := settings.data is None and not method.makes_prompts:
        console.print(f"No --data, so this is a demonstration: {settings.model} on a small model-written sample.")
        keywords |= _demonstration(method, settings, given)
    model = train(kind, **keywords).model_dir
    if not isinstance(method, FAAF):
        return
    from frictive import distributed

    if demonstration and "model" not in given and distributed.rank() == 0:
        show_agent(model)
    console.print(f"\nTry next:\n  frictive intervene --model {shlex.quote(str(model))}", end="")
    if demonstration:
        console.print("\n  frictive train faaf --model MODEL --data ROWS.jsonl --eval-data HELD_OUT.jsonl")
    else:
        console.print(f" --data {shlex.join(unweighted(settings.eval_data or keywords['data']))} --limit 4")


def show_agent(model: Path) -> None:
    from frictive.papers.faaf.groups.room import AGENT
    from frictive.papers.faaf.live_agent import FrictionAgent

    console.print(
        "\nThe trained agent follows a conversation that it has not seen. Beliefs clash from the fourth turn on.\n"
    )
    agent = FrictionAgent(model, DEMO_THRESHOLD, max_new_tokens=DEMO_NEW_TOKENS)
    [conversation] = read_transcripts(samples.CONVERSATION)
    for line in conversation.lines:
        decision = agent.observe(*line.split(": ", 1))
        verdict = "stays silent" if decision.intervention is None else "speaks"
        console.print(f"{line}\n  ({verdict}: its probability of speaking is {decision.probability:.2f})", style="dim")
        if decision.intervention:
            cut_off = " …" if decision.fault else ""
            console.print(f"  {AGENT}: {' '.join(decision.intervention.split())}{cut_off}", style="bold")
    console.print(
        f"\nThis shows the steps, and is not a useful agent. We lowered its threshold from 0.5 to {DEMO_THRESHOLD} so "
        f"that it speaks at all. After the usual {DEMO_STEPS} steps, so small a model decides no better than chance on "
        "the held-out rows, and its remarks make little sense. docs/groups.md says how to train a real one."
    )


def _demonstration(method: Method, settings: Settings, given: set[str]) -> dict[str, Any]:
    """The settings of the short demonstration run. The user's flags and the DeepSpeed file override them."""
    from frictive import distributed
    from frictive.parallel import deepspeed_config

    defaults = {
        "model": settings.model,
        "max_steps": DEMO_STEPS,
        "learning_rate": DEMO_LEARNING_RATES[settings.lora_r > 0],
        **{"eval_on_start": False, "eval_samples": 0, "save_last": False},  # it is to be quick
        **method.demonstration,
    }
    chosen = given | {ours for theirs, ours in OUTRANKED.items() if theirs in given}
    defaults = {name: value for name, value in defaults.items() if name not in chosen}
    own = {name: value for name, value in defaults.items() if hasattr(method, name)}
    shared = {name: value for name, value in defaults.items() if hasattr(settings, name)}
    ds = deepspeed_config.read(settings.ds)
    settings = deepspeed_config.reconcile(replace(settings, **shared), given, ds, distributed.world_size())
    return own | {name: getattr(settings, name) for name in shared}
