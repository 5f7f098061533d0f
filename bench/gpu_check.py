"""Everything that needs a GPU, offline and on random weights. Without a GPU it is a dry run at toy sizes."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

ROOT = Path(__file__).resolve().parents[1]
TESTS = (
    "tests/kernels/test_logprobs.py tests/kernels/test_losses.py tests/kernels/test_gather.py tests/tree "
    "tests/rollout/test_sampler.py tests/training/test_loop.py"
)


def stages(folder: str) -> dict[str, str]:
    race = f"bench/race.py --model {folder}/model --name lora-8b-shape --lora-r 16"
    if machine.DEVICE.type == "cuda":
        return {
            "tests": f"-m pytest -q -k 'not two_ranks and not sharded_reference' {TESTS}",
            "microbenchmarks": "bench/micro.py --shapes 131k qwen3-32b --operations head 'frozen head' faaf attention",
            "random model": f"bench/random_model.py {folder}/model",
            "race": f"{race} --batch-size 16 --trl-micro-batches 8 32",
        }
    return {
        "tests": f"-m pytest -q --collect-only {TESTS}",
        "microbenchmarks": f"bench/micro.py --shapes toy --only trl liger --output {folder}/micro.json",
        "random model": f"bench/random_model.py {folder}/model --shape toy --layers 2",
        "race": f"{race} --steps 1 --trl-micro-batches 8 --results {folder}",
    }


def main() -> None:
    """A stage that fails does not stop the others, as time on a GPU is scarce."""
    summary = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in stages(folder).items():
            began, command = time.monotonic(), [sys.executable, *shlex.split(arguments)]
            status = subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode
            summary[name] = (status, time.monotonic() - began)
    print(f"\nOn {machine.hardware()}{'' if machine.DEVICE.type == 'cuda' else ', so only a dry run'}:")
    for name, (status, seconds) in summary.items():
        print(f"  {name:<18}{'FAILED' if status else 'passed'} {seconds:5.0f} s")
    sys.exit(any(status for status, _ in summary.values()))


if __name__ == "__main__":
    main()
