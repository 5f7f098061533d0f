"""Measures everything in docs/benchmarks.md, one benchmark after the other, and rewrites that page's tables.

    python bench/suite.py DATA
    python bench/suite.py DATA --only faaf dpo

Leave the machine idle meanwhile. A benchmark that fails does not stop the others.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from frictive.config import DEMO_MODEL
from frictive.data import samples

ROOT = Path(__file__).resolve().parents[1]
VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"
FILES = {
    "delidata": "delidata/train.jsonl",
    "hh-rlhf": "hh_rlhf/test.jsonl.gz",
    "ultrafeedback": "ultrafeedback/train.jsonl",
    "sharegpt": "sharegpt/dpo_en_demo.json",
    "gsm8k": "gsm8k/train.jsonl",
    "finqa": "finqa/dev.json",
}
SAMPLES = {"contexts": samples.CONTEXTS, "trajectories": samples.TRAJECTORIES}


@dataclass(frozen=True)
class Options:
    data: tyro.conf.Positional[Path]
    """A folder with the data sets that docs/benchmarks.md lists."""
    only: tuple[str, ...] = ()
    """Run only the benchmarks with these names."""


def benchmarks(data: Path, scratch: Path) -> dict[str, list[str]]:
    """Each is one or more scripts in bench/, with their arguments."""
    files = {name: str(data / file) for name, file in FILES.items()} | SAMPLES
    paths = {name: shlex.quote(file) for name, file in files.items()}
    rows = {name: f"--data {path} --name {name}" for name, path in paths.items()}
    hybrid = shlex.quote(str(scratch / "hybrid"))

    def race(method: str, name: str, batch_size: int, trl_micro_batch: int, flags: str = "") -> list[str]:
        sizes = f"--steps 2 --batch-size {batch_size} --trl-micro-batches {trl_micro_batch}"
        return [f"race.py --method {method} {rows[name]} {sizes} {flags}"]

    estimated = [("faaf", "delidata"), ("dpo", "hh-rlhf"), ("dpo", "ultrafeedback"), ("sft", "ultrafeedback")]
    return {
        "faaf": race("faaf", "delidata", 8, 1, "--grouped --equal-micro-batches"),
        "dpo": race("dpo", "hh-rlhf", 8, 1, "--trl-micro-batches 1 2 --equal-micro-batches --trl-changes subclass"),
        "simpo": race("simpo", "delidata", 4, 1),
        "orpo": race("orpo", "delidata", 4, 1),
        "kto": race("kto", "delidata", 4, 2),
        "sft": race("sft", "ultrafeedback", 4, 1, "--equal-micro-batches"),
        "dpo-long": race("dpo", "ultrafeedback", 4, 1),
        "grpo": race("grpo", "gsm8k", 2, 8),
        "episodes": race("grpo", "delidata", 1, 4, "--turns 6 --max-new-tokens 12 --steps 1 --trl-changes kept-cache"),
        "hybrid": [
            f"random_model.py {hybrid} --shape qwen3.5-narrow --layers 8 --tokenizer {DEMO_MODEL}",
            *race("faaf", "delidata", 2, 1, f"--model {hybrid} --name delidata-hybrid --steps 1"),
        ],
        "two-ranks": race("ipo", "hh-rlhf", 8, 1, "--ranks 2"),
        "commands": [f"commands.py --data {paths['delidata']} --finqa {paths['finqa']}"],
        "live-agent": ["live_agent.py"],
        "kernels": ["micro.py --shapes smollm2-135m --operations head 'frozen head' faaf dpo attention"],
        "simpo-short": race("simpo", "hh-rlhf", 8, 1),
        "kto-short": race("kto", "hh-rlhf", 8, 2),
        "orpo-short": race("orpo", "hh-rlhf", 8, 1),
        "reward": race("reward", "hh-rlhf", 8, 1),
        "lora": race("dpo", "sharegpt", 4, 1, "--lora-r 16"),
        "vllm": race("grpo", "gsm8k", 2, 8, "--vllm"),
        "ppo": race("ppo", "gsm8k", 2, 8, "--lora-r 16"),
        "fpp": race("fpp", "contexts", 8, 1),
        "grfr": race("grfr", "contexts", 2, 16),
        "retas": race("retas", "trajectories", 1, 2),
        "estimates": [f"estimate.py --method {method} {rows[name]}" for method, name in estimated],
        "hybrid-flops": [f"flops.py {rows['delidata']} --steps 1 --shape qwen3.5-9b --layers 32"],
        "memory": ["memory.py plan", "memory.py loading"],
    }


def succeeds(command: str) -> bool:
    script, *arguments = shlex.split(command)
    python = VLLM_PYTHON if "--vllm" in arguments else sys.executable
    return subprocess.run([python, ROOT / "bench" / script, *arguments]).returncode == 0


def main(options: Options) -> None:
    data, only = options.data, options.only
    with tempfile.TemporaryDirectory() as scratch:
        known = benchmarks(data, Path(scratch))
        if unknown := [name for name in only if name not in known]:
            sys.exit(f"There is no benchmark called {unknown[0]}. Choose from {', '.join(known)}.")
        if missing := [file for file in FILES.values() if not (data / file).exists()]:
            sys.exit(f"{data} lacks {', '.join(missing)}.")
        if "vllm" in (only or known) and not VLLM_PYTHON.exists():
            sys.exit("The vllm benchmark needs its own environment. Run `make .venv-vllm/.ready` first.")
        failed = []
        for name in only or known:
            began = time.monotonic()
            if not all(map(succeeds, known[name])):
                failed.append(name)
            print(f"Benchmark {name} took {time.monotonic() - began:.0f} s.", flush=True)
    if not all(map(succeeds, ("tables.py", "plot.py"))) or failed:
        sys.exit(f"These failed: {', '.join(failed) or 'the tables'}.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
