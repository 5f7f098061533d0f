"""Makes what a user of release 0.3.0 has on disk, for tests/trainer/test_stored.py.

Run it in a checkout of that release (commit fcc4330), with its `tests` folder on PYTHONPATH:

    python make.py NEW_FOLDER
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from frictive.teacher.access import Access
from frictive.teacher.requests import Choose, Write, asking
from peft import PeftModel
from transformers import AutoModelForCausalLM

import launch
import tiny
from served import serving

VOCABULARY = 280
COMMON = "--model model --data rows.jsonl --batch-size 2 --learning-rate 1e-2 --precision fp32 --cache-dir cache"
COMMANDS = {
    "faaf": f"train faaf {COMMON} --max-steps 4".split(),
    "grfr": [
        *f"train grfr {COMMON} --max-steps 3 --group-size 4 --max-new-tokens 6 --scorer scorer.py:score".split(),
        *("--request", '{"user": "a-private-value"}'),
    ],
    "lora": f"train dpo {COMMON} --max-steps 2 --lora-r 2 --output-dir lora".split(),
}
SCORER = """def score(prompt, reply, row):
    return {"intervened": sum(map(ord, reply)) % 7 / 7, "risk": 0.25, "hazard": 0}
"""
SERVED = {"fine": "Hello.", "empty": "", "half a pair": "Hello \ud83d", "reasoning": "Let me see.</think>Hello."}


def inputs():
    tiny.VOCABULARY = VOCABULARY
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.save("model", tiny.model(vocab_size=VOCABULARY, num_hidden_layers=1, tie_word_embeddings=True, **sizes))
    replies = {"chosen": "How do we know?", "rejected": "Go on."}
    rows = [
        {"prompt": [{"role": "user", "content": f"Ana: Red is {n}."}], "frictive_state": f"{n} is a guess."} | replies
        for n in range(10, 70, 10)
    ]
    tiny.write("rows.jsonl", rows)
    Path("scorer.py").write_text(SCORER)


def runs():
    """The unbroken runs come first, so that the reference cache is full when the others stop after a step."""
    curves = {}
    for name in ("faaf", "grfr"):
        launch.main([*COMMANDS[name], "--output-dir", "unbroken"])
        curves[name] = {metric: launch.curve("unbroken", metric) for metric in ("loss", "grad_norm")}
        shutil.rmtree("unbroken")
        with suppress(SystemExit):
            launch.main([*COMMANDS[name], "--time-limit", "0.001"])
    Path("runs").rename("stopped")  # git ignores a folder called runs
    launch.main(COMMANDS["lora"])
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "lora/model")
    return {"curves": curves, "lora_logits": adapted(torch.tensor([[1, 40, 50]])).logits[0, -1, :8].tolist()}


def answers():
    access = {"cache_dir": Path("cache"), "precision": "fp32"}
    local = Access(**access).teacher("model").ask([Write(asking("Why?"), 6), Choose(asking("Well?"), ("A", "B"))])
    with serving(lambda call: SERVED[call["text"]]) as server:
        Access(endpoint=server.url, **access).teacher("m").ask(Write(asking(text), 6) for text in SERVED)
    return {"local_answers": list(map(asdict, local)), "url": server.url}


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    inputs()
    expected = {"commands": COMMANDS} | runs() | answers()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for name in ("lora/model/README.md", "lora/curves.png", *Path().rglob(".lock")):
        Path(name).unlink(missing_ok=True)
    shutil.rmtree("__pycache__", ignore_errors=True)
    adapter = Path("lora/model/adapter_config.json")
    adapter.write_text(adapter.read_text().replace(f"{Path.cwd()}/", ""))  # its base, wherever the folder lies


if __name__ == "__main__":
    main(Path(sys.argv[1]))
