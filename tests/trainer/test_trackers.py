import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launch
import tiny
from frictive import distributed


def test_metrics_go_to_tensorboard_and_wandb_on_request_only(llama, friction_file, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = {"model": llama, "data": friction_file, "held_out": 0.1, "eval_sample_tokens": 3, "output_dir": "run"}
    launch.main(launch.words("train", "faaf", "--report-to", "tensorboard", "wandb", **flags))
    sample = tiny.read("run/samples.jsonl")[0]
    texts = EventAccumulator("run/tensorboard").Reload().Tensors("samples/1/text_summary")
    assert [text.step for text in texts] == [0, 2]
    assert "\n    <|im_start|>user\n" in texts[0].tensor_proto.string_val[0].decode()
    tables = [json.loads(path.read_text()) for path in Path("run/wandb").glob("offline-run-*/files/media/table/*")]
    assert [0, sample["prompt"], sample["completion"]] in [table["data"][0] for table in tables]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(launch.curve("run"))
    assert b"margin_conditioned" in next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()
    quiet = launch.train(output_dir="quiet", model=llama, data=friction_file)
    assert not {"tensorboard", "wandb"} & {path.name for path in quiet.iterdir()}


def test_a_bf16_run_reports_its_noise_speed_and_memory(llama, friction_file, capsys):
    run = launch.train(model=llama, data=friction_file, precision="bf16", beta=4, max_tokens=1)
    first, second = tiny.read(run / "metrics.jsonl")
    assert "a margin of 0.25" in capsys.readouterr().out
    # The loss is the mean of (1 - β·margin)².
    assert first["loss"] == pytest.approx(1 - 8 * first["margin"] + 16 * first["margin_noise"] ** 2, abs=1e-5)
    assert "margin_noise" not in second
    assert second["tokens_per_second"] == second["tokens_flat"] / second["seconds"]
    assert second["share_of_peak_flops"] > 0
    assert first["peak_memory_bytes"] <= second["peak_memory_bytes"] <= distributed.peak_bytes()
