"""Finds the rows whose prompts are openings of one dialogue, so that a step can compute that dialogue once."""

from collections.abc import Sequence

import xxhash

from frictive.data.chat.messages import Chat


def openings(prompt: Chat) -> tuple[int, ...]:
    """A hash of the prompt as far as its start and each of its lines. The last stands for all of it."""
    digest = xxhash.xxh3_64()
    hashes = [digest.intdigest()]
    for message in prompt.messages:
        digest.update(ascii([message["role"]]).encode())
        for line in message["content"].split("\n"):
            digest.update(ascii(line).encode())
            hashes.append(digest.intdigest())
    return tuple(hashes)


def longest_continuations(rows: Sequence[Sequence[int]]) -> list[int]:
    """From each row's `openings`, the hash of the longest prompt that starts with its own.

    Dialogues that only begin alike, say with a greeting, thus stay apart.
    """
    prompts = {hashes[-1] for hashes in rows}
    longest: dict[int, int] = {}
    for hashes in sorted(rows, key=len, reverse=True):
        for opening in prompts.intersection(hashes):
            longest.setdefault(opening, hashes[-1])
    return [longest[hashes[-1]] for hashes in rows]
