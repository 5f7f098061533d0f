"""The ways in which work ends early without being a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can fix. The command prints the message and exits with status 2."""


class Mistakes:
    """Gathers a user's mistakes, so that one message names them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as mistake:
            self.add(str(mistake))

    def raise_any(self) -> None:
        if len(self.messages) > 1:
            raise UserError("\n  - ".join([f"There are {len(self.messages)} mistakes:", *self.messages]))
        if self.messages:
            raise UserError(self.messages[0])


class UnsupportedByVLLM(UserError):
    """vLLM cannot sample this model in the training process. `--sampler auto` then takes the built-in sampler."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"vLLM cannot sample in this process, since {reason}. Pass --sampler builtin.")
        self.reason = reason


class UnusableRow(Exception):
    """A row that parses but cannot be trained on. It is skipped, and counted under the message."""


class Stopped(Exception):
    """A run ended early because it was asked to, and the same command resumes it."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


class RolloutError(UserError):
    """A reward or a server failed. The weights are as the last step left them, so that step is saved."""


class UserCodeError(RolloutError):
    """A reward or an environment failed. These `parts` of the run may be edited before it resumes."""

    def __init__(self, message: str, parts: tuple[str, ...]) -> None:
        super().__init__(message)
        self.parts = parts
