"""Counts in messages, such as "1 row" and "2 rows"."""


def counted(count: int, noun: str) -> str:
    """`noun` is singular, and its plural must end in a plain "s"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
