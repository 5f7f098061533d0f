"""Hashes of functions and classes that have no file of their own, such as a lambda or a notebook's cell.

A hash covers the code, and the values that the code reads from outside itself. It leaves out file names, line numbers
and addresses, so the same code has the same hash in another process.
"""

import copyreg
import dis
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from frictive.errors import UserError
from frictive.user_code.imports import files_imported_by, is_local
from frictive.user_code.plugins import code_digests

# What Python itself writes into a class.
_BOOKKEEPING = ("_abc_impl", "__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__")
_BOOKKEEPING += ("__annotations__", "__dataclass_fields__", "__dataclass_params__")  # type: ignore[assignment]


def content_digests(code: Callable) -> dict[str, str]:
    """One hash for the code and one for each variable that it reads, so that a refusal can name what changed."""
    is_function = isinstance(code, FunctionType) and _is_users(code)
    parts = _function_parts(code) if is_function else {"its code or state": code}
    try:
        return {name: _Hasher().digest(value).hex() for name, value in parts.items()}
    except RecursionError:
        raise UserError(f"{code!r:.60} reads a value that is nested too deeply to be identified.") from None


def stable_text(value: Any) -> str:
    """`str(value)`, or a hash where that would show an address, which says nothing of a function or an object."""
    text = str(value)
    return f"<{_Hasher().digest(value).hex()}>" if " at 0x" in text else text


class _Hasher:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, bytes]] = {}  # holding each value keeps its id from being reused

    def digest(self, value: Any) -> bytes:
        if type(value) in (type(None), bool, int, float, complex, str):
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if type(value) is bytes:
            return xxhash.xxh3_128_digest(value, seed=1)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = [self.digest(part) for part in _parts(value)]
            if isinstance(value, set | frozenset):  # their order differs between processes
                parts.sort()
            self._seen[id(value)] = value, xxhash.xxh3_128_digest(b"".join([type(value).__name__.encode(), *parts]))
        return self._seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    """The values that decide what this one does."""
    match value:
        case list() | tuple() | set() | frozenset():
            return list(value)
        case dict() if type(value) is dict:
            return list(value.items())
        case CodeType():
            signature = [value.co_varnames, value.co_argcount, value.co_kwonlyargcount]
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, *signature]
        case ModuleType():
            is_file = value.__name__ != "__main__" and hasattr(value, "__file__") and _is_users(value)
            return [value.__name__, code_digests(value) if is_file else None]
        case FunctionType() if _is_users(value):
            return [_function_parts(value)]
        case FunctionType():  # a library's, which may be a decorator around the user's
            return [value.__module__, value.__qualname__, _closure(value)]
        case type() if _is_users(value):
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            return [value.__name__, value.__bases__, members]
        case type():
            return [value.__module__, value.__qualname__]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case torch.Tensor() if not value.is_meta:
            flat = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(flat.numpy().data)]
        case np.ndarray():
            return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        case _ if hasattr(type(value), "backend_tokenizer"):
            return _tokenizer_parts(value)
        case _ if inspect.getattr_static(value, "__wrapped__", None):  # a cached function or a static method
            return [value.__wrapped__]
        case _ if is_dataclass(value) and not hasattr(value, "__dict__"):
            return [type(value), *(getattr(value, field.name) for field in fields(value))]
    return [type(value), *_state(value)]


def _tokenizer_parts(tokenizer: Any) -> list[Any]:
    """Without what a `transformers` tokenizer keeps of its last call: the truncation, the padding and the warnings."""
    backend = tokenizer.backend_tokenizer
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    state = {name: value for name, value in vars(tokenizer).items() if value is not backend}
    return [type(tokenizer), json.dumps(definition), state | {"deprecation_warnings": None}]


def _state(value: Any) -> list[Any]:
    """What pickle would store. A lock, a connection or an open file has nothing to store."""
    try:
        reduce: Any = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return list(value.items()) if isinstance(value, Mapping) else []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_parts(function: Any) -> dict[str, Any]:
    namespace = function.__globals__
    read = {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}
    own = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    imported = [(file.name, file.read_bytes()) for file in files_imported_by(function)]
    imports = {"the files that it imports": imported} if imported else {}
    return {"its code": own, **read, **_closure(function), **imports}


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_users(value: Any) -> bool:
    """Whether a module, function or class is the user's own, and not an installed library's."""
    if isinstance(value, FunctionType):
        namespace = value.__globals__
    else:
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        namespace = vars(module) if module else {}
    name = namespace.get("__name__")
    file = namespace.get("__file__")
    if name == "__main__":
        return True
    return is_local(Path(file).resolve()) if file else name not in sys.builtin_module_names
