"""A dataclass field as a command-line flag: how it is shown, and how its arguments are parsed."""

import io
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr
from dataclasses import MISSING, Field, dataclass, fields, make_dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import tyro

from frictive.errors import UserError
from frictive.options import Sources, field_types, flag, takes_several

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
# By the first type that a setting allows: its placeholder in --help, and its name in a message.
VALUES = {
    float: ("NUMBER", "a number"),
    int: ("N", "a whole number"),
    Path: ("PATH", "one path"),
    str: ("TEXT", "one value, in quotes if it has spaces"),
}


@dataclass(frozen=True)
class Given:
    """What the user wrote for a setting."""

    flag: str
    words: list[str]
    key: str = ""  # if it comes from a file

    @property
    def is_negated(self) -> bool:
        return self.flag.startswith(("--no-", "--no_"))


@dataclass(frozen=True)
class Setting:
    owner: type
    field: Field
    type: Any
    is_positional: bool

    @property
    def name(self) -> str:
        return self.field.name

    @property
    def label(self) -> str:
        return self.name.upper() if self.is_positional else flag(self.name)

    @property
    def is_required(self) -> bool:
        return self.field.default is MISSING and self.field.default_factory is MISSING

    @property
    def is_switch(self) -> bool:
        return self.type in (bool, bool | None)

    @property
    def is_list(self) -> bool:
        return takes_several(self.type)

    @property
    def is_count(self) -> bool:
        return self._value_names is VALUES[int]

    @property
    def choices(self) -> list[str]:
        parts = list(_parts(self.type))
        literals = [str(choice) for part in parts if get_origin(part) is Literal for choice in get_args(part)]
        return literals + [name for part in parts if isinstance(part, type(Enum)) for name in part.__members__]

    @property
    def placeholder(self) -> str:
        if self.choices:
            return "{" + ",".join([VALUES[int][0], *self.choices] if self.is_count else self.choices) + "}"
        return "SOURCE" if self._is_sources else self._value_names[0]

    @property
    def _is_sources(self) -> bool:
        return self.type in (Sources, Sources | None)

    @property
    def _value_names(self) -> tuple[str, str]:
        parts = list(_parts(self.type))
        return next((names for kind, names in VALUES.items() if kind in parts), ("VALUE", "another kind of value"))

    def value(self, given: Given) -> Any:
        label = given.key or self.label
        if self.is_switch:
            word = " ".join(given.words).lower() or "true"
            if word not in BOOLEANS:
                raise UserError(f"{label} must be true or false, not {word!r:.60}.")
            return BOOLEANS[word] != given.is_negated
        if self._is_sources and not (given.words and all(given.words)):
            raise UserError(f"{self.label} needs a file, a folder or a Hub id, and was given an empty value.")
        if self.is_list and self.choices and given.words == ["none"] and "none" not in self.choices:
            return ()
        holder = make_dataclass("Holder", [("value", self.type)])
        try:
            with redirect_stderr(io.StringIO()):  # its own message is about --value, and may quote a secret
                parsed: Any = tyro.cli(holder, args=["--value", *given.words], add_help=False)
        except SystemExit:
            raise UserError(f"{label} takes {self._expected(given.words)}.") from None
        return parsed.value

    def _expected(self, words: list[str]) -> str:
        if self.choices and self.is_count:
            expected = " or ".join([self._value_names[1], *self.choices])
        elif self.choices:
            expected = f"{'any' if self.is_list else 'one'} of {', '.join(self.choices)}"
        elif self.name == "request":
            return "one JSON object. Put single quotes around all of it"
        elif self.placeholder == "TEXT":  # text may be private, so it is not repeated
            return self._value_names[1]
        else:
            expected = self._value_names[1]
        return f"{expected}, not {' '.join(words)!r:.60}" if words else expected


def settings_of(classes: Iterable[type]) -> dict[str, Setting]:
    settings = {}
    for owner in classes:
        types = field_types(owner)
        annotated = field_types(owner, with_bounds=True)
        for field in filter(lambda field: field.init, fields(owner)):
            hint = annotated[field.name]
            is_positional = get_origin(hint) is Annotated and tyro.conf.Positional in get_args(hint)
            settings[field.name] = Setting(owner, field, types[field.name], is_positional)
    return settings


def _parts(hint: Any) -> Iterator[Any]:
    """The type, and those that it is made of."""
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)
