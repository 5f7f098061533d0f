import json
from pathlib import Path

import datasets
import pytest

from frictive.data.reading.sources import read_rows
from frictive.errors import UserError

COLUMNS = {"prompt", "chosen", "rejected"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Runs in an empty folder, with the real `load_dataset` looking for org/name under hub/."""
    monkeypatch.chdir(tmp_path)
    load = datasets.load_dataset

    def load_locally(name, config, split):
        if not (tmp_path / "hub" / name).is_dir():
            raise ConnectionError("unreachable")
        return load(str(tmp_path / "hub" / name), config, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def write(folder, *names):
    """Files of one row, whose prompt is the file's name."""
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"prompt": name}))


def prompts(source, split="train"):
    return [row.fields["prompt"] for row in read_rows(source, COLUMNS, split=split)]


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_without_splits_is_read_whole_and_in_order(split):
    write("d", "latest.jsonl", "a.json", "b/device.jsonl", ".hidden.jsonl", ".git/a.json", "README.txt", "LICENSE")
    assert prompts("d", split) == ["a.json", "b/device.jsonl", "latest.jsonl"]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (["train.jsonl"], ["eval.jsonl"]),
        (["data/train-00000-of-00002.json", "data/train-00001-of-00002.json"], ["data/test-00000-of-00001.json"]),
        (["train/a.jsonl", "train/b.jsonl"], ["validation/a.jsonl"]),
        (["dpo_Training.jsonl"], ["dpoDevset2.jsonl"]),
    ],
)
def test_held_out_files_stay_out_of_training(train, held_out):
    write("d", *train, *held_out, "raw/dialogue")
    assert prompts("d") == train
    assert prompts("d", "test") == held_out


@pytest.mark.parametrize(
    ("names", "split", "unclear"),
    [
        (["january.jsonl", "february.jsonl", "march_train.jsonl"], "train", "february.jsonl, january.jsonl"),
        (["train/a.jsonl", "more/b.csv"], "train", "more/b.csv"),
        (["train.jsonl", "test.jsonl", "april.parquet"], "test", "april.parquet"),
        (["train.jsonl", "train_extra-00000-of-00001.json"], "train", "train_extra-00000-of-00001.json"),
    ],
)
def test_files_that_may_belong_to_a_split_are_named_until_the_user_picks_it(names, split, unclear, capsys):
    write("d", *names)
    with pytest.raises(UserError, match=f"not clear whether it includes {unclear}. Pass d:{split} "):
        prompts("d", split)
    assert len(prompts(f"d:{split}")) == 1
    assert unclear in capsys.readouterr().err


def test_data_is_read_though_its_name_starts_as_a_document_does_and_documents_are_listed(capsys):
    data = ["__old.jsonl", "license_questions.jsonl", "licenses/a.jsonl", "readme_pairs.json"]
    write("d", *data, "LICENSE-MIT", "notes.md")
    assert prompts("d") == data
    assert "not read, as documents or code: LICENSE-MIT, notes.md" in capsys.readouterr().err


def test_several_sources_of_any_form_are_read_in_turn():
    write("d", "train.jsonl", "dev.jsonl")
    write("hub/org/name", "train.jsonl")
    Path("a.csv").write_text("Prompt;Chosen\nfrom a table;x\n")
    assert prompts(("a.csv", "d:dev", "org/name")) == ["from a table", "dev.jsonl", "train.jsonl"]


def test_a_mistyped_source_is_found_before_any_row_is_read():
    write(".", "a.jsonl")
    with pytest.raises(UserError, match=r"b\.jsonl: no such file"):
        next(read_rows(("a.jsonl", "b.jsonl"), COLUMNS))


@pytest.mark.parametrize("sources", [("a.jsonl", "b.jsonl"), ("b.jsonl", "a.jsonl")])
def test_a_rename_applies_to_the_sources_that_have_its_column_and_one_must(sources):
    write(".", "a.jsonl")
    Path("b.jsonl").write_text('{"question": "b.jsonl"}')
    assert tuple(row.fields["prompt"] for row in read_rows(sources, COLUMNS, {"prompt": "question"})) == sources
    with pytest.raises(UserError, match="there is no column 'query'"):
        list(read_rows(sources, COLUMNS, {"prompt": "query"}))


def test_a_named_split_overrides_the_default():
    write("d", "train1.jsonl", "train2.jsonl", "train3.jsonl", "test.jsonl", "dev.jsonl")
    assert prompts("d", "test") == ["test.jsonl"]
    assert prompts("d:dev") == ["dev.jsonl"]
    assert prompts("d:train[1:2]", "test") == ["train2.jsonl"]


