import re
import threading
from functools import lru_cache, partial

import numpy as np
import pytest
import torch

import tiny
from frictive.user_code.content_hash import content_digests


def typed_in(source, cell="cell"):
    """The `reward` that a notebook's cell defines."""
    namespace = {"__name__": "__main__", "np": np, "torch": torch, "re": re, "threading": threading}
    namespace |= {"partial": partial, "lru_cache": lru_cache}
    exec(compile(source, cell, "exec"), namespace)
    return content_digests(namespace["reward"])


@pytest.mark.parametrize(
    "source",
    [
        "first, second = (lambda c: 1), (lambda c: 2); reward = [first, second][@ - 1]",
        "reward = (lambda k: lambda c: k)(@)",
        "reward = lambda c, k=@: k",
        "K = {'a': [@]}\nreward = lambda c: [K for _ in c]",
        "def inner(n): return inner(n - 1) if n else @\nreward = lambda c: inner(3)",
        "@@lru_cache\ndef inner(): return @\nreward = lambda c: inner()",
        "@@torch.no_grad()\ndef reward(c): return @",
        "reward = partial(lambda c, k: k, k=@)",
        "class R:\n  def __call__(self, c): return @\nreward = R()",
        "class R:\n  def __init__(s, k): s.k, s.lock = k, threading.Lock()\n  def f(s, c): return s.k\nreward = R(@).f",
        "A = np.zeros(5000); A[2500] = @\nreward = lambda c: A",
        "M = torch.nn.Linear(2, 2, bias=False).bfloat16(); M.weight.data.fill_(@)\nreward = lambda c: M",
        "P = re.compile('x' * 300 + '@')\nreward = lambda c: P",
        "S = {'a', 'b', '@'}\nreward = lambda c: S",
    ],
)
def test_the_hash_follows_what_a_function_computes_and_not_where_it_stands(source):
    first, second = (re.sub("@(@?)", lambda found, k=k: found[1] or k, source) for k in "12")
    assert typed_in(first) == typed_in("\n\nunread = 3\n" + first, "another cell")
    assert typed_in(first) != typed_in(second)


@pytest.mark.parametrize(
    "body",
    [
        "import grading.rules",
        "from grading import rules",
        "from grading.rules import score",
        "return lambda: __import__('grading.rules')",
        "import importlib; importlib.import_module('grading.rules')",
    ],
)
def test_the_hash_follows_local_modules_that_a_function_imports_in_its_body(body, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading/__init__.py").touch()
    (tmp_path / "grading/rules.py").write_text("from .points import score")
    source = f"def reward(c):\n  import json\n  {body}"
    digests = []
    for score in (1, 2, 1):
        (tmp_path / "grading/points.py").write_text(f"score = {score}")
        digests.append(typed_in(source))
    assert digests[0] == digests[2] != digests[1]


def test_a_tokenizer_keeps_its_hash_through_a_call_but_not_through_a_new_token():
    tokenizer = tiny.tokenizer()

    def reward(text):
        return tokenizer([text], truncation=True, padding=True, max_length=2)

    before = content_digests(reward)
    reward("A few words")
    assert content_digests(reward) == before
    tokenizer.add_tokens(["<new>"])
    assert content_digests(reward) != before
