"""`frictive train METHOD`"""

import shlex
from dataclasses import replace

from frictive.cli.flags import parse
from frictive.cli.methods import method_named
from frictive.console import console
from frictive.data import samples
from frictive.methods import FAAF
from frictive.options import each_source
from frictive.training.settings import Settings

DEMO_STEPS = 10
DEMO_LEARNING_RATES = (2e-5, 2e-4)  # for all weights and for LoRA: high enough to show in so few steps
OUTRANKED = {"epochs": "max_steps", "sft_epochs": "sft_steps"}  # a demonstration must not set these over the user's


def main(arguments: list[str]) -> None:
    kind, flags = method_named("frictive train", arguments)
    (method, settings), given = parse(f"frictive train {arguments[0]}", flags, kind, Settings)
    if demonstration := settings.data is None:
        console.print(f"No --data, so this is a demonstration: {settings.model} on a small model-written sample.")
        small = {
            "max_steps": DEMO_STEPS,
            "learning_rate": DEMO_LEARNING_RATES[settings.lora_r > 0],
            **method.demonstration,
        }
        chosen = given | {ours for theirs, ours in OUTRANKED.items() if theirs in given}
        method, settings = (
            replace(
                part, **{name: value for name, value in small.items() if name not in chosen and hasattr(part, name)}
            )
            for part in (method, settings)
        )
    elif "model" not in given:
        console.print(f"No --model, so this trains {settings.model}.")

    from frictive.training import ranks
    from frictive.training.stages import train_in_stages

    model = train_in_stages(method, settings, given)
    if not isinstance(method, FAAF):
        return
    if demonstration and "model" not in given and ranks.rank() == 0:
        from frictive.cli import intervene

        console.print("\nThe trained model on a dialogue that it has not seen:\n")
        intervene.show(intervene.Options(str(model), samples.HELD_OUT, limit=1, max_new_tokens=48))
    console.print(f"\nTry next:\n  frictive intervene --model {shlex.quote(str(model))}", end="")
    if demonstration:
        console.print("\n  frictive train faaf --model MODEL --data ROWS.jsonl --eval-data HELD_OUT.jsonl")
    else:
        console.print(f" --data {shlex.join(each_source(settings.eval_data or settings.data))} --limit 4")
