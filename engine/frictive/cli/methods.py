"""The method that a command's first argument names."""

from typing import TYPE_CHECKING

from frictive.api.registry import FPO, METHODS, method_class
from frictive.cli.flags import pick
from frictive.errors import UserError

if TYPE_CHECKING:
    from frictive.methods import Method


def every_method() -> list[type]:
    return [method_class(name) for name in METHODS]


def method_named(program: str, arguments: list[str]) -> tuple[type["Method"], list[str]]:
    """Returns the method's class, built in or from a Python file, and the remaining arguments."""
    if arguments and arguments[0].endswith(".py"):
        return method_class(arguments[0]), arguments[1:]
    choices = {name: text for name, (_, text) in METHODS.items()} | {"FILE.py": "a method of your own"}
    name = pick(program, "method", arguments, choices)
    flags = arguments[1:]
    if name == "fpo":
        flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("--method=") else [flag])]
        if flags.count("--method") > 1:
            raise UserError("--method is given twice. Keep one.")
        if "--method" in flags:
            index = flags.index("--method")
            name = "".join(flags[index + 1 : index + 2]).lower()
            if name not in FPO:
                raise UserError(f"--method takes {', '.join(FPO)}, not {name!r}.")
            del flags[index : index + 2]
    return method_class(name), flags
