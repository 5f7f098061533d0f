"""Trains a friction agent that knows when to speak, and measures whether it helps scripted groups.

python recipes/agent.py --output-dir agent

The stages are SFT; DPO and FAAF from SFT; and GRPO from FAAF. Every evaluation uses puzzles with solutions that
training never saw. Every run and answer is kept, so the same command goes on from wherever it stopped.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

import frictive
from frictive.cli import reporting_mistakes
from frictive.config import DEMO_MODEL
from frictive.evaluation.report import Results, results_in, table
from frictive.papers.faaf.tasks import Task

WORDINGS = ("seen", "new")
ROWS_PER_STEP = 32  # about two dialogues


@dataclass(frozen=True)
class Experiment:
    output_dir: Path
    model: str = DEMO_MODEL
    task: Task = "weights"
    seed: int = 0
    """For the training rows and the rollouts. The evaluation is the same for every seed."""
    sft_dialogues: int = 400
    preference_dialogues: int = 24
    """Further ones, for DPO and FAAF."""
    grpo_steps: int = 8
    test_dialogues: int = 60
    """For the timing, in each wording."""
    episodes: int = 40
    """Of role play."""

    def rows(self, name: str, **settings: Any) -> Path:
        output = self.output_dir / f"{name}.jsonl"
        return frictive.build("scripted", task=self.task, output=output, held_out=0, **settings)

    def trained(self, method: str, start: str | Path, **settings: Any) -> Path:
        settings |= {"seed": self.seed, "save_last": False}
        return frictive.train(method, model=start, output_dir=self.output_dir / method, **settings).model_dir

    def evaluated(self, kind: str, name: str, model: Path, **settings: Any) -> Results:
        return results_in(
            frictive.evaluate(kind, model=model, output_dir=self.output_dir / "reports" / name, **settings)
        )

    def agents(self) -> dict[str, Path]:
        in_order = {"batch_size": ROWS_PER_STEP, "shuffle": False}  # the dialogues are drawn at random already
        demonstrations = self.rows("sft", dialogues=self.sft_dialogues, seed=2 * self.seed)
        sft = self.trained("sft", self.model, data=demonstrations, learning_rate=2e-4, warmup_steps=10, **in_order)
        pairs = self.rows("pairs", dialogues=self.preference_dialogues, seed=2 * self.seed + 1)
        dpo = self.trained("dpo", sft, data=pairs, learning_rate=5e-6, **in_order)
        faaf = self.trained("faaf", sft, data=pairs, learning_rate=5e-6, **in_order)
        rollouts = {"environment": self.task, "batch_size": 4, "group_size": 4, "max_new_tokens": 64}
        grpo = self.trained("grpo", faaf, max_steps=self.grpo_steps, learning_rate=5e-6, **rollouts)
        return {"SFT": sft, "DPO": dpo, "FAAF": faaf, "GRPO": grpo}

    def timing(self, agents: dict[str, Path], wordings: str) -> Results:
        held_out = {"puzzles": "held-out", "wordings": wordings, "counterfactuals": False}
        rows = self.rows(f"test-{wordings}", dialogues=self.test_dialogues, **held_out)
        results: Results = {}
        for name, model in agents.items():
            is_last = name == [*agents][-1]  # the baselines are scored once
            report = self.evaluated("timing", f"timing-{wordings}-{name}", model, data=rows, untrained=is_last)
            results |= {name: report.pop("model")} | (report if is_last else {})
        return _only(results, "auroc", "missed", "needless")

    def role_play(self, agents: dict[str, Path]) -> Results:
        results: Results = {}
        for name, model in agents.items():
            is_last = name == [*agents][-1]
            settings = {"task": self.task, "episodes": self.episodes, "max_new_tokens": 32, "controls": is_last}
            report = self.evaluated("roleplay", f"roleplay-{name}", model, **settings)
            results |= {name: report.pop("model")} | (report if is_last else {})
        return _only(results, "solved", "accuracy", "interventions")


def main(experiment: Experiment) -> None:
    agents = experiment.agents()
    sections = {f"Timing, in {wordings} wordings": experiment.timing(agents, wordings) for wordings in WORDINGS}
    sections["Role play, in new wordings. The controls use the GRPO model"] = experiment.role_play(agents)
    text = "\n\n".join(f"{title}\n\n{table(results)}" for title, results in sections.items())
    path = experiment.output_dir / "results.md"
    path.write_text(text + "\n")
    print(f"\n{text}\n\nThis is {path}")


def _only(results: Results, *measures: str) -> Results:
    return {system: {name: row[name] for name in measures} for system, row in results.items()}


if __name__ == "__main__":
    with reporting_mistakes():
        main(tyro.cli(Experiment, description=__doc__))
