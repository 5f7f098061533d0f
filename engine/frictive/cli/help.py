"""The text of `--help`: each setting with its docstring, under a heading."""

import ast
import inspect
import shutil
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from frictive.cli.setting import Setting
from frictive.data import samples
from frictive.methods import Method
from frictive.options import flag

# Any other setting stands under METHOD or COMMAND. A test requires each of `Settings` to be named here.
HEADINGS = {
    "Model and data": "model reference data columns max_length",
    "The run": "epochs max_steps batch_size shuffle group_by_prompt seed",
    "Optimiser": "learning_rate lr_schedule warmup_steps weight_decay max_grad_norm adam_beta1 adam_beta2 adam_epsilon",
    "Added losses": "decision_weight router_aux_loss_coef",
    "LoRA": "lora_r lora_alpha lora_targets quantize",
    "Evaluation": "eval_data held_out eval_every eval_on_start eval_samples eval_sample_tokens keep_best patience",
    "Sampling": "group_size max_new_tokens temperature top_p top_k sampler vllm vllm_tensor_parallel_size",
    "Tools and environments": "tools environment max_turns max_result_tokens tool_timeout tools_on_main_thread",
    "Served models": "endpoint model_endpoint against_endpoint answerer_endpoint concurrency timeout thinking_tokens "
    "request",
    "Memory and precision": "precision ds max_tokens checkpointed_layers",
    "Output": "output output_dir json report_to cache_dir",
    "Checkpoints": "save_every save_last keep_checkpoints time_limit",
}
METHOD = "The method"
COMMAND = "This command"
GENERAL = {
    "--config FILE": "Read these settings from a YAML file. Flags override it. For training, TRL's files work too.",
    "-h, --help": "Show this text.",
}
INDENT = " " * 6
MAX_WIDTH = 120


def help_text(program: str, kind: type, settings: Mapping[str, Setting]) -> str:
    """`kind` is the dataclass whose docstring describes the command."""
    sections = {
        heading: {usage(setting): _with_default(setting) for setting in members}
        for heading, members in by_heading(settings).items()
    }
    sections["General"] = GENERAL

    required = [usage(setting) for setting in settings.values() if setting.is_required]
    paragraphs = [" ".join(["usage:", program, *required, "[FLAGS]"]), _wrapped(description(kind))]
    for heading, entries in sections.items():
        lines = [f"  {written}\n{_wrapped(text, INDENT)}".rstrip() for written, text in entries.items()]
        paragraphs.append("\n".join([f"{heading}:", *lines]))
    return "\n\n".join(filter(None, paragraphs))


def listing(program: str, what: str, choices: Mapping[str, str]) -> str:
    """The usage of a command whose first argument is one of the `choices`."""
    lines = [f"  {name:<13}{text}" for name, text in choices.items()]
    return "\n".join([f"usage: {program} {what.upper()} [--help]", "", f"{what.capitalize()}s:", *lines])


def by_heading(settings: Mapping[str, Setting]) -> dict[str, list[Setting]]:
    """In the order of HEADINGS, after the method's or the command's own settings."""
    sections: dict[str, list[Setting]] = {heading: [] for heading in (METHOD, COMMAND, *HEADINGS)}
    listed = [name for names in HEADINGS.values() for name in names.split() if name in settings]
    for name in dict.fromkeys([*listed, *settings]):
        sections[_heading(settings[name])].append(settings[name])
    return {heading: members for heading, members in sections.items() if members}


def _heading(setting: Setting) -> str:
    own = METHOD if issubclass(setting.owner, Method) else COMMAND
    if setting.name == "top_k" and own == COMMAND:  # there it counts retrieved passages
        return own
    return next((heading for heading, names in HEADINGS.items() if setting.name in names.split()), own)


def usage(setting: Setting) -> str:
    if setting.is_switch:
        return f"{flag(setting.name)}, {flag(f'no_{setting.name}')}"
    written = setting.label if setting.is_positional else f"{setting.label} {setting.placeholder}"
    return f"{written} ..." if setting.is_list else written


def description(kind: type) -> str:
    """The dataclass's docstring. Python gives one that has none its signature, which is left out."""
    text = str(kind.__doc__)
    return "" if text.startswith(f"{kind.__name__}(") else " ".join(text.split())


def meaning(setting: Setting) -> str:
    return " ".join(_docstrings(setting.owner).get(setting.name, "").split())


def default(setting: Setting) -> str:
    """As it would be typed. Empty for None, an empty value or a packaged sample, which the docstring explains."""
    value = setting.field.default
    if value is MISSING or value in (None, (), "") or str(value).startswith(str(Path(samples.__file__).parent)):
        return ""
    if setting.is_switch:
        return "on" if value else "off"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _with_default(setting: Setting) -> str:
    if setting.is_required:
        return f"{meaning(setting)} Required."
    return f"{meaning(setting)} Default: {default(setting)}." if default(setting) else meaning(setting)


@cache
def _docstrings(owner: type) -> dict[str, str]:
    """The string below each field, in the class or in the nearest parent that has one."""
    found: dict[str, str] = {}
    for parent in filter(is_dataclass, reversed(owner.__mro__)):
        with suppress(OSError, TypeError):  # its source cannot be found
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(parent))).body
            for statements in pairwise(ast.iter_child_nodes(definition)):
                match statements:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = text
    return found


def _wrapped(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size().columns, MAX_WIDTH)
    words = " ".join(text.split())
    return textwrap.fill(words, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
