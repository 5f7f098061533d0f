"""What a `--data` argument names: a file, a folder, a saved `datasets` folder or a Hub id."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from frictive.data.files import EXTENSION, Record, read_file
from frictive.data.row import Row
from frictive.data.tables import MAX_ROW_SIZE, TOO_LARGE, column_name, column_names
from frictive.errors import UserError

HELD_OUT = ("test", "validation", "valid", "val", "eval", "evaluation", "dev", "heldout", "holdout")
_SPLIT_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|set|data)?(?![a-z])")
_NOT_DATA = re.compile(r"\..*|__.*|~\$.*|(readme|licen[sc]e).*|dataset_(infos?|dict)\.json|.*\.(md|py)", re.IGNORECASE)


def read_rows(
    source: str, columns: Collection[str], renames: Mapping[str, str] = {}, split: str = "train"
) -> Iterator[Row]:
    """The rows of `source`, read as they are asked for.

    `columns` are the names by which a table's header is found, `renames` maps our names to the user's, and `split`
    applies unless the source names its own.
    """
    return as_rows(partial(_read_source, source, default=split), columns, renames)


def as_rows(
    read: Callable[[Collection[str]], Iterable[Record]], columns: Collection[str], renames: Mapping[str, str]
) -> Iterator[Row]:
    """The records that `read(columns)` gives, under our names."""
    renames = {column_name(ours): column_name(theirs) for ours, theirs in renames.items()}
    if unknown := sorted(renames.keys() - set(columns)):
        nearest = "".join(f" Did you mean {name}?" for name in get_close_matches(unknown[0], columns, 1))
        raise UserError(f"--columns takes OURS=YOURS, and {unknown[0]!r} is not a column that is read.{nearest}")
    keys: list[str] = []
    names: list[str] = []
    is_first = True
    for where, record in read({*columns, *renames.values()}):
        if list(record) != keys:
            keys = list(record)
            names = column_names(where, keys)
        fields = dict(zip(names, record.values(), strict=True))
        if is_first and (missing := [name for name in renames.values() if name not in fields]):
            raise UserError(f"{where}: there is no column {missing[0]!r}. The columns are: {', '.join(names)}.")
        is_first = False
        if renames:
            others = {name: value for name, value in fields.items() if name not in renames.values()}
            fields = others | {ours: fields.get(theirs) for ours, theirs in renames.items()}
        yield Row(where, fields)


def _read_source(source: str, columns: Collection[str], default: str) -> Iterator[Record]:
    try:
        # A colon inside brackets belongs to a slice.
        name, *options = [source] if Path(source).exists() else re.split(r":(?![^\[]*\])", source)
        path = Path(name).expanduser()
        if name and path.is_dir() and len(options) <= 1:
            return _read_folder(path, columns, "".join(options), default)
        if name and path.exists():
            if options:
                raise UserError(f"{source}: a file takes no split, and a folder takes only one, as in FOLDER:test.")
            return _filled(name, read_file(path, columns))
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not EXTENSION.search(name) and not path.parent.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: an unknown ~user
        raise UserError(f"{source}: cannot be read ({error}).") from error
    if not is_hub_id or len(options) > 2:
        raise UserError(f"{source}: no such file or folder.")
    return _filled(source, _read_hub(name, options, default))


def _filled(name: str, records: Iterable[Record]) -> Iterator[Record]:
    """The records that hold a value, of which there must be one."""
    is_empty = True
    for where, record in records:
        if any(value is not None for value in record.values()):
            is_empty = False
            yield where, record
    if is_empty:
        raise UserError(f"{name}: there are no rows in it.")


def _pick_split(source: str, splits: Collection[str], named: str, default: str) -> str:
    wanted = [named] if named else [default] if default == "train" else [default, *HELD_OUT]
    for split in wanted:
        if split in splits:
            return split
    raise UserError(
        f"{source}: there is no {wanted[0]!r} split. The splits are: {', '.join(sorted(splits))}. "
        f"Name one as {source}:SPLIT."
    )


def _read_folder(folder: Path, columns: Collection[str], option: str, default: str) -> Iterator[Record]:
    parsed = re.fullmatch(r"([\w.]*)(?:\[(\d{0,18}):(\d{0,18})\])?", option)
    if not parsed:
        raise UserError(f"{folder}:{option}: a folder's split is written as train, train[:100] or train[100:200].")
    named, start, stop = parsed.groups()
    is_dataset_dict = (folder / "dataset_dict.json").exists()
    splits: dict[str, list[Path]] = {}
    for path in walk(folder):
        splits.setdefault(path.name if is_dataset_dict else _split_of(folder, path), []).append(path)
    paths = splits.pop("", [])
    if splits:
        paths = splits[_pick_split(str(folder), splits, named, default)]
    elif not paths:
        raise UserError(f"{folder}: there are no data files in this folder.")
    elif named not in ("", "train"):
        raise UserError(f"{folder}: there is no {named!r} split, as no file here is named after a split.")
    parts = (_filled(str(path), _read_saved(path) if path.is_dir() else read_file(path, columns)) for path in paths)
    records = islice(chain.from_iterable(parts), int(start or 0), int(stop) if stop else None)
    return _filled(f"{folder}:{option}", records) if start or stop else records


def walk(path: Path) -> Iterator[Path]:
    """The files and saved data sets under `path`, in order."""
    if not path.is_dir() or ((path / "state.json").exists() and (path / "dataset_info.json").exists()):
        yield path
        return
    for child in sorted(path.iterdir()):
        if not _NOT_DATA.fullmatch(child.name):
            yield from walk(child)


def _split_of(folder: Path, path: Path) -> str:
    """The split that a file or its subfolders are named after, or ""."""
    words = _SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(path.relative_to(folder))).lower())
    if "train" in words and len(set(words)) > 1:
        raise UserError(f"{path}: the name says both {' and '.join(words)}. Rename it, or pass one file.")
    # The Hub's shards carry the exact name, which keeps train_prefs apart from train_sft.
    shard = re.match(r"(\w+)-\d{5}-of-\d{5}", path.name.lower())
    return shard[1] if shard and _SPLIT_WORD.search(shard[1]) else words[-1] if words else ""


def _read_saved(path: Path) -> Iterator[Record]:
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(path))
    except Exception as error:  # `datasets` has no common base for its errors
        raise UserError(f"{path}: cannot be read as a saved data set ({error}).") from error
    return _read_dataset(str(path), dataset)


def _read_hub(name: str, options: list[str], default: str) -> Iterator[Record]:
    from datasets import load_dataset

    config, split = ["", "", *options][-2:]
    try:
        dataset = load_dataset(name, config or None, split=split or None)
    except Exception as error:
        raise UserError(f"{name}: no such file or folder, and loading it from the Hub failed: {error}") from error
    if not split:
        split = _pick_split(f"{name}:{config}" if config else name, dataset, "", default)
        dataset = dataset[split]
    return _read_dataset(f"{name}:{split}", dataset)


def _read_dataset(name: str, dataset: Any) -> Iterator[Record]:
    try:
        for number, record in enumerate(dataset.with_format(None), 1):
            if len(str(record)) > MAX_ROW_SIZE:
                raise UserError(f"{name}, row {number}: {TOO_LARGE}.")
            yield f"{name}, row {number}", record
    except (OSError, ValueError, ImportError) as error:  # ImportError: a column of images or sound
        raise UserError(f"{name}: cannot be read ({error}).") from error
