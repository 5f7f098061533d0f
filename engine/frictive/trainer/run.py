"""A run, from a prepared job to a saved model."""

from collections.abc import Iterator, Sequence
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
from frictive.plurals import counted
from frictive.servers.addresses import concealed
from frictive.trainer.callbacks import Callback, Callbacks
from frictive.trainer.checkpointer import Checkpointer
from frictive.trainer.evaluator import Evaluator
from frictive.trainer.finishing import finish
from frictive.trainer.job import Job, check_ranks_agree, on_date
from frictive.trainer.logbook import Logbook, brief
from frictive.trainer.loop import Loop, Metrics, Step
from frictive.trainer.startup import start
from frictive.trainer.stopping import Watch, watching
from frictive.trainer.storage import checkpoints, digests, further, resuming, trackers
from frictive.trainer.storage.folder import COMPLETIONS, METRICS, Folder, Run, default_folder

PACKAGES = ("frictive", "torch", "triton", "transformers", "deepspeed", "peft")


def train(job: Job, callbacks: Sequence[Callback] = ()) -> Run:
    """Starts or resumes the run. One that has finished is left as it is, unless the job is longer."""
    folder = Folder(job.settings.output_dir or default_folder(job.method.name, job.settings.model, job.identity))
    try:
        record = distributed.on_rank_zero(partial(folder.claim, job.identity))
        if first_day := distributed.on_rank_zero(partial(_first_day, job, record)):
            job = on_date(job, first_day)
        check_ranks_agree(job.digests)
        if record:
            distributed.on_rank_zero(partial(resuming.check_unchanged, job, folder, record))
            job = resuming.as_it_began(job, folder, record)
            for path in (folder.path, folder.checkpoints):
                distributed.on_rank_zero(partial(checkpoints.remove_leftovers, path))
        if record.get("finished"):
            distributed.on_rank_zero(partial(resuming.check_model, folder))
            record = further.reopened(job, folder, record)
        if record.get("finished"):
            console.print(f"This run has finished already. Its results are in {folder.path}")
            stopped_at = None
        else:
            with watching(job.settings.seconds_allowed) as watch, ExitStack() as cleanup:
                stopped_at = _run(job, folder, record.get("earlier_ends", []), watch, Callbacks(callbacks), cleanup)
        metrics = distributed.on_rank_zero(partial(folder.lines, METRICS))
    finally:
        folder.release()
    model_dir = stopped_at / "model" if stopped_at else folder.model
    return Run(folder.path, model_dir, metrics, finished=not stopped_at)


def _first_day(job: Job, record: dict[str, Any]) -> date | None:
    return date.fromisoformat(record["template_date"]) if record.get("template_date") else job.encoder.template.today


def _run(
    job: Job, folder: Folder, earlier_ends: list[int], watch: Watch, callbacks: Callbacks, cleanup: ExitStack
) -> Path | None:
    """Returns the checkpoint at which a callback stopped the run, if one did.

    `earlier_ends` are the steps at which it had finished, before it was made longer.
    """
    checkpoint = checkpoints.latest(folder.checkpoints)
    done = checkpoint.step if checkpoint else 0
    # This scores the reference before a checkpoint replaces the weights.
    loop, facts = start(job, watch, folder, cleanup, resuming=checkpoint is not None)
    if checkpoint:
        console.print(f"Resuming after step {done}, from {checkpoint.path}")
        loop.dummy_step()
        checkpoint.restore(loop.engine)
    if done in earlier_ends:
        loop.engine.follow_schedule()
        console.print(f"The learning rate follows the longer run's schedule, from {loop.engine.learning_rate:.3g}.")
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
        "earlier_ends": earlier_ends,
        "rows": vars(job.data.account),
        "eval_rows": job.eval_data and vars(job.eval_data.account),
        "sources": [vars(source) for source in job.split.sources],
        **facts,
    }
    distributed.on_rank_zero(lambda: folder.describe(record))
    distributed.on_rank_zero(lambda: folder.keep_logs(done))
    checkpointer = Checkpointer(job, loop.engine, folder, done)
    with trackers.reporting(job.settings.report_to, folder.path, concealed(job.identity), done) as reporting:
        logbook = Logbook(folder, reporting, callbacks)
        try:
            evaluator = Evaluator(loop, checkpointer, logbook)
            last_step = _train_steps(loop, checkpointer, evaluator, logbook, watch)
        except (Stopped, UserError):  # every rank has it
            loop.engine.close()
            raise
    if last_step:
        finish(loop, checkpointer, evaluator.best, record, last_step)
    loop.engine.close()
    if callbacks.error:
        raise callbacks.error
    return None if last_step else checkpoints.path_of(folder.checkpoints, checkpointer.saved_step)


def _train_steps(
    loop: Loop, checkpointer: Checkpointer, evaluator: Evaluator, logbook: Logbook, watch: Watch
) -> int | None:
    """Returns the step with which the run ends, or None if a callback stopped it before."""
    job = checkpointer.job
    folder = checkpointer.folder
    done = checkpointer.saved_step
    last = len(job.steps)
    loop.feed.resume()

    def trained() -> Iterator[tuple[Step, Metrics]]:
        with resuming.blaming(folder, digests.METHOD):
            yield from loop.train(done)

    evaluator.evaluate_if_due(done)
    if evaluator.is_out_of_patience:
        return done
    try:
        with progress("step", last, done) as advance:
            for step, metrics in trained():
                done += 1
                margin_squared = metrics.pop("margin_squared", None)  # a step of silent rows has none
                if done == 1 and margin_squared is not None:
                    metrics |= _rounding_noise(job, margin_squared**0.5)
                loop.feed.check_metrics(metrics)
                logbook.metrics(done, metrics)
                distributed.on_rank_zero(partial(folder.log, COMPLETIONS, done, step.samples))
                advance(1, brief(metrics))
                loop.feed.after_step(step, {"step": done} | metrics)
                if done < last:
                    evaluator.evaluate_if_due(done)
                checkpointer.save_if_due(done, resumable=step.resumable)
                if evaluator.is_out_of_patience:
                    waited = counted(job.settings.patience or 0, "evaluation")
                    console.print(f"No gain in {waited}, so the run ends at step {done}.")
                    return done
                can_stop = done < last and step.resumable
                interruption = watch.reason() if can_stop else None
                if interruption or (can_stop and logbook.callbacks.should_stop):
                    checkpointer.save(done)
                    console.print(f"Saved step {done} of {last} in {folder.checkpoints}")
                    if interruption:
                        raise interruption
                    return None
        evaluator.evaluate_if_due(done)
    except RolloutError:
        if done > checkpointer.saved_step and step.resumable:
            checkpointer.save(done)
        raise
    return done


def _rounding_noise(job: Job, noise: float) -> Metrics:
    """At step 1 the policy equals the reference, so any margin is rounding error. `noise` is its root mean square."""
    aimed = job.method.aimed_margin
    if job.settings.precision == "fp32" or job.reference or not aimed:
        return {}
    advice = " Lower --beta, or use --precision fp32." if noise > aimed / 5 else ""
    console.print(
        f"{job.settings.precision} rounding moves a margin by {noise:.2g}, and the loss aims for a margin of "
        f"{aimed:.2g}.{advice}"
    )
    return {"margin_noise": noise, "margin_aimed_at": aimed}
