"""One command or call mixes two files, holds rows out, trains with QLoRA, keeps the best step and writes a card."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import frictive
import launch
import tiny

pytestmark = pytest.mark.slow
SETTINGS = {"held_out": 0.05, "quantize": "nf4", "lora_r": 2, "keep_best": "loss", "max_steps": 2}
SETTINGS |= {"batch_size": 4, "learning_rate": 0.01, "save_every": 1, "eval_sample_tokens": 2}


def test_a_command_and_a_call_give_the_same_best_adapter_and_card():
    model = tiny.save("base", tiny.model(hidden_size=64, intermediate_size=64, head_dim=16))
    tiny.write("pairs.jsonl", [{"prompt": f"Card {n} is", "chosen": " odd", "rejected": " even"} for n in range(20)])
    chats = [
        {"prompt": [{"role": "user", "content": f"Turn {n}?"}], "chosen": "Why?", "rejected": "No."} for n in range(40)
    ]
    tiny.write("chats.jsonl", chats)
    data = ["--data", "pairs.jsonl", "chats.jsonl=0.5"]
    launch.main(launch.words("train", "dpo", *data, model=model, output_dir="command", **SETTINGS))
    run = frictive.train("dpo", model=model, data=["pairs.jsonl", ("chats.jsonl", 0.5)], output_dir="call", **SETTINGS)

    losses = launch.curve("command", "eval_loss")
    assert losses == [line["eval_loss"] for line in run.metrics if "eval_loss" in line] and len(losses) == 3
    best = losses.index(min(losses))
    assert best > 0 and len(tiny.read("command/samples.jsonl")) == 6
    expected = load_file(f"command/checkpoints/step-{best}/model/adapter_model.safetensors")
    for folder in (Path("command/model"), run.model_dir):
        saved = load_file(folder / "adapter_model.safetensors")
        assert saved.keys() == expected.keys() and all(saved[name].equal(expected[name]) for name in saved)
        card = (folder / "README.md").read_text()
        assert "| pairs | 1 | 19 | 19 | 1 |\n| chats | 0.5 | 38 | 19 | 2 |" in card
        assert "| quantize | nf4 |" in card and f"weights of step {best}" in card and "| loss/chats |" in card
