"""`frictive train METHOD`"""

import shlex
from dataclasses import replace
from typing import Any

from frictive.cli.flags import method_named, parse
from frictive.data import samples
from frictive.methods import FAAF, Online
from frictive.training import ranks
from frictive.training.console import console
from frictive.training.settings import Settings

DEMO_STEPS = 10
DEMO_LEARNING_RATES = (2e-5, 2e-4)  # for all weights and for LoRA: high enough to show in so few steps


def main(arguments: list[str]) -> None:
    kind = method_named("frictive train", arguments)
    (method, settings), given = parse(f"frictive train {arguments[0]}", arguments[1:], kind, Settings)
    if demonstration := settings.data is None:
        console.print(f"No --data, so this is a demonstration: {settings.model} on a small model-written sample.")
        steps = settings.max_steps if given & {"max_steps", "epochs"} else DEMO_STEPS
        settings = replace(
            settings, data=samples.TRAIN, eval_data=settings.eval_data or samples.HELD_OUT, max_steps=steps
        )
        if isinstance(method, Online):  # it learns to end its reply within a few words
            small: dict[str, Any] = {"reward": ("finished",), "max_new_tokens": 24, "batch_size": 2, "eval_data": None}
            method = replace(method, **{k: v for k, v in small.items() if k not in given and hasattr(method, k)})
            settings = replace(settings, **{k: v for k, v in small.items() if k not in given and hasattr(settings, k)})
        if settings.learning_rate is None:
            settings = replace(settings, learning_rate=DEMO_LEARNING_RATES[settings.lora_r > 0])
    elif "model" not in given:
        console.print(f"No --model, so this trains {settings.model}.")

    from frictive.training.job import prepare

    job = prepare(method, settings, given)

    from frictive.training.run import train

    model = train(job)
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
        console.print(f" --data {shlex.quote(settings.eval_data or settings.data)} --limit 4")
