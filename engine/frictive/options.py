"""What the dataclasses of every command's flags have in common."""

import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_type_hints

from frictive.errors import UserError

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

    @property
    def renames(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.columns)


def field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {one.name: hints[one.name] for one in fields(kind)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frictive"
