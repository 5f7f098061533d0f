"""What a result was measured on, and where it goes."""

import json
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RESULTS = Path(__file__).with_name("results")
OUT_OF_MEMORY = 3  # the status with which a peer ends when its micro-batch does not fit
PACKAGES = ("frictive", "torch", "triton", "transformers", "deepspeed", "trl", "liger-kernel")


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{names[0]}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}


def python(ranks: int) -> list[str]:
    """The start of a command that runs a script on this many ranks."""
    return [sys.executable, *["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)]


def save(path: Path, result: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware(), "versions": versions()} | result, indent=1) + "\n")
    print(f"Saved {path}")
