"""Whether the run that a folder holds is still the one that the command asks for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from frictive import distributed
from frictive.console import console
from frictive.errors import RolloutError, UserCodeError, UserError
from frictive.trainer.job import Job
from frictive.trainer.storage import digests
from frictive.trainer.storage.folder import ADVICE, METRICS, OR_RESTART, Folder

STEPS_COMPARED = 50  # of a run that has no digests


def check_unchanged(job: Job, folder: Folder, record: dict[str, Any]) -> None:
    """Raises if the tokens or the user's code have changed. Code whose error stopped the run may change."""
    if changed := digests.changes(record["digests"], job.digests, record.get("failed_in", ())):
        raise UserError(
            f"{folder.path} holds a run from before a change to {'; '.join(changed)}. "
            f"To keep that run, undo the change. {OR_RESTART}"
        )
    if not record["digests"] and _has_other_tokens(job, folder, record):
        console.print("This run began under an earlier release, and its rows now give other tokens than they did then.")


def as_it_began(job: Job, folder: Folder, record: dict[str, Any]) -> Job:
    """The job, with the router balance loss that the run began with. A run from release 0.3.0 had none."""
    before = record.get("router_aux_loss_coef", 0.0)
    given = job.settings.router_aux_loss_coef
    if given not in (None, before):
        raise UserError(f"{folder.path} holds another run (router_aux_loss_coef was {before}, now {given}). {ADVICE}")
    if job.router_aux_loss_coef and "router_aux_loss_coef" not in record and not record.get("finished"):
        console.print("This run began under a release that had no router balance loss, and goes on without one.")
    return replace(job, router_aux_loss_coef=before)


def check_model(folder: Folder) -> None:
    """Raises if a finished run's model is missing or damaged."""
    if lacking := _lacking(folder):
        raise UserError(
            f"The run in {folder.path} has finished, but {lacking} is missing or damaged. Put it back. {OR_RESTART}"
        )


@contextmanager
def blaming(folder: Folder, *parts: str) -> Iterator[None]:
    """If the block fails, records in run.json whose code is to blame, so that the user may fix it and resume.

    An error from a reward or an environment blames that code. Any other error blames `parts`.
    """
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, UserCodeError):
            parts = error.parts
        elif isinstance(error, RolloutError) and digests.METHOD in parts:  # a server failed
            raise
        if distributed.rank() == 0:  # the others may not have failed, so nothing here waits for them
            folder.describe(folder.record() | {"failed_in": parts})
        raise


def _has_other_tokens(job: Job, folder: Folder, record: dict[str, Any]) -> bool:
    """Whether the rows now give other tokens, as far as the logged counts of rows and tokens show."""
    if any(record["rows"][count] != getattr(job.data.account, count) for count in ("kept", "shortened")):
        return True
    logged = [line["tokens_flat"] for line in folder.lines(METRICS) if "tokens_flat" in line][:STEPS_COMPARED]
    return not job.method.sampled_per_row.completions and any(  # sampled tokens are not in the rows
        tokens != sum(job.data[row].token_count for row in rows)
        for tokens, rows in zip(logged, job.steps, strict=False)
    )


def _lacking(folder: Folder) -> str:
    """The path of a missing or damaged part of the model, or "" if there is none."""
    model = folder.model
    if not model.is_dir():
        return str(model)
    is_adapter = any(model.glob("adapter_*"))
    weights = ["adapter_model.safetensors" if is_adapter else "model.safetensors"]
    if (index := model / "model.safetensors.index.json").exists():
        try:
            weights = sorted(set(json.loads(index.read_text())["weight_map"].values()))
        except (ValueError, KeyError):
            return str(index)
    for name in weights:
        try:
            safe_open(model / name, "pt")  # it checks the file's length
        except (OSError, SafetensorError):
            return str(model / name)
    others = ("adapter_config.json" if is_adapter else "config.json", "tokenizer_config.json", "tokenizer.json")
    return next((str(model / name) for name in others if not (model / name).exists()), "")
