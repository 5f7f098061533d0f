"""Tokenising a word at a time, so that a word that comes again costs only a look-up.

Byte-level tokenizers first cut a text with a regular expression, and no token crosses a cut. If that expression always
cuts before the space that follows a word, then a text's tokens are exactly those of its words, one after the other.
"""

import json
import re

import numpy as np
from tokenizers import Tokenizer

# From one such cut to the next: any whitespace, and then all up to the next space that follows a visible character.
WORD = re.compile(r"\s*\S*(?:[^\S ]\s*\S*)*")
LONGEST_KEPT = 32  # characters in a word
MOST_KEPT = 2**17  # words, which take about 25 MB
# The expressions of Llama 3, Qwen 2 and Qwen 3.5. None can match a visible character together with a space after it.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
KNOWN_EXPRESSIONS = [
    f"{_CONTRACTIONS}|{visible}|{_WHITESPACE}"
    for visible in (
        r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    )
]


class Words(dict[str, bytes]):
    """The tokens of the words seen so far, as the bytes of an int32 array. For a tokenizer that `cuts_at_spaces`."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(bytearray().join(map(self.__getitem__, WORD.findall(text))), np.int32)

    def __missing__(self, word: str) -> bytes:
        tokens = encode_whole(self._backend, word).tobytes()
        if len(self) >= MOST_KEPT:
            self.clear()
        if len(word) <= LONGEST_KEPT:
            self[word] = tokens
        return tokens


def encode_whole(backend: Tokenizer, text: str) -> np.ndarray:
    return np.array(backend.encode(text, add_special_tokens=False).ids, np.int32)


def cuts_at_spaces(backend: Tokenizer) -> bool:
    """Whether a text is sure to have the tokens of its words. For any set-up that is not known, the answer is no."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added):
        return False
    if getattr(backend.model, "dropout", None) or any(step["type"] != "NFC" for step in _steps(backend.normalizer)):
        return False
    steps = [step for step in _steps(backend.pre_tokenizer) if step["type"] != "Digits"]
    match steps:
        case [{"type": "ByteLevel", "use_regex": True}]:  # GPT-2's expression
            return True
        case [{"pattern": {"Regex": expression}, "behavior": "Isolated", "invert": False}, {"type": "ByteLevel"}]:
            return expression in KNOWN_EXPRESSIONS
    return False


def _steps(component: object) -> list[dict]:
    """Of a normaliser or a pre-tokenizer, as tokenizer.json describes them."""
    if component is None:
        return []
    described = json.loads(component.__getstate__())  # type: ignore[arg-type]
    return described.get("normalizers", described.get("pretokenizers", [described]))
