"""Hashes of what decides a run's result without being a setting: its tokens, its tokenizers and the user's code.

They are kept apart from the run's identity, which names its default folder. A change is therefore refused, where it
would otherwise start a new run in another folder without a word.
"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import xxhash

from frictive.models.source import Source
from frictive.user_code.content_hash import content_digests
from frictive.user_code.imports import is_local
from frictive.user_code.plugins import code_digests

Digests = dict[str, dict[str, str]]  # by part of the run, such as "the method", and then by file
METHOD = "the method"
ENVIRONMENT = "the tools or the environment"
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*", "generation_config.json"),
)


def reward_part(name: str) -> str:
    return f"the reward {name}"


def tokenizer_digests(source: Source) -> dict[str, str]:
    """Hashes of a local model's tokenizer files. A Hub model needs none, since its commit covers them."""
    folders = {"": source.base, "the adapter's ": source.adapter}
    return {
        f"{whose}{path.relative_to(folder)}": xxhash.xxh3_128_hexdigest(path.read_bytes())
        for whose, folder in folders.items()
        if folder and Path(folder).is_dir()
        for pattern in TOKENIZER_FILES
        for path in filter(Path.is_file, sorted(Path(folder).glob(pattern)))
    }


def method_digests(method: object) -> dict[str, str]:
    """Hashes of the code of a user's own method. A built-in method has none."""
    digests: dict[str, str] = {}
    for kind in type(method).__mro__:
        module = sys.modules.get(kind.__module__)
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:  # its file, if any, holds much else
            digests = {kind.__name__: content_digests(kind)["its code or state"]} | digests
        elif module and (file := getattr(module, "__file__", None)) and is_local(Path(file).resolve()):
            digests = code_digests(module) | digests
    return digests


def changes(before: Digests, now: Digests, excused: Collection[str]) -> list[str]:
    """Names each part that differs, with its files. Edits to an `excused` part's files are not counted."""

    def edits(part: str) -> set[tuple[str, str | None, str | None]]:
        old, new = before.get(part, {}), now.get(part, {})
        return {(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}

    allowed = set().union(*map(edits, excused))
    changed: Mapping[str, list[str]] = {part: sorted(edit[0] for edit in edits(part) - allowed) for part in before}
    return [f"{part} ({', '.join(names)})" for part, names in changed.items() if names]