def test_shards_keep_their_exact_split_name():
    write("d", "train_prefs-00000-of-00001.json", "train_sft-00000-of-00001.json")
    assert prompts("d:train_prefs") == ["train_prefs-00000-of-00001.json"]
    with pytest.raises(UserError, match="The splits are: train_prefs, train_sft"):
        prompts("d")


@pytest.mark.parametrize(
    ("names", "source", "split", "message"),
    [
        (["train.jsonl"], "d", "test", "no 'test' split. The splits are: train"),
        (["a.jsonl", "test.jsonl"], "d", "train", "no 'train' split"),
        (["train.jsonl", "dev.jsonl"], "d:test", "test", "no 'test' split"),
        (["a.jsonl"], "d:test", "train", "no 'test' split"),
        (["train/eval.jsonl"], "d", "train", "both train and eval"),
        (["a.jsonl", "b.xlsx"], "d", "train", "b.xlsx: unknown extension"),
        (["README.md"], "d", "train", "no data files"),
        (["a.jsonl"], "d/a.jsonl:test", "train", "a file takes no split"),
        (["train.jsonl"], "d:train[:5%]", "train", "a folder's split is written as"),
        (["train.jsonl"], "d:train[5:]", "train", "no rows"),
        (["state.json", "dataset_info.json"], "d", "train", "cannot be read as a saved data set"),
    ],
)
def test_a_folder_that_does_not_hold_what_is_asked_is_refused(names, source, split, message):
    write("d", *names)
    with pytest.raises(UserError, match=message):
        prompts(source, split)


def test_a_file_is_read_whatever_its_name_says():
    write(".", "test 12:30.jsonl")
    assert prompts("test 12:30.jsonl") == ["test 12:30.jsonl"]


@pytest.mark.parametrize("source", ["trian.jsonl", "dta/train.jsonl", "d/trian", "./a/b", "a/b/c", "d2:test", ""])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(source):
    write("d", "train.jsonl")
    with pytest.raises(UserError, match=r"no such file or folder\.$"):
        prompts(source)


def test_an_unreadable_file_is_reported():
    write("d", "a.jsonl")
    Path("d/b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"b\.jsonl: cannot be read"):
        prompts("d")


def test_saved_data_sets_are_read():
    splits = {name: datasets.Dataset.from_dict({"Prompt": [name]}) for name in ("train", "validation", "extra")}
    datasets.DatasetDict(splits).save_to_disk("all")
    splits["extra"].with_format("numpy").save_to_disk("one")
    assert prompts("all") == ["train"]
    assert prompts("all", "test") == ["validation"]
    assert prompts("all:extra") == prompts("one") == prompts("one", "test") == ["extra"]


def test_a_hub_id_takes_a_split_and_a_slice():
    write("hub/org/pairs-v0.1", "train-1.jsonl", "train-2.jsonl", "validation.jsonl")
    assert prompts("org/pairs-v0.1") == ["train-1.jsonl", "train-2.jsonl"]
    assert prompts("org/pairs-v0.1:train[:1]") == ["train-1.jsonl"]
    assert prompts("org/pairs-v0.1", "test") == prompts("org/pairs-v0.1:validation") == ["validation.jsonl"]


def test_a_hub_id_takes_a_config():
    write("hub/org/name", "en.jsonl", "de.jsonl")
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("en", "de")]
    Path("hub/org/name/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert prompts("org/name:de:train") == prompts("org/name:de:") == ["de.jsonl"]


def test_a_hub_id_never_falls_back_to_its_training_rows():
    write("hub/org/name", "train.jsonl")
    with pytest.raises(UserError, match="no 'test' split"):
        prompts("org/name", "test")


def test_a_failed_hub_lookup_gives_its_cause():
    with pytest.raises(UserError, match=r"no such file or folder, and .* Hub failed: unreachable"):
        prompts("org/name")


def test_renames_find_the_header_and_replace_our_columns():
    Path("a.csv").write_text("Round 2\nThe Question;Best;chosen\nq;b;no\n")
    [row] = read_rows("a.csv", COLUMNS, {"prompt": "the question", "chosen": "BEST"})
    assert row.fields == {"prompt": "q", "chosen": "b"}


def test_renames_may_swap_columns_or_name_one_that_starts_null():
    Path("a.jsonl").write_text('{"chosen": "a", "rejected": "b", "q": null, "prompt": "no"}')
    [row] = read_rows("a.jsonl", COLUMNS, {"chosen": "rejected", "rejected": "chosen", "prompt": "q"})
    assert row.fields == {"chosen": "b", "rejected": "a", "prompt": None}


def test_renaming_a_missing_column_lists_those_there_are():
    write(".", "a.jsonl")
    with pytest.raises(UserError, match=r"line 1: there is no column 'best'\. The columns are: prompt"):
        list(read_rows("a.jsonl", COLUMNS, {"chosen": "best"}))
