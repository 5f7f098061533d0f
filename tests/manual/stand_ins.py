"""Tiny models, small files and a scripted teacher, under the names that the manual uses."""

import json
import re
import shutil
from pathlib import Path

import tiny
from frictive.data import samples
from manual import pages

MODELS = ("M", "MODEL", "BASE", "TEACHER", "JUDGE")
HUB_MODEL = re.compile(r"\b(?:HuggingFaceTB|Qwen|meta-llama|google)/[\w.-]*\w")
COMMIT = "0" * 40
RUNS = {"runs/RUN": "faaf", "runs/REWARD": "reward"}


def fill_hub_cache(cache, model):
    """Makes each Hub id in the manual and the presets name this model."""
    sources = [*pages.PAGES, *pages.ROOT.glob("recipes/presets/*.yaml")]
    names = {name for source in sources for name in HUB_MODEL.findall((pages.ROOT / source).read_text())}
    for name in names | {tiny.SMOLLM}:
        repository = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(model, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)


def fill_folder(page_text, model):
    """Makes the current folder look like a checkout that also holds a reader's own models and data."""
    for name in ("recipes", "examples", "bench"):
        shutil.copytree(pages.ROOT / name, name)
    shutil.copytree(Path(samples.TRAIN).parent, "engine/frictive/data/samples")
    for path in pages.ROOT.glob("zero3*.json"):
        shutil.copy(path, ".")
    for name in MODELS:
        Path(name).symlink_to(model)
    for name, rows in _rows().items():
        if not re.search(rf"""output[ =]["']?{re.escape(name)}""", page_text):
            tiny.write(name, rows)
    for folder in ("talks", "finqa"):
        Path(folder).mkdir()
    Path("finqa/dev.json").write_text(json.dumps(json.loads(Path(samples.REPORTS).read_text())[:16]))
    for number, row in enumerate(tiny.friction_rows(30)):
        Path(f"talks/{number}.txt").write_text(row["prompt"][1]["content"])


def commands_for_runs(page_text):
    """They train the finished runs that a page takes for granted."""
    return [
        f"frictive train {method} --model MODEL --data rows.jsonl --max-steps 1 --save-every 1 --output-dir {folder}"
        f" && ln -s step-1 {folder}/checkpoints/step-400"
        for folder, method in RUNS.items()
        if folder in page_text
    ]


def _rows():
    rows = tiny.friction_rows(24)
    return {
        "rows.jsonl": rows[:16],
        "pairs.jsonl": rows[:16],
        "dialogues.jsonl": rows[16:],
        "prompts.jsonl": [{"prompt": row["prompt"]} for row in rows[:4]],
        "held_out.jsonl": tiny.read(samples.HELD_OUT)[:4] + tiny.read(samples.SILENT_HELD_OUT)[:4],
        "gsm8k.jsonl": [{"question": "What is 1 + 1?", "answer": "#### 2"}] * 2,
        "contexts.jsonl": tiny.read(Path(samples.CONTEXTS, "false_premise_train.jsonl")),
    }


def teacher(call):
    text = call["text"]
    if "Answer A or B" in text:
        return "A"
    if "Answer Yes or No" in text:
        return "Yes"
    if "Score: N" in text:
        return str(len(text) % 5 + 1)
    if "<thesis>" in text:
        return (
            "<thesis>a</thesis><antithesis>b</antithesis><synthesis>Attribution: FalseInt\nAction: Revise</synthesis>"
        )
    return "Wait." if "Do not simply" in text else "Why" + "?" * (1 + call.get("seed", 0))
