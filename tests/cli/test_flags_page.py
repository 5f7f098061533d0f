"""docs/flags.md is generated from the settings."""

import re

import pytest

import launch
from frictive.api.registry import BUILDS, EVALUATIONS, METHODS
from frictive.cli import COMMANDS, flags_page

PAGE = (launch.ROOT / "docs/flags.md").read_text()
KINDS = {"train": METHODS.keys() - {"fpo"}, "build": BUILDS, "eval": EVALUATIONS}
TITLES = [f"{command} {kind}" for command, kinds in KINDS.items() for kind in sorted(kinds)]
TITLES += [f"frictive {command}" for command in COMMANDS if command not in (*KINDS, "inspect")]


def test_the_page_is_up_to_date():
    is_current = flags_page.page() == PAGE
    assert is_current, f"docs/flags.md differs from the settings. Run: {flags_page.REGENERATE}"


def section(title):
    return re.search(rf"^##+ {title}\n(.*?)(?=^###? |\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize("title", TITLES)
def test_a_section_and_those_that_it_links_to_have_the_flags_of_help(title, capsys):
    with pytest.raises(SystemExit):
        launch.main([*title.removeprefix("frictive ").split(), "--help"])
    in_help = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    linked = re.findall(r"\[([\w ]+)\]\(#", section(title))
    on_page = re.findall(r"^\| `(--[\w-]+)", "".join(map(section, [title, *linked])), re.MULTILINE)
    assert {*on_page, "--config"} == in_help
