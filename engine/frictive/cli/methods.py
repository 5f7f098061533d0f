"""The method that a command's first argument names."""

import inspect
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from frictive.cli.flags import pick
from frictive.errors import UserError
from frictive.plugins import module_at

if TYPE_CHECKING:
    from frictive.methods import Method

FPO = {
    "far": ("frictive.friction.fpo:FAR", "FPO: PPO with a reward for friction"),
    "grfr": ("frictive.friction.fpo:GRFR", "FPO: GRPO with a reward for friction"),
    "fpp": ("frictive.friction.fpo:FPP", "FPO: DPO on reflective and direct replies"),
}
METHODS = {
    "faaf": ("frictive.methods:FAAF", "slow a group down when its beliefs clash"),
    "dpo": ("frictive.methods:DPO", "Direct Preference Optimisation, and its variants"),
    "ipo": ("frictive.methods:IPO", "Identity Preference Optimisation"),
    "sft": ("frictive.methods:SFT", "supervised fine-tuning"),
    "reward": ("frictive.methods:Reward", "a Bradley-Terry reward model"),
    "grpo": ("frictive.methods:GRPO", "Group Relative Policy Optimisation, and its variants"),
    "ppo": ("frictive.methods:PPO", "Proximal Policy Optimisation"),
    "fpo": (FPO["grfr"][0], "push back when it should: --method grfr (the default), far or fpp"),
    **FPO,
    "retas": ("frictive.retas.method:ReTAS", "place blame the same way from any role: SFT, then GRPO"),
}


def every_method() -> list[type]:
    return [resolve_name(path) for path, _ in METHODS.values()]


def method_named(program: str, arguments: list[str]) -> tuple[type["Method"], list[str]]:
    """A built-in method, or the one that a Python file defines; and the arguments that are left."""
    if arguments and arguments[0].endswith(".py"):
        return _defined_in(arguments[0]), arguments[1:]
    choices = {name: text for name, (_, text) in METHODS.items()} | {"FILE.py": "a method of your own"}
    name, flags = pick(program, "method", arguments, choices), arguments[1:]
    if name == "fpo":
        flags = [part for word in flags for part in (word.split("=", 1) if word.startswith("--method=") else [word])]
        if flags.count("--method") > 1:
            raise UserError("--method is given twice. Keep one.")
        if "--method" in flags:
            place = flags.index("--method")
            name = "".join(flags[place + 1 : place + 2]).lower()
            if name not in FPO:
                raise UserError(f"--method takes {', '.join(FPO)}, not {name!r}.")
            del flags[place : place + 2]
    return resolve_name(METHODS[name][0]), flags


def _defined_in(file: str) -> type["Method"]:
    from frictive.methods import Method

    module = module_at(file)
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]
    methods = [kind for kind in classes if issubclass(kind, Method) and not inspect.isabstract(kind)]
    if len(methods) != 1:
        raise UserError(f"{file} must define one complete subclass of frictive.methods.Method, not {len(methods)}.")
    return methods[0]
