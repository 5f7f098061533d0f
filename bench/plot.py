"""Draws every race in bench/results as one picture, for the README."""

import json

from matplotlib.figure import Figure

import machine

METHODS = {"reward": "reward model", "retas": "ReTAS"}
DATA = {"delidata": "DeliData", "ultrafeedback": "UltraFeedback", "gsm8k": "GSM8K", "sharegpt": "ShareGPT"}


def label(race: dict) -> str:
    data = "{}–{} words".format(*race["words"]) if race["words"] else DATA.get(race["name"], race["name"])
    method = METHODS.get(race["method"], race["method"].upper())
    method += " with vLLM" if race.get("vllm") else ""
    return ", ".join(
        [method, data, *["LoRA"] * bool(race["lora_r"]), *[f"{race['ranks']} ranks"] * (race["ranks"] > 1)]
    )


def main() -> None:
    races = {}
    for path in machine.RESULTS.glob(f"race-*-{machine.DEVICE.type}.json"):
        result = json.loads(path.read_text())
        races[label(result["race"])] = result["speed_up"]
    names = sorted(races, key=races.__getitem__)
    figure = Figure(figsize=(7, 0.9 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, [races[name] for name in names]), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"TRL's step time over Frictive's\n{result['hardware']}", xmargin=0.1, ymargin=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(machine.RESULTS / f"races-{machine.DEVICE.type}.png", dpi=110)


if __name__ == "__main__":
    main()
