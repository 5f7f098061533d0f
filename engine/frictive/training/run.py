"""A run, from a prepared job to a saved model."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from frictive.data.example import Example
from frictive.training import cpu, curves, deepspeed_config, memory, models, ranks
from frictive.training.console import console, progress
from frictive.training.engine import Engine, shape
from frictive.training.folder import Folder, default_folder
from frictive.training.job import Job
from frictive.training.loop import Loop, Metrics
from frictive.training.policy import Policy
from frictive.training.reference import Cache, Reference
from frictive.training.saving import save_model
from frictive.tree.probe import probe

PACKAGES = ("frictive", "torch", "triton", "transformers", "deepspeed", "peft")
SHOWN = ("loss", "accuracy", "margin")


def train(job: Job) -> Path:
    """Returns the saved model's folder. A run that has finished already is left as it is."""
    folder = Folder(job.settings.output_dir or default_folder(job.method.name, job.settings.model, job.identity))
    try:
        if ranks.on_first(lambda: folder.claim(job.identity)).get("finished"):
            console.print(f"This run has finished already. Its results are in {folder.path}")
        else:
            _run(job, folder)
            console.print(f"The model, metrics.jsonl, run.json and curves.png are in {folder.path}")
    finally:
        folder.release()
    return folder.model


def start(job: Job) -> tuple[Loop, dict[str, Any]]:
    """Loads the policy and scores the reference. Returns the loop, and the facts of both for `run.json`."""
    settings, config = job.settings, job.source.config.get_text_config()
    dtype, free = models.DTYPES[str(settings.precision)], memory.free_bytes()
    model = models.load_policy(job.source, settings, dtype)
    if ranks.device().type == "cpu":
        cpu.keep_freed_memory()
        cpu.use_onednn(model)
    parameters = sum(shape(p).numel() for p in model.parameters())
    trained = sum(shape(p).numel() for p in model.parameters() if p.requires_grad)
    ds = deepspeed_config.complete(
        job.ds,
        settings,
        steps=len(job.steps),
        ranks=ranks.count(),
        hidden=config.hidden_size,
        keep_gathered=parameters * dtype.itemsize < free / 3,
    )
    engine = Engine(model, ds, settings, len(job.steps), deepspeed_config.adam_options(job.ds))
    longest = max(data.longest for data in (job.data, job.eval_data) if data)
    scorer = engine.run(partial(probe, longest=longest, device=ranks.device()))
    engine.release()
    if scorer.why_unshared:
        console.print(f"This model trains without sharing tokens, because {scorer.why_unshared}.")
    max_tokens = settings.max_tokens or memory.max_tokens(
        config, parameters, trained, dtype.itemsize, free, settings.gradient_checkpointing
    )
    policy = Policy(engine, scorer, max_tokens)
    console.print(
        f"{job.method.name}: {len(job.steps)} steps of {settings.batch_size} rows on {ranks.count()} "
        f"{ranks.device().type} rank(s), ZeRO-{deepspeed_config.explicit(ds, 'zero_optimization.stage') or 0}, "
        f"{settings.precision}, {trained:,} of {parameters:,} weights, up to {max_tokens} tokens a micro-batch\n"
        f"AdamW: learning rate {settings.learning_rate:g} ({settings.lr_schedule}, {settings.warmup_steps} warm-up "
        f"steps), weight decay {settings.weight_decay:g}, clipping at {settings.max_grad_norm:g}"
    )

    began = time.perf_counter()
    reference = _reference(job, policy) if job.method.uses_reference else None
    facts = {
        "deepspeed": ds,
        "max_tokens": max_tokens,
        "layout": scorer.layout,
        "fused_head": scorer.head is not None,
        "reference_tokens_computed": reference.tokens_computed if reference else 0,
        "reference_seconds": time.perf_counter() - began,
    }
    return Loop(job.method, policy, reference), facts


def _reference(job: Job, policy: Policy) -> Reference:
    def used() -> Iterator[Example]:
        yield from (job.data[row] for row in np.unique(np.concatenate(job.steps)))
        if job.eval_data:
            yield from (job.eval_data[row] for row in range(len(job.eval_data)))

    root, precision = Path(str(job.settings.cache_dir)), str(job.settings.precision)
    reference = Reference(ranks.on_first(lambda: Cache.open(root, job.fingerprint, precision)))
    if missing := reference.recall(used()):
        reference.compute(used(), missing, policy)
    return reference


def _run(job: Job, folder: Folder) -> None:
    loop, facts = start(job)
    record = {
        "finished": False,
        "method": job.method.name,
        "settings": asdict(job.settings) | asdict(job.method),
        "identity": job.identity,
        "versions": {package: version(package) for package in PACKAGES},
        "ranks": ranks.count(),
        "rows": vars(job.data.account),
        "eval_rows": job.eval_data and vars(job.eval_data.account),
        **facts,
    }
    ranks.on_first(lambda: folder.describe(record))
    ranks.on_first(folder.clear_metrics)

    last, every = len(job.steps), job.settings.eval_every
    with progress("step", last) as advance:
        for step, metrics in enumerate(loop.train(job.data, job.steps), 1):
            ranks.on_first(partial(folder.log, {"step": step} | metrics))
            advance(1, _brief(metrics))
            if job.eval_data and (step == last or (every and step % every == 0)):
                held_out = loop.evaluate(job.eval_data)
                ranks.on_first(partial(folder.log, {"step": step} | held_out))
                console.print(f"held out, after step {step}: {_brief(held_out, 'eval_')}")

    save_model(loop.policy.engine.model, job.encoder.tokenizer, folder.model)
    title = f"{job.method.name} on {Path(job.settings.model).name}"
    ranks.on_first(lambda: curves.plot(folder.lines(), title, folder.path / "curves.png"))
    ranks.on_first(lambda: folder.describe(record | {"finished": True}))


def _brief(metrics: Metrics, prefix: str = "") -> str:
    return "  ".join(f"{name} {metrics[prefix + name]:.3f}" for name in SHOWN if prefix + name in metrics)
