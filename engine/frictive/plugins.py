"""Python files of the user's own: methods and rewards."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from frictive.errors import UserError


def module_at(name: str) -> ModuleType:
    """As when the file is run, it can import those beside it."""
    path = Path(name).resolve()
    specification = importlib.util.spec_from_file_location(f"frictive_user_{path.stem}", path)
    if not path.is_file() or not specification or not specification.loader:
        raise UserError(f"{name}: no such file.")
    sys.path.append(str(path.parent))
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{name}, line {lines[-1]}" if lines else name  # a SyntaxError names its own
        raise UserError(f"{where}: {type(error).__name__}: {error!s:.300}") from None
    return module


def function_at(name: str, load: Callable[[str], ModuleType] = module_at) -> Callable:
    """FILE.py:FUNCTION"""
    path, _, attribute = name.rpartition(":")
    if not path:
        raise UserError(f"Name the function too, as {name}:FUNCTION.")
    if not callable(function := getattr(load(path), attribute, None)):
        raise UserError(f"{path} has no function {attribute!r}.")
    return function
