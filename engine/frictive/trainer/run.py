"""A run, from a prepared job to a saved model."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console, progress
from frictive.errors import RolloutError, Stopped, UserError
from frictive.models import saving
from frictive.servers.addresses import concealed
from frictive.trainer.callbacks import Callback, Callbacks
from frictive.trainer.job import Job, check_ranks_agree, on_date
from frictive.trainer.loop import Loop, Metrics, Step
from frictive.trainer.startup import start
from frictive.trainer.stopping import Watch, watching
from frictive.trainer.storage import checkpoints, curves, digests, resuming, trackers
from frictive.trainer.storage.folder import COMPLETIONS, METRICS, Folder, Run, default_folder

PACKAGES = ("frictive", "torch", "triton", "transformers", "deepspeed", "peft")
SHOWN = ("loss", "accuracy", "margin", "reward")
SAVE_INTERVAL = 1800.0  # seconds


def train(job: Job, callbacks: Sequence[Callback] = ()) -> Run:
    """Starts or resumes the run. One that has finished is left as it is."""
    folder = Folder(job.settings.output_dir or default_folder(job.method.name, job.settings.model, job.identity))
    try:
        record = distributed.on_rank_zero(partial(folder.claim, job.identity))
        if first_day := distributed.on_rank_zero(partial(_first_day, job, record)):
            job = on_date(job, first_day)
        check_ranks_agree(job.digests)
        if record:
            distributed.on_rank_zero(partial(resuming.check_unchanged, job, folder, record))
            job = resuming.as_it_began(job, folder, record)
        if record.get("finished"):
            distributed.on_rank_zero(partial(resuming.check_model, folder))
            console.print(f"This run has finished already. Its results are in {folder.path}")
            stopped_at = None
        else:
            with watching(job.settings.seconds_allowed) as watch, ExitStack() as cleanup:
                stopped_at = _run(job, folder, watch, Callbacks(callbacks), cleanup)
        metrics = distributed.on_rank_zero(partial(folder.lines, METRICS))
    finally:
        folder.release()
    model_dir = stopped_at / "model" if stopped_at else folder.model
    return Run(folder.path, model_dir, metrics, finished=not stopped_at)


def _first_day(job: Job, record: dict[str, Any]) -> date | None:
    return date.fromisoformat(record["template_date"]) if record.get("template_date") else job.encoder.template.today


def _run(job: Job, folder: Folder, watch: Watch, callbacks: Callbacks, cleanup: ExitStack) -> Path | None:
    """Returns the checkpoint at which a callback stopped the run, if one did."""
    checkpoint = distributed.on_rank_zero(lambda: checkpoints.latest(folder.checkpoints))
    done = checkpoint.step if checkpoint else 0
    # This scores the reference before a checkpoint replaces the weights.
    loop, facts = start(job, watch, folder, cleanup, resuming=checkpoint is not None)
    if checkpoint:
        console.print(f"Resuming after step {done}, from {checkpoint.path}")
        loop.dummy_step()
        checkpoint.restore(loop.engine)
    record = {
        "finished": False,
        "method": job.method.name,
        "settings": asdict(job.settings) | asdict(job.method),
        "identity": job.identity,
        "digests": job.digests,
        "template_date": job.encoder.template.today,
        "versions": {package: version(package) for package in PACKAGES},
        "ranks": distributed.world_size(),
        "working_directory": str(Path.cwd()),  # from which an evaluation finds the training rows
        "resumed_after_step": done,
        "rows": vars(job.data.account),
        "eval_rows": job.eval_data and vars(job.eval_data.account),
        "sources": [vars(source) for source in job.split.sources],
        **facts,
    }
    distributed.on_rank_zero(lambda: folder.describe(record))
    distributed.on_rank_zero(lambda: folder.keep_logs(done, evaluated=done < len(job.steps)))
    with trackers.reporting(job.settings.report_to, folder.path, concealed(job.identity), done) as report:
        try:
            finished = _train_steps(job, loop, folder, watch, done, report, callbacks)
        except (Stopped, UserError):  # every rank has it
            loop.engine.close()
            raise
    if finished:
        _finish(job, loop, folder, record)
    loop.engine.close()
    if callbacks.error:
        raise callbacks.error
    last_saved = None if finished else distributed.on_rank_zero(lambda: checkpoints.latest(folder.checkpoints))
    return last_saved.path if last_saved else None


def _finish(job: Job, loop: Loop, folder: Folder, record: dict[str, Any]) -> None:
    model = loop.engine.model
    weights = loop.engine.weights()
    saving.publish(folder.model, partial(saving.write_model, model, weights, job.encoder.tokenizer), weights)
    loop.feed.finish()
    title = f"{job.method.name} on {Path(job.settings.model).name}"
    distributed.on_rank_zero(lambda: curves.plot(folder.lines(METRICS), title, folder.path / "curves.png"))
    record |= {"finished": True, "peak_bytes": distributed.all_gather(distributed.peak_bytes())}
    distributed.on_rank_zero(lambda: folder.describe(record))
    console.print(f"The model, metrics.jsonl, run.json and curves.png are in {folder.path}")


def _train_steps(
    job: Job, loop: Loop, folder: Folder, watch: Watch, done: int, report: Callable, callbacks: Callbacks
) -> bool:
    """Returns False if a callback stopped the run before its last step."""
    settings = job.settings
    last = len(job.steps)
    saved_step = done
    saved_at = time.monotonic()
    save_is_due = False
    loop.feed.resume()

    def save() -> None:
        nonlocal saved_step, saved_at, save_is_due
        checkpoints.save(folder.checkpoints, done, loop.engine, job.encoder.tokenizer, settings.keep_checkpoints)
        saved_step = done
        saved_at = time.monotonic()
        save_is_due = False

    def log(metrics: Metrics) -> None:
        report(done, metrics)
        distributed.on_rank_zero(partial(folder.log, METRICS, done, [metrics]))
        callbacks.call({"step": done} | metrics)

    def trained() -> Iterator[tuple[Step, Metrics]]:
        with resuming.blaming(folder, digests.METHOD):
            yield from loop.train(done)

    def evaluate() -> None:
        if job.eval_data:
            with resuming.blaming(folder, digests.METHOD):
                held_out = loop.evaluate(job.eval_data)
            log(held_out)
            console.print(f"held out, after step {done}: {_brief(held_out, 'eval_')}")

    try:
        with progress("step", last, done) as advance:
            for step, metrics in trained():
                done += 1
                margin_squared = metrics.pop("margin_squared", 0.0)
                if done == 1:
                    metrics |= _rounding_noise(job, margin_squared**0.5)
                loop.feed.check_metrics(metrics)
                log(metrics)
                distributed.on_rank_zero(partial(folder.log, COMPLETIONS, done, step.samples))
                advance(1, _brief(metrics))
                loop.feed.after_step(step, {"step": done} | metrics)
                if done < last and _falls_on(done, settings.eval_every):
                    evaluate()
                can_stop = done < last and step.resumable
                interruption = watch.reason() if can_stop else None
                stop = interruption or (can_stop and callbacks.should_stop)
                overdue = any(distributed.all_gather(done < last and time.monotonic() - saved_at > SAVE_INTERVAL))
                save_is_due = save_is_due or overdue or _falls_on(done, settings.save_every)
                if stop or (save_is_due and step.resumable):
                    save()
                if stop:
                    console.print(f"Saved step {done} of {last} in {folder.checkpoints}")
                    if interruption:
                        raise interruption
                    return False
        evaluate()
    except RolloutError:
        if done > saved_step and step.resumable:
            save()
        raise
    return True


def _rounding_noise(job: Job, noise: float) -> Metrics:
    """At step 1 the policy equals the reference, so any margin is rounding error. `noise` is its root mean square."""
    aimed = job.method.aimed_margin
    if job.settings.precision == "fp32" or job.reference or not aimed:
        return {}
    advice = " Lower --beta, or use --precision fp32." if noise > aimed / 5 else ""
    console.print(f"{job.settings.precision} rounding moves a margin by {noise:.2g}; the aim is {aimed:.2g}.{advice}")
    return {"margin_noise": noise, "margin_aimed_at": aimed}


def _falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _brief(metrics: Metrics, prefix: str = "") -> str:
    return "  ".join(f"{name} {metrics[prefix + name]:.3f}" for name in SHOWN if prefix + name in metrics)
