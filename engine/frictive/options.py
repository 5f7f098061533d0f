"""What the dataclasses of every command's flags have in common."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from annotated_types import Ge, Gt, Le, Lt

from frictive.data.reading.tables import column_name
from frictive.errors import UserError

Sources = str | tuple[str, ...]  # one source stays a plain string, which is how runs and reports record it

PositiveInt = Annotated[int, Ge(1)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
Probability = Annotated[float, Ge(0), Le(1)]
PositiveProbability = Annotated[float, Gt(0), Le(1)]
Fraction = Annotated[float, Ge(0), Lt(1)]


class InMemory(str):
    """Rows or a function from Python, in a setting that takes names. Its text is what messages and records show."""

    value: Any

    @classmethod
    def named(cls, name: str, value: Any) -> Self:
        instance = cls(name)
        instance.value = value
        return instance

    def __deepcopy__(self, _: object) -> Self:
        return self  # `asdict` would copy a whole data set


@dataclass(frozen=True)
class Checked:
    """Settings whose numbers keep to the bounds that their types declare."""

    def __post_init__(self) -> None:
        check_bounds(self)


@dataclass(frozen=True)
class Renaming(Checked):
    columns: tuple[str, ...] = field(default=(), kw_only=True)
    """Read a column under another name, as OURS=YOURS. For example, prompt=question reads the prompt from your
    column `question`."""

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


def check_bounds(settings: Any) -> None:
    """A number that has a bound must also be finite."""
    for name, hint in field_types(type(settings), with_bounds=True).items():
        value = getattr(settings, name)
        options = (hint, *get_args(hint))
        if value is None or any(get_origin(option) is Literal and value in get_args(option) for option in options):
            continue
        for bound in (bound for option in options for bound in getattr(option, "__metadata__", ())):
            if not isinstance(value, Real) and isinstance(bound, Ge | Gt | Le | Lt):
                raise UserError(f"{flag(name)} must be a number, not {value!r:.60}.")
            if requirement := _unmet(bound, value):
                raise UserError(f"{flag(name)} must be {requirement}, not {value}.")


def _unmet(bound: object, value: Any) -> str | None:
    match bound:
        case Ge(ge=limit) if not limit <= value < math.inf:
            return f"{limit} or more"
        case Gt(gt=limit) if not limit < value < math.inf:
            return f"above {limit}"
        case Le(le=limit) if not -math.inf < value <= limit:
            return f"{limit} or less"
        case Lt(lt=limit) if not -math.inf < value < limit:
            return f"below {limit}"
    return None


def field_types(kind: type, *, with_bounds: bool = False) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=with_bounds)
    return {field.name: hints[field.name] for field in fields(kind)}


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


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to end a message with, if a choice is close to the word."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(choices), 1, cutoff))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_home(text: str) -> str:
    """Expands a leading `~/`, in a value that no shell has seen."""
    return str(Path.home()) + text[1:] if text.startswith("~/") and not Path(text).exists() else text


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frictive"
