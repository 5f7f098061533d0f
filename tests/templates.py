"""The chat templates that TRL ships, each on the tiny tokenizer with its family's marker tokens."""

import re
from functools import cache
from importlib.resources import files

import numpy as np

import tiny
from frictive.data.encoder import Encoder
from frictive.data.row import Row

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(path.name[:-6] for path in FOLDER.iterdir() if re.fullmatch(r"(?!.*_training).*\.jinja", path.name))
MARKER = r"〈\|EOS\|〉|<[|｜][^<>\s'\"]+>|<\w+\|>|</?[a-z_]+>|\[/?[A-Z_]{4,}\]"
BUILT_FROM_PARTS = ["<|system|>", "<|user|>", "<|assistant|>"]
GLM_STOPS = ["<|user|>", "<|observation|>"]


def tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    result = tiny.tokenizer(source)
    markers = sorted({*re.findall(MARKER, source), *BUILT_FROM_PARTS})
    result.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    result.add_tokens([marker for marker in markers if re.search("think|tool_", marker)])  # not special, as in Qwen
    result.add_tokens([marker for marker in markers if not re.search("think|tool_", marker)], special_tokens=True)
    return result


@cache
def encoder(name, max_length=100_000):
    made = tokenizer(name)
    return Encoder(made, max_length, stops=made.convert_tokens_to_ids(GLM_STOPS) if name.startswith("glm") else ())


def encoded(method, name, **fields):
    return method.encode(Row("a.jsonl, line 1", fields), encoder(name)).sequences


def spans(sequence):
    return np.flatnonzero(np.diff(sequence.scored, prepend=False, append=False)).reshape(-1, 2).tolist()


def scored_text(tokenizer, *sequences):
    return [tokenizer.decode(one.tokens[start:end]) for one in sequences for start, end in spans(one)]
