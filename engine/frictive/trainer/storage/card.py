"""The saved model's README.md, in the form of a Hub model card. It is made to be published, so it holds no secret,
no server's address and no path.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from frictive.data.mixture import source_names, unweighted
from frictive.data.reading.files import EXTENSION
from frictive.markdown import escaped
from frictive.models.source import HUB_ID
from frictive.options import Sources, field_types
from frictive.plurals import counted
from frictive.trainer.job import INCIDENTAL, Job
from frictive.trainer.storage.folder import is_evaluation

CARD = "README.md"
ADAPTER = "This is a LoRA adapter for"
WHOLE_MODEL = "This is a fine-tuned version of"
# The free text that is shown. Any other, such as that of a user's own method, could be a secret.
NAMES = ("reward", "tools", "environment", "scorer", "lora_targets")


def model_card(job: Job, record: dict[str, Any], lines: list[dict[str, Any]]) -> str:
    """`record` is the run's, and `lines` are its metrics."""
    title = f"# {escaped(_public(job.source.base))}, trained with {escaped(job.method.name)}"
    sections = [
        f"---\n{yaml.safe_dump(_metadata(job), sort_keys=False)}---",
        title,
        _summary(job, record),
        "## Data",
        _data(job),
        "## Results",
        _results(lines, record["model_step"]),
        "## Settings",
        _table(("Setting", "Value"), _settings(job).items()),
        escaped(", ".join(f"{package} {version}" for package, version in record["versions"].items())),
    ]
    return "\n\n".join(sections) + "\n"


def copy_for_export(model: Path, exported: Path) -> None:
    """Copies the model's card, if it has one, and rewords it for a model whose adapter has been merged in."""
    card = (model / CARD).read_text("utf-8", errors="replace") if (model / CARD).is_file() else ""
    if "\ntags:\n- frictive\n" in card:  # PEFT leaves a blank form in a checkpoint
        card = card.replace("library_name: peft", "library_name: transformers", 1).replace(ADAPTER, WHOLE_MODEL, 1)
        (exported / CARD).write_text(card, "utf-8")


def _metadata(job: Job) -> dict[str, Any]:
    metadata = {
        "base_model": None if Path(job.source.base).is_absolute() else job.source.base,
        "library_name": "peft" if job.settings.lora_r else "transformers",
        "pipeline_tag": "text-classification" if job.method.scalar_head else "text-generation",
        "datasets": list(dict.fromkeys(filter(None, map(_hub_id, unweighted(job.settings.data or ()))))),
        "tags": ["frictive", job.method.name],
    }
    return {name: value for name, value in metadata.items() if value}


def _summary(job: Job, record: dict[str, Any]) -> str:
    opening = ADAPTER if job.settings.lora_r else WHOLE_MODEL
    sentences = [f"{opening} {_public(job.source.base)}, trained with {job.method.name} in Frictive."]
    if job.source.quantize:
        sentences.append("The base was in 4 bits (NF4), so load it that way to get the model that was trained.")
    if job.source.adapter:
        sentences.append(f"Training started from the adapter {_public(job.source.adapter)}.")
    if job.reference:
        sentences.append(f"The reference was {_public(job.reference.adapter or job.reference.base)}.")
    sentences.append(f"The run took {counted(record['last_step'], 'step')}.")
    if ends := record["earlier_ends"]:
        sentences.append(f"It was extended after step {' and step '.join(map(str, ends))}.")
    if job.criterion:
        sentences.append(f"These are the weights of step {record['model_step']}, which had {job.criterion}.")
    return escaped(" ".join(sentences))


def _data(job: Job) -> str:
    if not job.settings.data:
        return "The environment made the prompts."
    rows: list[tuple[Any, ...]] = [
        (name, source.weight, source.training, source.per_epoch, source.held_out)
        for name, source in zip(_data_names(job.settings.data), job.split.sources, strict=True)
    ]
    if job.settings.eval_data and job.eval_data:
        sources = job.eval_data.sources.tolist()
        names = _data_names(job.settings.eval_data)
        rows += [(name, "", 0, 0, sources.count(source)) for source, name in enumerate(names)]
    return _table(("Source", "Weight", "Training rows", "Rows in an epoch", "Held-out rows"), rows)


def _results(lines: list[dict[str, Any]], model_step: int) -> str:
    shown = [line for line in lines if is_evaluation(line) and line["step"] in (0, model_step)]
    if not shown:
        return f"No rows were held out. The last step's training loss was {lines[-1]['loss']:.4g}."
    names = [name for name in shown[-1] if name != "step"]
    header = ("Held-out metric", *(f"Step {line['step']}" if line["step"] else "Before training" for line in shown))
    return _table(header, [(name.removeprefix("eval_"), *(line.get(name, "") for line in shown)) for name in names])


def _settings(job: Job) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for owner in (job.method, job.settings):
        types = field_types(type(owner))
        for name, value in asdict(owner).items():
            if name in INCIDENTAL or name in job.method.incidental or value is None:
                continue
            if name in NAMES:
                shown[name] = ", ".join(_public(str(item)) for item in (value if isinstance(value, tuple) else [value]))
            elif isinstance(value, Real) or _is_choice(types[name]):
                shown[name] = str(value)
    return {name: text for name, text in shown.items() if text}


def _is_choice(hint: Any) -> bool:
    return any(get_origin(option) is Literal for option in (hint, *get_args(hint)))


def _data_names(sources: Sources) -> list[str]:
    pairs = zip(unweighted(sources), source_names(sources), strict=True)
    return [source if _hub_id(source) else name for source, name in pairs]


def _hub_id(given: str) -> str | None:
    name = given.partition(":")[0]
    is_on_hub = HUB_ID.fullmatch(name) and not EXTENSION.search(name) and not Path(name).parent.exists()
    return name if is_on_hub else None


def _public(given: str) -> str:
    """A name that is safe to publish: a Hub id, the last part of a path, or RUN/model for a run's model."""
    if _hub_id(given):
        return given
    path = Path(re.sub(r"\A\w+://.*", "a server", given))
    return f"{path.parent.name}/{path.name}" if (path.parent / "run.json").exists() else path.name


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[escaped(f"{value:.4g}" if isinstance(value, float) else str(value)) for value in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))
