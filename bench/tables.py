"""Rewrites the tables in docs/benchmarks.md from bench/results. Each follows a comment such as `<!-- steps -->`."""

import re
from collections.abc import Iterator
from pathlib import Path

import saved
from race_runs import Result

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"
Rows = Iterator[dict[str, str]]
VARIANTS = {
    "frictive, not grouped": "Frictive, with no two rows of a dialogue in one step",
    "frictive, equal micro-batches": "Frictive, with micro-batches as small as TRL's",
    "frictive, padded": "Frictive, on padded batches",
    "trl, subclass": "TRL, as `TreeDPOTrainer`",
    "trl, kept-cache": "TRL, with a loop that keeps its cache between turns",
    "trl, micro-batch 1": "TRL, with one pair in a micro-batch",
    "trl, micro-batch 2": "TRL, with two pairs in a micro-batch",
}


def gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f}"


def sides(race: dict) -> dict[str, Result]:
    return {name: Result(**result) for name, result in race["results"].items()}


def sharing(result: Result) -> str:
    return f"{sum(result.tokens_flat[1:]) / sum(result.tokens_computed[1:]):.1f}×" if all(result.tokens_flat) else ""


def steps() -> Rows:
    for label, race in saved.races("cpu").items():
        ours, theirs = sides(race)["frictive"], sides(race)["trl"]
        yield {
            "Workload": label,
            "Rows a step": str(race["race"]["batch_size"]),
            "TRL's micro-batch": " or ".join(map(str, race["race"]["trl_micro_batches"])),
            "Sharing": sharing(ours),
            "Our step, s": f"{ours.step_seconds:.1f}",
            "TRL's step, s": f"{theirs.step_seconds:.1f}",
            "Speed-up": f"**{race['speed_up']:.1f}×**",
            "Whole command": f"{race['command_speed_up']:.1f}×",
        }


def variants() -> Rows:
    for label, race in saved.races("cpu").items():
        results = sides(race)
        for name in filter(results.__contains__, VARIANTS):
            yield {
                "Workload": label.removesuffix(", grouped"),
                "Variant": VARIANTS[name],
                "Sharing": sharing(results[name]),
                "Step, s": f"{results[name].step_seconds:.1f}",
                "Speed-up": f"{results['trl'].step_seconds / results[name].step_seconds:.1f}×",
            }


def sampling() -> Rows:
    for label, race in saved.races("cpu").items():
        ours, theirs = sides(race)["frictive"].parts, sides(race)["trl"].parts
        if ours:
            seconds = {
                f"{side} {part}, s": f"{parts[part]:.1f}"
                for part in ours
                for side, parts in (("Our", ours), ("TRL's", theirs))
            }
            yield {"Workload": label} | seconds | {"Speed-up": f"{race['speed_up']:.1f}×"}


def memory() -> Rows:
    for label, race in saved.races("cpu").items():
        if equal := sides(race).get("frictive, equal micro-batches"):
            plain_trl = [
                result for name, result in sides(race).items() if re.fullmatch(r"trl(, micro-batch .*)?", name)
            ]
            yield {
                "Workload": label,
                "Frictive by default, GiB": gib(sides(race)["frictive"].peak_bytes),
                "Frictive at equal micro-batches, GiB": gib(equal.peak_bytes),
                "TRL at its fastest, GiB": gib(sides(race)["trl"].peak_bytes),
                "TRL at its smallest, GiB": gib(min(result.peak_bytes for result in plain_trl)),
            }


def estimates() -> Rows:
    for estimate in saved.matching("estimate-*.json"):
        for trains, result in estimate["results"].items():
            ours, peer = result["frictive"], result["peer"]
            yield {
                "Workload": saved.workload(estimate["options"]),
                "Trains": trains,
                "Our TFLOP": f"{ours['flops'] / 1e12:.0f}",
                "The peer's TFLOP": f"{peer['flops'] / 1e12:.0f}",
                "Our step, ms": f"{1000 * ours['seconds']:.0f}",
                "The peer's step, ms": f"{1000 * peer['seconds']:.0f}",
                "Estimated speed-up": f"{result['estimated_speed_up']:.1f}×",
            }


def commands() -> Rows:
    [result] = saved.matching("commands-cpu.json")
    for command, (first, *again) in result["seconds"].items():
        name = re.sub(r" --\S+ (\{\w+\}|\S*[/.]\S+)", "", command)  # without its files and models
        yield {"Command": name, "Seconds": f"{first:.1f}", "Again": "".join(f"{seconds:.1f}" for seconds in again)}


def kernels(figure: str) -> Rows:
    [result] = saved.matching("kernels-float32-cpu.json")
    columns = {"frictive": "Frictive", "pytorch": "PyTorch", "torch.compile": "`torch.compile`"}
    columns |= {"trl": "TRL", "liger": "Liger"}
    for operation, by_side in result["results"].items():
        cells = {title: f"{by_side[side][figure]:,.0f}" if side in by_side else "" for side, title in columns.items()}
        name, _, shape = operation.partition(", ")
        if shape == "smollm2-135m":
            yield {"Operation": name} | cells


TABLES = {
    "steps": steps(),
    "variants": variants(),
    "sampling": sampling(),
    "memory": memory(),
    "estimates": estimates(),
    "commands": commands(),
    "kernel times": kernels("ms"),
    "kernel memory": kernels("mib"),
}


def rewritten(marked_table: re.Match) -> str:
    rows = list(TABLES[marked_table[1]])
    if not rows:
        return marked_table[0]
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"<!-- {marked_table[1]} -->\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"<!-- ([\w ]+) -->\n(?:\|.*\n)*", rewritten, PAGE.read_text()))
