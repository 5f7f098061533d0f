"""Trains a friction agent that knows when to speak, and measures whether it helps scripted groups.

python recipes/agent.py --output-dir agent

The stages are two rounds of SFT; DPO and FAAF from SFT; and GRPO from FAAF. The threshold for speaking is chosen
once, with the SFT model, on fresh dialogues like those of training. The tests use puzzles with other solutions.
Every run and answer is kept, so the same command goes on from wherever it stopped.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import tyro

import frictive
from frictive.cli import reporting_mistakes
from frictive.config import DEMO_MODEL
from frictive.evaluation.report import Results, results_in, table
from frictive.papers.faaf.tasks import Task

WORDINGS = ("seen", "new")
TIMING = ("auroc", "missed", "needless")
IN_ORDER = {"batch_size": 32, "shuffle": False}  # about two dialogues a step, which are drawn at random already
TRAINING_SETS = ("sft", "pairs", "sft-2", "validation")  # each has its own seed
TEST_SEED = 1  # the recipe was tuned on the test puzzles of seed 0


@dataclass(frozen=True)
class Experiment:
    output_dir: Path
    model: str = DEMO_MODEL
    task: Task = "weights"
    seed: int = 0
    """For the training rows and the rollouts. The evaluation is the same for every seed."""
    sft_dialogues: tuple[int, int] = (400, 240)
    """For each round. The second has half the learning rate."""
    preference_dialogues: int = 24
    """Further ones, for DPO and FAAF."""
    grpo_steps: int = 8
    test_dialogues: int = 120
    """For choosing the threshold, and for the timing in each wording."""
    episodes: int = 100
    """Of role play."""
    delidata: Path | None = None
    """A folder of DeliData's dialogues, on which the last model's timing is tested too."""
    delidata_dialogues: int = 60

    def rows(self, name: str, **settings: Any) -> Path:
        output = self.output_dir / f"{name}.jsonl"
        return frictive.build("scripted", task=self.task, output=output, held_out=0, **settings)

    def trained(self, method: str, start: str | Path, **settings: Any) -> Path:
        settings.setdefault("output_dir", self.output_dir / method)
        return frictive.train(method, model=start, seed=self.seed, save_last=False, **settings).model_dir

    def evaluated(self, kind: str, name: str, model: Path, **settings: Any) -> Results:
        return results_in(
            frictive.evaluate(kind, model=model, output_dir=self.output_dir / "reports" / name, **settings)
        )

    def training_rows(self, name: str, dialogues: int, **settings: Any) -> Path:
        seed = len(TRAINING_SETS) * self.seed + TRAINING_SETS.index(name)
        return self.rows(name, dialogues=dialogues, seed=seed, **settings)

    def supervised(self) -> Path:
        model: Any = self.model  # a name at first, and then a folder
        for name, dialogues, rate in zip(("sft", "sft-2"), self.sft_dialogues, (2e-4, 1e-4), strict=True):
            rows = self.training_rows(name, dialogues)
            schedule = {"learning_rate": rate, "warmup_steps": 10}
            model = self.trained("sft", model, data=rows, output_dir=self.output_dir / name, **schedule, **IN_ORDER)
        return model

    def models(self) -> dict[str, Path]:
        sft = self.supervised()
        pairs = self.training_rows("pairs", self.preference_dialogues)
        dpo = self.trained("dpo", sft, data=pairs, learning_rate=5e-6, **IN_ORDER)
        faaf = self.trained("faaf", sft, data=pairs, learning_rate=5e-6, **IN_ORDER)
        rollouts = {"environment": self.task, "batch_size": 4, "group_size": 4, "max_new_tokens": 64}
        grpo = self.trained("grpo", faaf, max_steps=self.grpo_steps, learning_rate=5e-6, **rollouts)
        return {"SFT": sft, "DPO": dpo, "FAAF": faaf, "GRPO": grpo}

    def threshold(self, model: Path) -> float:
        rows = self.training_rows("validation", self.test_dialogues, counterfactuals=False)
        report = self.evaluated("timing", "validation", model, data=rows, untrained=False)
        return cast(float, report["model"]["suggested_threshold"].value)


@dataclass(frozen=True)
class Tests:
    experiment: Experiment
    models: dict[str, Path]
    threshold: float

    def compared(self, kind: str, title: str, names: list[str], baselines: str, **settings: Any) -> Results:
        """`baselines` is the setting that adds them, which only the last model is given."""
        results: Results = {}
        for name in names:
            own = {"threshold": self.threshold, baselines: name == names[-1]}
            report = self.experiment.evaluated(kind, f"{title}-{name}", self.models[name], **own, **settings)
            results |= {name: report.pop("model")} | (report if own[baselines] else {})
        return results

    def timing(self, wordings: str) -> Results:
        held_out = {"puzzles": "held-out", "wordings": wordings, "counterfactuals": False, "seed": TEST_SEED}
        rows = self.experiment.rows(f"test-{wordings}", dialogues=self.experiment.test_dialogues, **held_out)
        return _only(self.compared("timing", f"timing-{wordings}", ["SFT", "GRPO"], "untrained", data=rows), *TIMING)

    def real_timing(self) -> Results:
        dialogues = {"data": self.experiment.delidata, "limit": self.experiment.delidata_dialogues}
        return _only(self.compared("timing", "timing-delidata", ["GRPO"], "untrained", **dialogues), *TIMING)

    def role_play(self) -> Results:
        puzzles = {"task": self.experiment.task, "episodes": self.experiment.episodes, "seed": TEST_SEED}
        results = self.compared("roleplay", "roleplay", list(self.models), "controls", max_new_tokens=32, **puzzles)
        return _only(results, "solved", "accuracy", "interventions")


def main(experiment: Experiment) -> None:
    models = experiment.models()
    tests = Tests(experiment, models, experiment.threshold(models["SFT"]))
    sections = {f"Timing, in {wordings} wordings": tests.timing(wordings) for wordings in WORDINGS}
    sections["Role play, in new wordings. The controls use the GRPO model"] = tests.role_play()
    if experiment.delidata:
        sections["Timing, on DeliData"] = tests.real_timing()
    tables = [f"{title}\n\n{table(results)}" for title, results in sections.items()]
    text = "\n\n".join([f"The threshold is {tests.threshold:.3f}.", *tables])
    path = experiment.output_dir / "results.md"
    path.write_text(text + "\n")
    print(f"\n{text}\n\nThis is {path}")


def _only(results: Results, *measures: str) -> Results:
    return {system: {name: row[name] for name in measures} for system, row in results.items()}


if __name__ == "__main__":
    with reporting_mistakes():
        main(tyro.cli(Experiment, description=__doc__))
