"""Prints docs/flags.md from the dataclasses that `--help` reads, so that the two cannot differ."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from frictive.api.registry import BUILDS, EVALUATIONS, METHODS, lookup
from frictive.cli import COMMANDS, compare, export, inspect, intervene, plan
from frictive.cli.help import by_heading, default, description, meaning, usage
from frictive.cli.setting import Setting, settings_of
from frictive.config import Settings
from frictive.evaluation.evaluation import Evaluation
from frictive.inference.access import Access, Serving
from frictive.inference.building import Build
from frictive.methods import Online

REGENERATE = "python -m frictive.cli.flags_page > docs/flags.md"
INTRODUCTION = f"""\
<!-- Generated from the settings' docstrings. After a change to one, run: {REGENERATE} -->
# Flags

This page lists every flag of every command. Add `--help` to a command to see the same text in a terminal.
The [glossary](glossary.md) explains the terms.

- Underscores work in place of hyphens, so `--batch_size` is `--batch-size`.
- A flag that is shown with `...` takes a list, and repeating it adds to the list. Any other flag may be given once.
- Every command takes `--config FILE`, which reads its settings from [a YAML file](training.md#a-yaml-file).
- The flags of `train`, `build` and `eval` are also keywords [in Python](python.md), with underscores.
"""
CODE = re.compile(r"`[^`]*`|(?<![\w-])--[a-z][\w-]*|\w*[A-Za-z]_\w+")  # marked as code already, flags, and identifiers


@dataclass(frozen=True)
class Section:
    """A command, or flags that several commands share. `kinds` are the dataclasses that hold the flags."""

    title: str
    kinds: tuple[type, ...]
    summary: str = ""  # by default, the docstring of the first dataclass
    level: int = 3

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return settings_of(self.kinds)

    @property
    def link(self) -> str:
        return f"[{self.title}](#{self.title.lower().replace(' ', '-')})"

    def extends(self, other: "Section") -> bool:
        """Whether it takes every flag of the other."""
        return all(any(issubclass(own, kind) for own in self.kinds) for kind in other.kinds)


def page() -> str:
    sections = list(_sections())
    contents = "\n".join(
        f"| [{name}](#frictive-{name}) | {text[0].upper()}{text[1:]}. |" for name, text in COMMANDS.items()
    )
    parts = [INTRODUCTION, f"| Command | Purpose |\n|---|---|\n{contents}\n"]
    parts += [_written(section, sections[:index]) for index, section in enumerate(sections)]
    return "\n".join(parts)


def _sections() -> Iterator[Section]:
    """Shared flags come before the commands that take them."""
    yield Section("frictive train", (), "`frictive train METHOD` trains a model. See [Training](training.md).", 2)
    yield Section("Training flags", (Settings,), "Every method takes these.")
    yield Section("Online flags", (Online,), "The methods that [learn from their own samples](online.md) take these.")
    yield Section("Server flags", (Serving,), "These are for a [teacher or a judge](teachers.md) on a server.")
    fpo = "`--method` chooses `grfr` (the default), `far` or `fpp`, whose flags follow. See [FPO](fpo.md)."
    for section in _each("train", METHODS, Settings):
        yield Section(section.title, (), fpo) if section.title == "train fpo" else section

    yield Section("frictive build", (), "`frictive build KIND` writes training data.", 2)
    yield Section("Inference flags", (Access,), "Every kind of `build` and `eval` takes these.")
    yield Section("Build flags", (Build,), "Every kind of `build` takes these.")
    yield from _each("build", BUILDS, Access)

    yield Section("frictive eval", (), "`frictive eval KIND` measures a model and writes a report.", 2)
    yield Section("Evaluation flags", (Evaluation,), "Every kind of `eval` takes these.")
    yield from _each("eval", EVALUATIONS, Access)

    inspects = "`frictive inspect METHOD` shows rows as the model will see them. It takes the method's own flags too."
    yield Section("frictive inspect", (inspect.Options,), inspects, 2)
    yield Section("frictive plan", (plan.Options, plan.RolloutOptions, Settings), level=2)
    yield Section("frictive compare", (compare.Options,), level=2)
    yield Section("frictive export", (export.Options,), level=2)
    yield Section("frictive intervene", (intervene.Options,), level=2)


def _each(command: str, table: Mapping[str, tuple[str, str]], shared: type) -> list[Section]:
    return [Section(f"{command} {name}", (lookup(name, table, "kind"), shared)) for name in table]


def _written(section: Section, earlier: list[Section]) -> str:
    """A flag is left out if an earlier section, to which this one links, lists it with the same default and text."""
    bases = [other for other in earlier if other.kinds and section.extends(other)]
    listed = {_row(setting) for base in bases for setting in base.settings.values()}
    own = {name: setting for name, setting in section.settings.items() if _row(setting) not in listed}
    paragraphs = [f"{'#' * section.level} {section.title}", section.summary or _marked(description(section.kinds[0]))]
    if bases:
        paragraphs.append(f"Shared flags: {', '.join(base.link for base in bases)}.")
    groups = by_heading(own)
    if section.kinds == (Settings,):
        paragraphs += [f"#### {heading}\n\n{_table(members)}" for heading, members in groups.items()]
    elif own:
        paragraphs.append(_table([setting for members in groups.values() for setting in members]))
    return "\n\n".join(paragraphs) + "\n"


def _table(settings: list[Setting]) -> str:
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *map(_row, settings)])


def _row(setting: Setting) -> str:
    written = usage(setting).replace(",", ", ").replace(",  ", "`, `")  # with spaces, a long list of choices can wrap
    value = "required" if setting.is_required else default(setting)
    return f"| `{written}` | {value} | {_marked(meaning(setting))} |"


def _marked(text: str) -> str:
    return CODE.sub(lambda found: f"`{found[0].strip('`')}`", text).replace("|", r"\|")


if __name__ == "__main__":
    print(page(), end="")
