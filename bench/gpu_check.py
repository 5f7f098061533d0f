"""Everything that needs a GPU, offline and on random weights. Without one, it runs at toy sizes on a simulated GPU."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

import simulated_gpu  # noqa: E402

ON_GPU = machine.DEVICE.type == "cuda"
TOY_ROWS = [{"prompt": f"it is {n}", "frictive_state": "so", "chosen": "why", "rejected": "no"} for n in range(4)]


def stages(folder: str) -> dict[str, str]:
    """Each is Python's arguments: those that a GPU and the simulator share, and then the sizes for one or the other."""
    toy_race = f"--data {folder}/rows.jsonl --steps 1 --batch-size 2 --trl-micro-batches 2 --results {folder}"
    race = f"bench/race.py --model {folder}/model --name 8b-shape --lora-r 16"
    table = {
        "tests": ("-m pytest -q --dist loadfile @tests/cuda/paths.txt", "--numprocesses 8", "-k test_gather"),
        "microbenchmarks": (
            "bench/micro.py --operations head 'frozen head' faaf attention",
            "--shapes 131k qwen3-32b",
            f"--shapes toy --repeats 1 --only pytorch trl liger 'liger, summed' --output {folder}/micro.json",
        ),
        "random model": (f"bench/random_model.py {folder}/model", "", "--shape toy --layers 1"),
        "FAAF race": (f"{race} --method faaf", "--batch-size 16 --trl-micro-batches 8 16", toy_race),
        "random hybrid": (
            f"bench/random_model.py {folder}/hybrid",
            "--shape qwen3.5-narrow --layers 8",
            "--shape qwen3.5-toy --layers 4",
        ),
        "hybrid race": (
            f"bench/race.py --model {folder}/hybrid --name hybrid --padded",
            "--batch-size 16 --trl-micro-batches 8 16",
            toy_race,
        ),
        "SFT race": (f"{race} --method sft", "--batch-size 16 --trl-micro-batches 16", toy_race),
    }
    return {name: f"{shared} {full if ON_GPU else toy}" for name, (shared, full, toy) in table.items()}


def main() -> None:
    """A stage that fails does not stop the others, as time on a GPU is scarce."""
    environment = (os.environ if ON_GPU else simulated_gpu.environment()) | {"HF_HUB_OFFLINE": "1"}
    summary = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TOY_ROWS))
        for name, arguments in stages(folder).items():
            began = time.monotonic()
            status = subprocess.run([sys.executable, *shlex.split(arguments)], cwd=ROOT, env=environment).returncode
            summary[name] = (status, time.monotonic() - began)
    print(f"\nOn {machine.hardware() if ON_GPU else 'the simulated GPU, at toy sizes, so the timings mean nothing'}:")
    for name, (status, seconds) in summary.items():
        print(f"  {name:<18}{'FAILED' if status else 'passed'} {seconds:5.0f} s")
    sys.exit(any(status for status, _ in summary.values()))


if __name__ == "__main__":
    main()
