import json
from pathlib import Path

import pytest

import frictive
import launch
import tiny
from frictive import UserError

pytestmark = pytest.mark.slow
ROWS = [{"prompt": f"Card {n} is", "chosen": " odd", "rejected": " even"} for n in range(4)]
FLAGS = {"data": ROWS, "batch_size": 2, "learning_rate": 1e-3}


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


def test_a_run_without_its_last_checkpoint_is_left_as_it_is(llama):
    frictive.train("sft", model=llama, **FLAGS, save_last=False, output_dir="run")
    with pytest.raises(UserError, match="pass --model run/model and another --output-dir"):
        frictive.train("sft", model=llama, **FLAGS, epochs=2, output_dir="run")
    assert launch.record("run")["finished"] and len(tiny.read("run/metrics.jsonl")) == 2
