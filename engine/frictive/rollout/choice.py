"""Decides which samplers `--sampler` allows for a model and a kind of device."""

from importlib.metadata import distributions
from importlib.util import find_spec

from frictive.config import Settings
from frictive.errors import UnsupportedByVLLM
from frictive.models.source import Source
from frictive.rollout.vllm.weights import beyond_plain_lora

VLLM_RELEASE = "0.32"  # as in pyproject.toml


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def samplers(choice: str, source: Source, settings: Settings, device: str) -> tuple[str, ...]:
    """The samplers that can run in the training process, best first. The memory plan takes the first that fits."""
    if choice == "builtin" or (choice == "auto" and not (device == "cuda" and has_vllm())):
        return ("builtin",)
    obstacle = obstacle_to_vllm(source, settings, device)
    if choice == "auto":
        return ("builtin",) if obstacle else ("vllm", "builtin")
    if obstacle:
        raise UnsupportedByVLLM(obstacle)
    return ("vllm",)


def obstacle_to_vllm(source: Source, settings: Settings, device: str) -> str | None:
    for installed in distributions(name="vllm"):
        if not installed.version.startswith(f"{VLLM_RELEASE}."):
            return f"Frictive needs its release {VLLM_RELEASE}, and {installed.version} is installed"
    if not settings.lora_r:
        return None
    if device == "cuda" and settings.precision == "fp32":
        return "it cannot apply a LoRA adapter in fp32 on a GPU"
    name = beyond_plain_lora(source.adapter_tensors())
    return name and f"it cannot apply this adapter's {name}"
