"""Parses flags and a YAML file into frozen dataclasses. All mistakes are reported together, in one message."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from frictive.cli.config_file import TYPO, as_flags, read_config
from frictive.cli.help import help_text, listing
from frictive.cli.setting import Given, Setting, settings_of
from frictive.cli.trl import reading as trl
from frictive.config import Settings
from frictive.console import console
from frictive.errors import Mistakes, UserError
from frictive.methods import Method
from frictive.options import flag, nearest, setting_name


def parse(program: str, arguments: list[str], *kinds: type, others: Iterable[type] = ()) -> tuple[list[Any], set[str]]:
    """One instance of each dataclass, and the names of the settings that the user gave.

    A YAML file may also hold the settings of `others`, which are ignored.
    """
    settings = settings_of(kinds)
    if {"-h", "--help"} & set(arguments):
        print(help_text(program, kinds[0], settings))
        sys.exit(0)
    mistakes = Mistakes()
    flags = _by_setting(arguments, settings, mistakes)
    report = ""
    if config := flags.pop("config", None):
        with mistakes.collecting():
            if len(config.words) != 1:
                raise UserError("--config takes one file.")
            flags, report = _with_file(Path(config.words[0]), flags, kinds, list(others), mistakes)

    values: dict[str, Any] = {}
    for name, given in flags.items():
        with mistakes.collecting():
            if name not in settings or (given.is_negated and not settings[name].is_switch):
                advice = trl.advice(name, settings) or nearest(flag(name), map(flag, settings), TYPO)
                raise UserError(f"Unknown flag {given.flag}.{advice or f' See {program} --help.'}")
            values[name] = settings[name].value(given)
    for setting in settings.values():
        if setting.is_required and setting.name not in flags:
            mistakes.add(f"{setting.label} is required.")
    instances = [_instance(kind, values, flags.keys() - values.keys(), mistakes) for kind in kinds]
    mistakes.raise_any()
    if report and values.get("json"):
        print(report, file=sys.stderr)
    elif report:
        console.print(report)
    return instances, set(values)


def pick(program: str, what: str, arguments: list[str], choices: Mapping[str, str]) -> str:
    """Returns the first argument, which must be a key of `choices`. Its values are the descriptions for `--help`."""
    name = arguments[0] if arguments else ""
    usage = listing(program, what, choices)
    if name in ("-h", "--help"):
        print(usage)
        sys.exit(0)
    if not name or name.startswith("-"):
        raise UserError(f"Name a {what} first.\n{usage}")
    if name not in choices:
        raise UserError(f"There is no {what} {name!r:.60}.{nearest(name.lower(), choices, TYPO)}\n{usage}")
    return name


def _by_setting(arguments: list[str], settings: Mapping[str, Setting], mistakes: Mistakes) -> dict[str, Given]:
    """Groups the arguments by flag. Repeating a flag extends a list, and is a mistake for any other setting."""
    positional = next((setting for setting in settings.values() if setting.is_positional), None)
    loose: list[str] = []
    flags: dict[str, Given] = {}
    words = loose
    name = ""
    for argument in arguments:
        if not argument.startswith("--"):
            is_complete = name in settings and not settings[name].is_list and (words or settings[name].is_switch)
            (loose if positional and is_complete else words).append(argument)
            continue
        written, *words = argument.split("=", 1)
        name = setting_name(written)
        if name not in flags:
            flags[name] = Given(written, words)
        elif name in settings and settings[name].is_list:
            flags[name].words.extend(words)
            words = flags[name].words
        else:
            spellings = "" if flags[name].flag == written else f", as {flags[name].flag} and as {written}"
            mistakes.add(f"{flag(name)} is given twice{spellings}. Keep one.")
    if loose and positional:
        flags[positional.name] = Given(flag(positional.name), loose)
    elif loose:
        mistakes.add(f"{loose[0]!r:.60} follows no flag. A setting is written as --name VALUE.")
    return flags


def _with_file(
    path: Path, flags: Mapping[str, Given], kinds: Sequence[type], others: Sequence[type], mistakes: Mistakes
) -> tuple[dict[str, Given], str]:
    """Merges the file's settings with the flags, which override them. Also returns a note on how it was read."""
    settings = settings_of(kinds)
    known = settings_of([*others, *kinds])
    in_file = Mistakes()
    content = read_config(path, in_file)
    report = ""
    is_of_a_run = Settings in (*kinds, *others)
    theirs = trl.only_in_trl(flags, known)
    is_undecided = is_of_a_run and trl.could_be_trls(content)
    markers = trl.only_in_trl(content, known) or (theirs if is_undecided else [])
    if is_of_a_run and markers:
        content = _overridden(content, [flags[name] for name in theirs])
        flags = {name: given for name, given in flags.items() if name not in theirs}
        method = kinds[0] if issubclass(kinds[0], Method) else None
        translation = trl.translate(content, method, flags, settings, in_file)
        from_file = translation.flags
        report = f"{path} comes with TRL's key {markers[0]}, so it is read as TRL reads it, with TRL's defaults.\n"
        report += translation.summary()
    else:
        from_file = as_flags(content, known, in_file)
        if is_undecided:
            report = (
                f"{path} is read with Frictive's defaults. If it was written for TRL, "
                "name the model by --model_name_or_path to get TRL's."
            )
    for message in in_file.messages:
        mistakes.add(f"{path}: {message}")
    if "epochs" in flags:  # the file's max_steps would win over it
        from_file.pop("max_steps", None)
    return {name: given for name, given in from_file.items() if name in settings} | dict(flags), report


def _overridden(content: Mapping[str, Any], flags: Sequence[Given]) -> dict[str, Any]:
    """The content of a TRL file, overridden by the flags that use TRL's names."""
    overrides: dict[str, Any] = {}
    for given in flags:
        switch = str(not given.is_negated)
        overrides[trl.current_name(setting_name(given.flag))] = (
            given.words if len(given.words) > 1 else "".join(given.words) or switch
        )
    return {key: value for key, value in content.items() if trl.current_name(key) not in overrides} | overrides


def _instance(kind: type, values: Mapping[str, Any], unreadable: Collection[str], mistakes: Mistakes) -> Any:
    """Builds the dataclass. To find all mistakes, it is tried again without the settings that each error names."""
    settings = settings_of([kind])
    values = {name: value for name, value in values.items() if name in settings}
    left_out = {name for name in unreadable if name in settings}
    while all(name in values for name, setting in settings.items() if setting.is_required):
        try:
            return kind(**values)
        except UserError as mistake:
            named = {name for name in settings if _is_named_in(str(mistake), name)}
            if not named & left_out:  # otherwise it may only follow from an earlier mistake
                mistakes.add(str(mistake))
            if not named & values.keys():
                break
            left_out |= named & values.keys()
            values = {name: value for name, value in values.items() if name not in named}
    return None


def _is_named_in(message: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w)(?<!\w-){name.replace('_', '[-_ ]')}(?![\w-])", message))
