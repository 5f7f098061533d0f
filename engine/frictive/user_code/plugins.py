"""Python files of the user's own: methods and rewards."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import xxhash

from frictive.errors import UserError
from frictive.user_code.imports import local_files

_files: WeakKeyDictionary[ModuleType, dict[Path, str]] = WeakKeyDictionary()  # each one's hash, when it was loaded
_imported: dict[Path, str] = {}  # the same for all modules together
_folders: list[str] = []  # those that we have added to sys.path, the latest first


def module_at(name: str) -> ModuleType:
    """As when the file is run, it can import those beside it."""
    path = Path(name).resolve()
    specification = importlib.util.spec_from_file_location(f"frictive_user_{path.stem}", path)
    if not path.is_file() or not specification:
        raise UserError(f"{name}: no such file.")
    _forget_imports(path.parent)
    _search_first(str(path.parent))
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    try:  # not from cached bytecode, which misses an edit that keeps the size within one second
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{name}, line {lines[-1]}" if lines else name  # a SyntaxError names its own
        raise UserError(f"{where}: {type(error).__name__}: {error!s:.300}") from None
    _files[module] = _hashed_files(module)
    _imported.update(list(_files[module].items())[1:])
    return module


def function_at(name: str, load: Callable[[str], ModuleType] = module_at) -> tuple[Callable, dict[str, str]]:
    """What FILE.py:FUNCTION names, and the digests of its code."""
    path, _, attribute = name.rpartition(":")
    if not path:
        raise UserError(f"Name the function too, as {name}:FUNCTION.")
    module = load(path)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{path} has no function {attribute!r}.")
    digests = code_digests(module)
    with suppress(TypeError, OSError):  # its own text tells its edit from that of another function in the file
        digests[f"{attribute}()"] = xxhash.xxh3_128_hexdigest(inspect.getsource(function).encode())
    return function, digests


def code_digests(module: ModuleType) -> dict[str, str]:
    """The hash of its file and of each local file that it imports, under names that stay when they all move."""
    files = _files.get(module) or _hashed_files(module)
    home = next(iter(files)).parent
    digests = dict[str, str]()
    for file, digest in files.items():
        outside_packages = (folder for folder in file.parents if not (folder / "__init__.py").exists())
        name = str(file.relative_to(home if file.is_relative_to(home) else next(outside_packages)))
        digests[name] = digests.get(name, "") + digest
    return digests


def _hashed_files(module: ModuleType) -> dict[Path, str]:
    return {file: _hash(file) for file in local_files(module)}


def _hash(file: Path) -> str:
    return xxhash.xxh3_128_hexdigest(file.read_bytes()) if file.is_file() else ""


def _forget_imports(folder: Path) -> None:
    """Python imports a name once. It must do so again if a file has changed, or if `folder` has one of that name."""
    edited = [file for file, digest in _imported.items() if _hash(file) != digest]
    for file in edited:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()
    others = tuple(other for other in _folders if other != str(folder))
    for name, module in list(sys.modules.items()):
        location = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(location, str):
            top = name.partition(".")[0]
            is_others = location.startswith(others) and any(
                location.startswith((f"{other}/{top}.", f"{other}/{top}/")) for other in others
            )
            is_shadowed = is_others and ((folder / f"{top}.py").is_file() or (folder / top).is_dir())
            if is_shadowed or (edited and top != "__main__" and Path(location).resolve() in _imported):
                del sys.modules[name]
    if edited:
        _imported.clear()
    importlib.invalidate_caches()


def _search_first(folder: str) -> None:
    """Before the folders of earlier files, and after the installed packages."""
    if folder in _folders or folder not in sys.path:
        _folders[:] = [folder, *(other for other in _folders if other != folder)]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
