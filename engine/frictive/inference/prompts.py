"""The prompts of a judge or a teacher, which a user can print and replace."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import yaml

from frictive.errors import UserError
from frictive.options import Checked

PLACEHOLDER = re.compile(r"\{(\w+)\}")
OPTIONAL = {"task", "angle"}  # these are filled with Frictive's own text, so a replacement may omit them
HEADER = """\
# Edit any of these prompts, and pass the file as --prompt-file. A prompt that you delete keeps its default.
# Keep each {placeholder}. If the answer must be Yes or No, a score or a remark, a sentence that says so is appended.
"""


@dataclass(frozen=True)
class Prompts:
    defaults: Mapping[str, str]
    replaced: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, defaults: Mapping[str, str], path: Path | None) -> "Prompts":
        given = _read_texts(path) if path else {}
        for name, template in given.items():
            if name not in defaults:
                raise UserError(f"--prompt-file {path}: there is no prompt {name!r}. These are: {', '.join(defaults)}.")
            ours, theirs = (set(PLACEHOLDER.findall(text)) for text in (defaults[name], template))
            if unknown := theirs - ours:
                known = ", ".join(f"{{{placeholder}}}" for placeholder in sorted(ours)) or "none"
                raise UserError(f"--prompt-file {path}: {name} has no placeholder {{{min(unknown)}}}. It has {known}.")
            if missing := ours - theirs - OPTIONAL:
                raise UserError(f"--prompt-file {path}: {name} must keep the placeholder {{{min(missing)}}}.")
        return cls(defaults, {name: template for name, template in given.items() if template != defaults[name]})

    def fill(self, name: str, /, **parts: str) -> str:
        """Fills all placeholders in one pass, so that braces in a user's or a model's text are left alone."""
        return PLACEHOLDER.sub(lambda found: parts[found[1]], self.replaced.get(name, self.defaults[name]))

    def as_yaml(self) -> str:
        blocks = {**self.defaults, **self.replaced}.items()
        return HEADER + "".join(f"\n{name}: |-\n{re.sub('(?m)^(?=.)', '  ', text)}\n" for name, text in blocks)


@dataclass(frozen=True, kw_only=True)
class Prompted(Checked):
    """The flags of a command that has prompts."""

    prompt_file: Path | None = None
    """A YAML file of prompts that replace the built-in ones."""
    print_prompts: bool = False
    """Print the prompts as YAML that --prompt-file reads, and exit. No other flag is needed."""

    PROMPTS: ClassVar[Mapping[str, str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.print_prompts:  # on the command line, it ends the command before this
            raise UserError("--print-prompts is for the command line, and not for --config.")
        self.prompts  # noqa: B018, to refuse a wrong file early

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts.read(self.PROMPTS, self.prompt_file)


def _read_texts(path: Path) -> dict[str, str]:
    try:
        document = yaml.compose(path.read_bytes(), yaml.BaseLoader)  # as nodes, which keep a name that comes twice
    except OSError as error:
        raise UserError(f"--prompt-file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--prompt-file {path} is not YAML: {error}") from None
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"--prompt-file {path} must give each prompt under its name, as --print-prompts shows.")
    texts: dict[str, str] = {}
    for key, node in document.value:
        if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
            raise UserError(f"--prompt-file {path}: {key.value} must be text. Write `|-` after the colon.")
        if (name := str(key.value)) in texts:
            raise UserError(f"--prompt-file {path}: {name} is given twice. Keep one.")
        texts[name] = node.value.strip()
    return texts
