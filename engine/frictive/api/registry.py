"""The built-in methods, builds and evaluations by name. Each has a class, imported on demand, and a summary."""

import inspect
import os
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from frictive.errors import UserError
from frictive.options import nearest, with_home
from frictive.user_code.plugins import module_at

if TYPE_CHECKING:
    from frictive.methods import Method

FPO = {
    "far": ("frictive.papers.fpo.methods:FAR", "FPO: PPO with a reward for friction"),
    "grfr": ("frictive.papers.fpo.methods:GRFR", "FPO: GRPO with a reward for friction"),
    "fpp": ("frictive.papers.fpo.methods:FPP", "FPO: DPO on reflective and direct replies"),
}
METHODS = {
    "faaf": ("frictive.methods:FAAF", "Frictional Agent Alignment Framework: intervene when beliefs conflict"),
    "dpo": ("frictive.methods:DPO", "Direct Preference Optimisation, and its variants"),
    "ipo": ("frictive.methods:IPO", "Identity Preference Optimisation"),
    "kto": ("frictive.methods:KTO", "Kahneman-Tversky Optimisation, on replies labelled good or bad"),
    "simpo": ("frictive.methods:SimPO", "Simple Preference Optimisation, with no reference"),
    "orpo": ("frictive.methods:ORPO", "Odds Ratio Preference Optimisation, with no reference"),
    "sft": ("frictive.methods:SFT", "supervised fine-tuning"),
    "reward": ("frictive.methods:Reward", "a Bradley-Terry reward model"),
    "grpo": ("frictive.methods:GRPO", "Group Relative Policy Optimisation, and its variants"),
    "ppo": ("frictive.methods:PPO", "Proximal Policy Optimisation"),
    "fpo": (FPO["grfr"][0], "Frictive Policy Optimisation, with --method grfr (the default), far or fpp"),
    **FPO,
    "retas": ("frictive.papers.retas.method:ReTAS", "learn to explain a failure alike as actor and as observer"),
}
BUILDS = {
    "faaf": ("frictive.papers.faaf.build_faaf:BuildFAAF", "frictive states and pairs, from transcripts"),
    "scripted": ("frictive.papers.faaf.build_scripted:BuildScripted", "pairs and silences, from scripted groups"),
    "fpp": ("frictive.papers.fpo.build_fpp:BuildFPP", "pairs of a reflective and a direct reply, from contexts"),
    "attribution": ("frictive.papers.retas.build_attribution:BuildAttribution", "labelled cases, from FinQA or Spider"),
    "tas": ("frictive.papers.retas.build_tas:BuildTAS", "ReTAS's reasoning traces, from labelled cases"),
    "afb": ("frictive.papers.retas.build_afb:BuildAFB", "traces of ambiguous failures"),
}
ENVIRONMENTS = {
    "weights": ("frictive.papers.faaf.groups.environments:Weights", "a scripted group infers the weights of blocks"),
    "wason": ("frictive.papers.faaf.groups.environments:Wason", "a scripted group chooses which cards to turn"),
}
EVALUATIONS = {
    "judge": ("frictive.papers.faaf.eval_judge:EvalJudge", "two models' interventions, before a judge"),
    "reward": ("frictive.papers.faaf.eval_reward:EvalReward", "two models' interventions, by a reward model"),
    "roleplay": ("frictive.papers.faaf.eval_roleplay:EvalRoleplay", "simulated groups, with and without the agent"),
    "timing": ("frictive.papers.faaf.eval_timing:EvalTiming", "whether a friction agent speaks at the right moments"),
    "friction": ("frictive.papers.fpo.eval_friction:EvalFriction", "needless and missed interventions"),
    "scorer": (
        "frictive.papers.fpo.eval_friction:EvalScorer",
        "how well a friction scorer tells good from bad replies",
    ),
    "attribution": (
        "frictive.papers.retas.eval_attribution:EvalAttribution",
        "where a model places blame, from each role",
    ),
    "arena": ("frictive.papers.retas.eval_arena:EvalArena", "a seller's profit, with each way of reflecting"),
}


def lookup(name: object, table: Mapping[str, tuple[str, str]], what: str) -> type:
    if not isinstance(name, str) or name not in table:
        advice = nearest(str(name).lower(), table)
        raise UserError(f"There is no {what} {name!r:.60}.{advice} The choices are {', '.join(table)}.")
    return resolve_name(table[name][0])


def method_class(method: object) -> type["Method"]:
    """The method's class, given a built-in method's name, a Python file, or the class itself."""
    from frictive.methods import Method
    from frictive.methods.checks import checked_definition

    if isinstance(method, type) and issubclass(method, Method):
        return checked_definition(method)
    if isinstance(method, str | os.PathLike) and str(method).endswith(".py"):
        return checked_definition(_defined_in(with_home(str(method))))
    return lookup(method, METHODS, "method")


def _defined_in(file: str) -> type["Method"]:
    from frictive.methods import Method

    module = module_at(file)
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]
    methods = [kind for kind in classes if issubclass(kind, Method) and not inspect.isabstract(kind)]
    if len(methods) != 1:
        raise UserError(f"{file} must define one complete subclass of frictive.methods.Method, not {len(methods)}.")
    return methods[0]
