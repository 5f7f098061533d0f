"""The FAAF paper's comparison, for any model: SFT; then DPO, IPO, PPO, FAAF and its ablations; then the evaluations.

python recipes/compare.py --model M --data pairs.jsonl --eval-data pairs.eval.jsonl other.jsonl --judge J --output-dir D

Every run and every answer is kept, so the same command goes on from wherever it stopped.
"""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from frictive import cli
from frictive.cli.flags import parse
from frictive.evaluation.report import Results, plot, results_in, table
from frictive.inference.access import Access
from frictive.papers.faaf.eval_judge import EvalJudge

# FAAF comes first, since its four sequences fill the reference cache for the other four.
OFFLINE = {
    "faaf": ["faaf"],
    "faaf-conditioned": ["faaf", "--terms", "conditioned"],
    "faaf-unconditioned": ["faaf", "--terms", "unconditioned"],
    "dpo": ["dpo"],
    "ipo": ["ipo"],
}


@dataclass(frozen=True)
class Comparison:
    model: str
    data: str
    """FAAF rows to train on."""
    eval_data: tuple[str, ...]
    """Held-back dialogues, and then a set from another source."""
    judge: str
    """It also plays the collaborators."""
    output_dir: Path
    launcher: str = ""
    """Such as "deepspeed" or "torchrun --nproc-per-node 8". By default, one process."""
    train: str = ""
    """Flags for every run, as in --train="--lora-r 8". Those below come after them."""
    sft: str = ""
    reward: str = ""
    """For the reward model, which PPO trains against and which then rates head to head."""
    preference: str = ""
    """For FAAF, its ablations, DPO and IPO."""
    ppo: str = ""
    evaluate: str = ""
    """For `eval judge` and `eval reward`, such as --limit."""
    judging: str = ""
    """For `eval judge` alone, such as --no-dimensions."""
    access: str = ""
    """For every evaluation, such as --endpoint."""
    episodes: int = 50
    """Of role play on each task, for FAAF and SFT. 0 leaves it out."""

    def judge_flags(self, data: str) -> list[str]:
        return ["--judge", self.judge, "--data", data, *shlex.split(self.evaluate), *shlex.split(self.judging)]

    def check(self) -> None:
        """Mistakes in the evaluations must not wait for the end of training."""
        for data in self.eval_data:
            flags = ["--model", self.model, "--against", self.model, *self.judge_flags(data), *shlex.split(self.access)]
            (evaluation, access), _ = parse("frictive eval judge", flags, EvalJudge, Access)
            evaluation.dialogues()
            access.teacher(self.judge)

    def trained(self, name: str, method: list[str], start: str, flags: str) -> str:
        folder = self.output_dir / name
        script = Path(__file__).with_name(f"{method[0]}.py")
        command = [*(shlex.split(self.launcher) or [sys.executable]), str(script), *method[1:]]
        command += ["--model", start, "--data", self.data, "--output-dir", str(folder)]
        status = subprocess.run([*command, *shlex.split(self.train), *shlex.split(flags)]).returncode
        if status or not (folder / "model").exists():  # a time limit ends a run with status 0
            sys.exit(status)
        return str(folder / "model")

    def evaluated(self, kind: str, name: str, model: str, against: str, *flags: str) -> Results:
        folder = self.output_dir / "reports" / name
        paths = ["--model", model, "--against", against, "--output-dir", str(folder)]
        cli.main(["eval", kind, *paths, *flags, *shlex.split(self.access)])
        return results_in(json.loads((folder / "report.json").read_text()))


def compare(run: Comparison) -> None:
    with cli.reporting_mistakes():
        run.check()
    sft = run.trained("sft", ["sft"], run.model, run.sft)
    rater = run.trained("reward", ["reward"], _merged(sft), run.reward)
    models = {name: run.trained(name, method, sft, run.preference) for name, method in OFFLINE.items()}
    models |= {"ppo": run.trained("ppo", ["ppo", "--reward", rater], sft, run.ppo), "untrained": run.model}

    sections = {}
    for number, data in enumerate(run.eval_data, 1):
        rewarded = ["--reward", rater, "--data", data, *shlex.split(run.evaluate)]
        wins: Results = {}
        scores: Results = {}
        for name, model in (models | {"sft": sft}).items():
            row = wins.setdefault(name, {})
            if name != "sft":
                judged = run.evaluated("judge", f"set-{number}/judge-{name}-sft", model, sft, *run.judge_flags(data))
                rated = run.evaluated("reward", f"set-{number}/reward-{name}-sft", model, sft, *rewarded)
                row |= {"judge, over SFT": judged["model"]["win_rate"], "reward, over SFT": rated["model"]["win_rate"]}
                row |= {"reply length": judged["model"]["reply_length"], "failed": judged["model"]["failed"]}
                scores[name] = judged.get("difference", {})
            if name != "faaf":
                rated = run.evaluated("reward", f"set-{number}/reward-faaf-{name}", models["faaf"], model, *rewarded)
                row["reward, FAAF over it"] = rated["model"]["win_rate"]
                row |= {"reply length": rated["against"]["reply_length"], "failed": rated["against"]["failed"]}
        sections[f"Win rates on set {number}"] = wins
        if any(scores.values()):
            sections[f"The judge's scores on set {number}, less SFT's"] = scores
        plot(wins, f"Win rates on {Path(data).name}", run.output_dir / f"set-{number}.png")
    for task in ("wason", "weights") if run.episodes else ():
        flags = ["--task", task, "--episodes", str(run.episodes), "--collaborator", run.judge]
        sections[f"Role play, {task}: FAAF as the model, against SFT"] = run.evaluated(
            "roleplay", task, models["faaf"], sft, *flags
        )
    text = "\n\n".join(f"{title}\n\n{table(results)}" for title, results in sections.items())
    (run.output_dir / "comparison.md").write_text(text + "\n")
    print(f"\n{text}\n\nThis is {run.output_dir / 'comparison.md'}")


def _merged(model: str) -> str:
    """A reward model cannot go on from a language model's adapter."""
    if not Path(model, "adapter_config.json").exists():
        return model
    if not (merged := Path(model).with_name("merged")).exists():
        cli.main(["export", model, "--output", str(merged)])
    return str(merged)


if __name__ == "__main__":
    compare(tyro.cli(Comparison, description=__doc__))
