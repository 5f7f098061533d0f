import shutil
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCard

import frictive
import launch
import tiny
from frictive.data.reading.sources import read_rows
from frictive.evaluation import dialogues
from frictive.evaluation.overlap import TrainingRows
from frictive.methods import DPO


@dataclass(frozen=True)
class Keyed(DPO):
    login: str = ""


def test_the_card_has_the_data_settings_and_results_but_no_path_secret_or_markup(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "private-folder" / "base")
    data = tiny.write(tmp_path / "private-folder" / "a|<b>[c](d).jsonl", tiny.friction_rows(4))
    flags = {"lora_r": 2, "held_out": 0.25, "eval_samples": 0, "max_steps": 1}
    run = frictive.train(Keyed(beta=0.3, login="a-secret"), model=model, data=(data, 2), **flags)
    text = (run.model_dir / "README.md").read_text()
    assert "private-folder" not in text and str(Path.cwd()) not in text and "a-secret" not in text
    assert ModelCard(text).data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["frictive", "keyed"],
    }
    assert "a LoRA adapter for base, trained with keyed" in text
    assert r"| a\|\<b>\[c](d) | 2 | 3 | 6 | 1 |" in text
    assert "| beta | 0.3 |" in text and "| loss | sigmoid |" in text
    assert f"| loss | 0.6931 | {run.metrics[-1]['eval_loss']:.4g} |" in text

    launch.main(["export", str(run.output_dir), "--output", "merged"])
    merged = ModelCard.load("merged/README.md")
    assert merged.data.library_name == "transformers" and "a fine-tuned version of base" in merged.text
    assert merged.text.partition("## Data")[2] == text.partition("## Data")[2]

    rows = TrainingRows(dialogues.COLUMNS, dialogues.dialogue)
    chats = list(map(dialogues.dialogue, read_rows(data, ())))
    assert rows.overlap(chats, {"ours": str(run.model_dir)}, None).counts == {"ours": 3}  # one was held out
