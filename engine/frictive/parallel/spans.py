"""Runs of consecutive elements in a flattened tensor, which is how ZeRO and checkpoints divide a weight."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, order=True)
class Span:
    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start)

    def overlap(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))

    def relative_to(self, outer: "Span") -> "Span":
        """The same elements, counted from the start of a span that contains them."""
        return Span(self.start - outer.start, self.stop - outer.start)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[self.start : self.stop]


@dataclass(frozen=True)
class Shard:
    """Part of a named tensor."""

    name: str
    start: int  # the index of its first value in the flattened tensor
    values: Tensor  # [elements]
