"""Which files of a folder are data, and which split each belongs to."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from frictive.console import console
from frictive.data.reading.files import EXTENSION
from frictive.errors import UserError

HELD_OUT = ("test", "validation", "valid", "val", "eval", "evaluation", "dev", "heldout", "holdout")
_SPLIT_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|set|data)?(?![a-z])")
_HOUSEKEEPING = re.compile(r"\..*|__pycache__|__MACOSX|~\$.*|dataset_(infos?|dict)\.json|README\.md")
_DOCUMENT = re.compile(r"(readme|licen[sc]e|__).*|.*\.(md|py)", re.IGNORECASE)


def data_files(path: Path) -> list[Path]:
    """All the files and saved data sets under `path`, in order."""
    paths = list(_walk(path))
    documents = [found for found in paths if found != path and _is_document(found)]
    _say_unread(path, documents, "as documents or code")
    return [found for found in paths if found == path or not _is_document(found)]


def split_files(folder: Path, named: str, default: str) -> list[Path]:
    """The files of the split that the user `named` or, if that is "", of the `default` one."""
    paths = data_files(folder)
    if not paths:
        raise UserError(f"{folder}: there are no data files in this folder.")
    is_dataset_dict = (folder / "dataset_dict.json").exists()
    split_of = {
        path: path.name if is_dataset_dict and path.is_dir() else _split_in_name(folder, path) for path in paths
    }
    splits = set(split_of.values()) - {""}
    if not splits:
        if named not in ("", "train"):
            raise UserError(f"{folder}: there is no {named!r} split, as no file here is named after a split.")
        return paths
    split = pick_split(str(folder), splits, named, default)
    chosen = [path for path in paths if split_of[path] == split]
    unclear = [path for path in paths if _may_belong(path, split_of[path], split)]
    if unclear and not named:
        raise UserError(
            f"{folder}: the {split!r} split is {_listed(folder, chosen)}, and it is not clear whether it includes "
            f"{_listed(folder, unclear)}. Pass {folder}:{split} to read that split alone, or list the files to read."
        )
    _say_unread(folder, [path for path in paths if split_of[path] != split], f"as outside the {split!r} split")
    return chosen


def pick_split(source: str, splits: Collection[str], named: str, default: str) -> str:
    wanted = [named] if named else [default] if default == "train" else [default, *HELD_OUT]
    for split in wanted:
        if split in splits:
            return split
    raise UserError(
        f"{source}: there is no {wanted[0]!r} split. The splits are: {', '.join(sorted(splits))}. "
        f"Name one as {source}:SPLIT."
    )


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir() or ((path / "state.json").exists() and (path / "dataset_info.json").exists()):
        yield path
        return
    for child in sorted(path.iterdir()):
        if not _HOUSEKEEPING.fullmatch(child.name):
            yield from _walk(child)


def _holds_rows(path: Path) -> bool:
    return bool(EXTENSION.search(path.name)) or path.is_dir()


def _is_document(path: Path) -> bool:
    return bool(_DOCUMENT.fullmatch(path.name)) and not _holds_rows(path)


def _split_in_name(folder: Path, path: Path) -> str:
    """The split that a file or its subfolders are named after, or ""."""
    words = _SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(path.relative_to(folder))).lower())
    if "train" in words and len(set(words)) > 1:
        raise UserError(f"{path}: the name says both {' and '.join(words)}. Rename it, or pass one file.")
    # The Hub's shards carry the exact name, which keeps train_prefs apart from train_sft.
    shard = re.match(r"(\w+)-\d{5}-of-\d{5}", path.name.lower())
    return shard[1] if shard and _SPLIT_WORD.search(shard[1]) else words[-1] if words else ""


def _may_belong(path: Path, own_split: str, split: str) -> bool:
    """Whether a file outside `split` could be meant as part of it: it names no split, or one such as train_extra."""
    return _holds_rows(path) and own_split != split and (not own_split or split in _SPLIT_WORD.findall(own_split))


def _listed(folder: Path, paths: Sequence[Path]) -> str:
    names = ", ".join(str(path.relative_to(folder)) for path in paths[:5])
    return names if len(paths) <= 5 else f"{names} and {len(paths) - 5} more"


def _say_unread(folder: Path, paths: Sequence[Path], why: str) -> None:
    if paths and not console.quiet:
        print(f"{folder}: not read, {why}: {_listed(folder, paths)}", file=sys.stderr)
