"""Tokenises text as the tokenizer does, except that a control token typed inside a message stays plain text."""

import re
from bisect import bisect_right
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xxhash
from tokenizers import AddedToken, Tokenizer, normalizers

from frictive.data.chat.words import Words, cuts_at_spaces, encode_whole
from frictive.errors import UnusableRow

# A Unicode noncharacter. Inside a control token's spelling it defeats the match, which comes before normalising,
# and the normaliser then deletes it: what is left is tokenised as the plain text that it is.
BREAK = "\ufdd0"
MARK = "\ufdd1"  # another, which no template strips, to find a place in a rendering
SPLIT = "\ufdd2"  # one that no token reaches across
CURSOR = "\ufdd3"  # and one for the place in a begun reply where the model takes over
_RESERVED = re.compile(f"[{BREAK}{MARK}{SPLIT}{CURSOR}]")
NEAR = 64  # characters, more than a token spans


class Tokens:
    def __init__(self, tokenizer: Any, frame: str) -> None:
        """`frame` is a rendered conversation: the added tokens in it are control tokens, marked special or not."""
        description = tokenizer.backend_tokenizer.to_str()
        self.digest = xxhash.xxh3_128_hexdigest(description.encode())
        self._backend = backend = Tokenizer.from_str(description)
        backend.no_padding()
        backend.no_truncation()
        self._tokenize = Words(backend).encode if cuts_at_spaces(backend) else partial(encode_whole, backend)
        self._before_text, self._after_text = _around_text(backend)
        added = backend.get_added_tokens_decoder()
        control = {i: t for i, t in added.items() if t.special or (t.content.strip() and t.content in frame)}
        self._normalized_control = [token for token in control.values() if token.normalized]
        self._control_ids = [i for i in control if i != tokenizer.unk_token_id]
        self._control = any_of([token.content for token in control.values()])
        self._is_counted = {added[i].content for i in self._control_ids}.__contains__
        # No merge crosses these, so the text from one to the next is tokenised once for all branches and rows.
        seams = [
            token.content
            for token in control.values()
            if not (token.lstrip or token.single_word or (token.normalized and backend.normalizer))
        ]
        self._seams = any_of([*seams, SPLIT])
        self._seam = next(iter(seams), "")
        self._piece = lru_cache(maxsize=256)(self._encode)

    def escape(self, value: Any) -> Any:
        """A copy of a message, or of any nest of lists and dictionaries, in which every string is only text."""
        if isinstance(value, str):
            text = value if value.isascii() else _RESERVED.sub("", value)
            return self._control.sub(_with_break, text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def rendered(self, text: str) -> np.ndarray:
        """The tokens of a rendered chat template, which adds its own special tokens."""
        return self.located(text, [])[0]

    def located(self, text: str, offsets: list[int]) -> tuple[np.ndarray, list[int]]:
        """The tokens of rendered text, and for each character offset, the index of the first token not before it."""
        starts = [0, *(match.start() for match in self._seams.finditer(text, 1))]
        pieces = [self._piece(text[start:end]) for start, end in pairwise([*starts, len(text)])]
        counts = [0, *accumulate(map(len, pieces))]
        indices = []
        for offset in offsets:
            if offset == len(text):
                indices.append(counts[-1])
                continue
            piece = bisect_right(starts, offset) - 1
            indices.append(counts[piece] + common_prefix(self._piece(text[starts[piece] : offset]), pieces[piece]))
        return np.concatenate(pieces), indices

    def merge(self, first: str, second: str) -> bool:
        """Whether the last tokens of the first text change when the second follows it."""
        alone = self.rendered(first[-NEAR:])
        return common_prefix(alone, self.rendered(first[-NEAR:] + second[:NEAR])) < len(alone)

    def plain(self, text: str) -> np.ndarray:
        """The tokens of text that no template wraps, with the tokenizer's BOS unless the text spells it already."""
        ids = np.concatenate([self._before_text, self._tokenize(text), self._after_text])
        return ids[1:] if len(self._before_text) and len(ids) > 1 and ids[0] == ids[1] else ids

    @cached_property
    def _lenient(self) -> Tokenizer:
        """For text with a BREAK. Most data has none, and a large tokenizer takes a while to copy."""
        lenient = Tokenizer.from_str(self._backend.to_str())
        # A token that is matched after normalising would be found once BREAK is gone.
        lenient.add_tokens([*map(_unnormalized, self._normalized_control)])
        own = [self._backend.normalizer] if self._backend.normalizer else []
        lenient.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        return lenient

    def _encode(self, text: str) -> np.ndarray:
        if text.startswith(SPLIT):  # read after a control token, as the start of a text may get a space
            return self._encode(self._seam + text[1:])[len(self._encode(self._seam)) :]
        if BREAK not in text:
            return self._tokenize(text)
        ids = encode_whole(self._lenient, text)
        if np.isin(ids, self._control_ids).sum() > sum(map(self._is_counted, self._control.findall(text))):
            raise UnusableRow("a message spells a control token, and this tokenizer cannot read that as text")
        return ids


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    first = int((a[:length] != b[:length]).argmax()) if length else 0
    return first if length and a[first] != b[first] else length


def _with_break(control: re.Match[str]) -> str:
    return control[0][0] + BREAK + control[0][1:]


def _around_text(backend: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The special tokens that the tokenizer adds before any text, and those that it adds after it."""
    encoding = backend.encode("a")
    own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    ids = np.array(encoding.ids, np.int32)
    return ids[: own[0]], ids[own[-1] + 1 :]


def _unnormalized(token: AddedToken) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)


def any_of(spellings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
