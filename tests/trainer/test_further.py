import json
import resource
from pathlib import Path

import pytest

import frictive
import launch
import tiny
from frictive import UserError

pytestmark = pytest.mark.slow
ROWS = [{"prompt": f"Card {n} is", "chosen": " odd", "rejected": " even"} for n in range(4)]
FLAGS = {"data": ROWS, "batch_size": 2, "learning_rate": 1e-3, "save_last": True}


def saved(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_at_a_constant_rate_a_run_that_trains_further_is_the_longer_run_and_keeps_its_earlier_model(llama):
    flags = {"model": llama, **FLAGS, "lr_schedule": "constant"}
    first = frictive.train("dpo", **flags, epochs=1, output_dir="run")
    earlier = saved(first.model_dir)
    further = frictive.train("dpo", **flags, epochs=2, output_dir="run")
    assert further.metrics[:2] == first.metrics and saved("run/model-of-2-steps") == earlier
    assert saved(further.model_dir) == saved(frictive.train("dpo", **flags, epochs=2).model_dir) != earlier
    with pytest.raises(UserError, match=r"epochs was 2.0, now 1.0\), which has done 4 steps"):
        frictive.train("dpo", **flags, epochs=1, output_dir="run")


@pytest.mark.parametrize("from_file", [False, True])
def test_the_further_steps_take_the_rates_of_the_longer_runs_schedule(llama, from_file):
    flags = {"model": llama, **FLAGS}
    if from_file:
        parameters = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        Path("ds.json").write_text(json.dumps({"scheduler": {"type": "WarmupDecayLR", "params": parameters}}))
        flags["ds"] = "ds.json"
    for steps in (4, 6):
        frictive.train("sft", **flags, max_steps=steps, output_dir="run")
    frictive.train("sft", **flags, max_steps=6, output_dir="long")
    assert launch.curve("run", "learning_rate")[4:] == launch.curve("long", "learning_rate")[4:]


def test_a_short_run_of_all_weights_has_no_last_checkpoint_and_is_left_as_it_is(llama):
    frictive.train("sft", model=llama, data=ROWS, output_dir="run")
    assert not Path("run/checkpoints").exists()
    with pytest.raises(UserError, match="pass --model run/model and another --output-dir"):
        frictive.train("sft", model=llama, data=ROWS, epochs=2, output_dir="run")
    assert launch.record("run")["finished"] and len(tiny.read("run/metrics.jsonl")) == 1


@pytest.mark.parametrize(
    ("flags", "steps"),
    [(["--lora-r=2"], [3]), (["--lora-r=2", "--no-save-last"], []), (["--save-every=2"], [2, 3])],
)
def test_the_last_checkpoint_is_saved_where_it_is_small_or_follows_another(llama, flags, steps):
    data = tiny.write("rows.jsonl", ROWS)
    launch.main(launch.words("train", "sft", *flags, model=llama, data=data, max_steps=3, output_dir="run"))
    assert sorted(path.name for path in Path("run").glob("checkpoints/*")) == [f"step-{step}" for step in steps]


def test_a_full_disk_or_a_kill_at_the_last_checkpoint_leaves_a_finished_run(llama, capsys, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # room for the model, but not for the state
    try:
        run = frictive.train("sft", model=llama, **FLAGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.finished and "cannot train further" in capsys.readouterr().out
    assert not list(run.output_dir.glob("checkpoints/*"))

    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("frictive.trainer.storage.state_files.serialize", killed)
        frictive.train("sft", model=llama, **FLAGS, output_dir="killed")
    assert launch.record("killed")["finished"] and saved("killed/model") == saved(run.model_dir)
    [draft] = Path("killed/checkpoints").iterdir()
    frictive.train("sft", model=llama, **FLAGS, output_dir="killed")
    assert not draft.exists()
