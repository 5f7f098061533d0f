"""What the dataclasses of every command's flags have in common."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from frictive.data.tables import column_name
from frictive.errors import UserError

Sources = str | tuple[str, ...]  # one source stays a plain string, which is how runs and reports record it

_MAY_BE_ZERO = ("seed", "warmup_steps", "lora_r", "checkpointed_layers", "thinking_tokens")
_ABOVE_ZERO = ("epochs", "sft_epochs", "lora_alpha", "timeout")


@dataclass(frozen=True)
class Checked:
    """Flags whose numbers are finite and not negative. Whole numbers are counts, so 1 or more unless listed."""

    def __post_init__(self) -> None:
        for name, kind in field_types(type(self)).items():
            if type(value := getattr(self, name)) in (int, float):
                least = int(kind in (int, int | None) and name not in _MAY_BE_ZERO)
                if not least <= value < math.inf or (name in _ABOVE_ZERO and value == 0):
                    bound = "above 0" if name in _ABOVE_ZERO else f"{least} or more"
                    raise UserError(f"{flag(name)} must be {bound}, not {value}.")


@dataclass(frozen=True)
class Renaming(Checked):
    columns: tuple[str, ...] = field(default=(), kw_only=True)
    """Other names for columns, as OURS=YOURS."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if wrong := [pair for pair in self.columns if not all(pair.partition("="))]:
            raise UserError(f"--columns takes OURS=YOURS, such as prompt=question, not {wrong[0]!r}.")
        ours = [column_name(pair.partition("=")[0]) for pair in self.columns]
        if repeated := [name for name in ours if ours.count(name) > 1]:
            raise UserError(f"--columns gives {repeated[0]} twice. Keep one.")

    @property
    def renames(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.columns)


def field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {one.name: hints[one.name] for one in fields(kind)}


def takes_several(kind: Any) -> bool:
    """Whether a setting of this type is a list, or may be one."""
    return any(get_origin(option) is tuple for option in (kind, *get_args(kind)))


def each_source(sources: Sources) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else tuple(sources)


def sources_label(sources: Sources) -> str:
    return ", ".join(each_source(sources))


def setting_name(word: str) -> str:
    """The field that a flag sets: `--no-group-by-prompt` sets group_by_prompt."""
    return word.removeprefix("--").replace("-", "_").removeprefix("no_")


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with, if a choice is close to the word."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(choices), 1))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frictive"
