"""Reads the results in bench/results, for the tables and the plot."""

import json
from typing import Any

import machine

METHODS = {"reward": "reward model", "retas": "ReTAS", "simpo": "SimPO"}
DATA = {
    "delidata": "DeliData",
    "delidata-hybrid": "DeliData, hybrid model",
    "ultrafeedback": "UltraFeedback",
    "gsm8k": "GSM8K",
    "sharegpt": "ShareGPT",
    "contexts": "packaged sample",
    "trajectories": "packaged sample",
}


def matching(pattern: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(machine.RESULTS.glob(pattern))]


def workload(options: dict[str, Any]) -> str:
    method, name = options["method"], options["name"]
    return f"{METHODS.get(method, method.upper())}, {DATA.get(name, name)}"


def races(device: str) -> dict[str, dict[str, Any]]:
    """By their labels, with the largest speed-up first."""
    labelled = {}
    for result in sorted(matching(f"race-*-{device}.json"), key=lambda result: -result["speed_up"]):
        race = result["race"]
        variants = {
            "LoRA": race["lora_r"],
            f"{race['ranks']} ranks": race["ranks"] > 1,
            f"{race['turns']} turns": race["turns"] > 1,
            "vLLM": race["vllm"],
            "unpaired": race["unpaired"],
            "grouped": race["grouped"],
        }
        labelled[", ".join([workload(race), *(name for name, applies in variants.items() if applies)])] = result
    return labelled
