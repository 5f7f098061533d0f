"""Reads the YAML file of `--config`. Each value is kept as text, and then parsed by the type of its setting.

YAML's own rules would read `010` as 8, `1:30` as 90, and a folder named `1.10` as the number 1.1.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import yaml

from frictive.cli.setting import Given, Setting
from frictive.errors import Mistakes, UserError
from frictive.options import flag, nearest, setting_name, takes_several, with_home

TYPO = 0.75  # how alike two names must be, for one to be offered in place of the other


class _Loader(yaml.SafeLoader):
    """Keeps every scalar except null as text, and reports repeated keys."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, mistakes: Mistakes) -> None:
        super().__init__(text)
        self._mistakes = mistakes

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if str(key.value) in lines:
                self._mistakes.add(f"{key.value} is given twice, on lines {lines[key.value]} and {line}. Keep one.")
            lines[str(key.value)] = line
        return node


def read_config(path: Path, mistakes: Mistakes) -> dict[str, Any]:
    """The file's keys and values. A file that cannot be read at all is refused at once."""
    try:
        content = _Loader(path.read_text(encoding="utf-8-sig"), mistakes).get_single_data() or {}
    except OSError as error:
        raise UserError(f"--config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key or a password
        line = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"--config {path} is not YAML: {error.problem}{line}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"--config {path} is not YAML: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"--config {path}: the file must hold settings, one `name: value` a line.")
    return {str(key): value for key, value in content.items()}


def spelling(key: str) -> str:
    """The key as a field's name: `Learning Rate` becomes learning_rate."""
    return re.sub(r"[\s-]+", "_", key.lower().lstrip("-"))


def as_flags(content: Mapping[str, Any], settings: Mapping[str, Setting], mistakes: Mistakes) -> dict[str, Given]:
    """Converts each setting in the file to the equivalent flag and its arguments."""
    flags: dict[str, Given] = {}
    keys: dict[str, str] = {}
    for key, value in content.items():
        with mistakes.collecting():
            spelled = spelling(key)
            name = setting_name(spelled)
            if name not in settings or (name != spelled and not settings[name].is_switch):
                raise UserError(f"unknown key {key!r}.{nearest(name, settings, TYPO)}")
            if name in keys:
                raise UserError(f"{name} is given twice, as {keys[name]} and as {key}. Keep one.")
            keys[name] = key
            if value is None:
                continue
            if settings[name].is_switch:
                flags[name] = Given(flag(spelled), [str(value)], key)
            else:
                items = _items(value, settings[name].type)
                flags[name] = Given(flag(name), [_word(key, item, settings[name]) for item in items], key)
    return flags


def _items(value: Any, kind: Any) -> list[Any]:
    if takes_several(kind) and isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        return [f"{name}={item}" for name, item in value.items()]
    return value if takes_several(kind) and isinstance(value, list) else [value]


def _word(key: str, value: Any, setting: Setting) -> str:
    if value is None or isinstance(value, list | dict) or str(value).lower() in ("true", "false"):
        advice = " If it is text, put quotes around it." if isinstance(value, list | dict) else ""
        # A list or a mapping may hold a secret.
        shown = "a list" if isinstance(value, list) else "a mapping" if isinstance(value, dict) else repr(value)
        raise UserError(f"{key} cannot be {shown}.{advice}")
    word = str(value)
    if setting.is_count:
        with suppress(ArithmeticError, ValueError):  # the parser of flags names what is no number
            number = Decimal(int(word, 16) if word.startswith("0x") else word)
            if number == number.to_integral_value() and abs(number) < 2**64:  # such as 4.0 or 1e3
                return str(int(number))
    return with_home(word)
