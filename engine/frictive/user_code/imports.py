"""The user's own Python files that a module depends on."""

import ast
import dis
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

OURS = ("frictive", "frictive_kernels")


def local_files(module: ModuleType) -> list[Path]:
    """Its own file, and those that it imports, directly or not, inside functions too. Installed packages are not."""
    held = (_file_of(value) for value in vars(module).values())  # however it came by them
    files = list(dict.fromkeys([Path(str(module.__file__)).resolve(), *filter(is_local, filter(None, held))]))
    return _with_their_imports(files)


def files_imported_by(function: Any) -> list[Path]:
    """The local files that its body imports, directly or not. It is read as bytecode, since it may have no file."""
    package = function.__globals__.get("__package__")
    files: list[Path] = []
    for name in _imported_names(function.__code__):
        with suppress(ImportError):  # a relative import outside a package, which fails when it runs
            files += _absolute(importlib.util.resolve_name(name, package))
    return _with_their_imports(list(dict.fromkeys(files)))


def _imported_names(code: CodeType) -> Iterator[str]:
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for index, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            level = ops[index - 2].argval
            members = ops[index - 1].argval or [""]
            yield from ("." * level + ".".join(filter(None, [op.argval, member])) for member in members)
        elif op.opname == "LOAD_CONST" and ops[index - 1].argval in ("import_module", "__import__"):
            yield str(op.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imported_names(constant)


def _with_their_imports(files: list[Path]) -> list[Path]:
    for file in files:  # it grows
        files += [found for found in dict.fromkeys(_imported_by(file)) if found not in files]
    return files


def is_local(path: Path) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *(folder for name in OURS for folder in _locations(name))]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.exists() and not (
        is_installed or any(path.is_relative_to(Path(library).resolve()) for library in libraries)
    )


def _file_of(value: object) -> Path | None:
    if type(value) is ModuleType or inspect.isfunction(value) or inspect.isclass(value):
        with suppress(TypeError, OSError):  # it is built in, or was typed in
            return Path(inspect.getfile(value)).resolve()
    return None


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that will say so when it is imported
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield from _absolute(alias.name)
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    name = ".".join(filter(None, [module, alias.name]))
                    yield from _within(file.parents[level - 1 :][:1], name) if level else _absolute(name)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield from _absolute(name)


def _absolute(name: str) -> Iterator[Path]:
    """The files that importing it would run. None of them is run here."""
    top, _, rest = name.partition(".")
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(top)) and spec.has_location and is_local(Path(str(spec.origin)).resolve()):
            yield Path(str(spec.origin)).resolve()
        yield from _within(tuple(filter(is_local, (Path(folder).resolve() for folder in _locations(top)))), rest)


def _within(folders: Sequence[Path], name: str) -> Iterator[Path]:
    for part in filter(None, name.split(".")):
        candidates = [file for folder in folders for file in (folder / part / "__init__.py", folder / f"{part}.py")]
        yield from (file.resolve() for file in candidates if file.is_file())
        folders = tuple(folder / part for folder in folders)


def _locations(package: str) -> list[str]:
    spec = getattr(sys.modules.get(package), "__spec__", None) or importlib.util.find_spec(package)
    return list((spec and spec.submodule_search_locations) or ())
