"""Cuts the manual's commands down to a few steps, or to the parsing of their flags."""

import os
import sys
from dataclasses import fields, replace
from functools import wraps

import tyro

from frictive.api import functions, registry
from frictive.cli import flags
from frictive.inference.access import Access
from frictive.methods import Method, Online

MAX_OFFLINE_STEPS = 20
ONLINE = {"max_steps": 2, "batch_size": 2, "group_size": 2, "max_new_tokens": 4, "sft_steps": 1}
BUILD = {"dialogues": 8}
EVALUATE = {"episodes": 2, "max_new_tokens": 4}


def install():
    """Before any module has imported these functions by name."""
    functions.train = _short_training(functions.train)
    functions.build = _short_task(functions.build, registry.BUILDS, BUILD)
    functions.evaluate = _short_task(functions.evaluate, registry.EVALUATIONS, EVALUATE)
    Access.teacher = _scripted(Access.teacher)
    flags.parse = _may_end_after(flags.parse)
    tyro.cli = _may_end_after(tyro.cli)


def _short_training(train):
    @wraps(train)
    def short(method, **settings):
        method_class = registry.method_class(type(method) if isinstance(method, Method) else method)
        if issubclass(method_class, Online):
            names = {"max_steps", "batch_size", *(field.name for field in fields(method_class))}
            settings |= {name: value for name, value in ONLINE.items() if name in names}
        elif settings.get("max_steps"):
            settings["max_steps"] = min(settings["max_steps"], MAX_OFFLINE_STEPS)
        return train(method, **settings)

    return short


def _short_task(run, tasks, limits):
    @wraps(run)
    def short(kind, **settings):
        names = {field.name for field in fields(registry.lookup(kind, tasks, "kind"))}
        return run(kind, **settings | {name: value for name, value in limits.items() if name in names})

    return short


def _scripted(teacher):
    """A model with random weights gives no answer that can be read, so the scripted server answers for it."""

    def scripted(access, *arguments, **options):
        return teacher(replace(access, endpoint=os.environ["MANUAL_TEACHER"]), *arguments, **options)

    return scripted


def _may_end_after(parse):
    @wraps(parse)
    def parse_and_end(*arguments, **options):
        parsed = parse(*arguments, **options)
        is_one_value = options.get("add_help") is False  # `flags.parse` has tyro read each value alone
        if os.environ.get("MANUAL_PARSE_ONLY") and not is_one_value:
            sys.exit(0)
        return parsed

    return parse_and_end
