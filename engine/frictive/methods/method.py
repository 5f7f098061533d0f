"""What every method says: which sequences a row becomes, and what the loss is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from frictive.data.encoder import Encoder
from frictive.data.example import Sequence
from frictive.data.row import Row
from frictive.tree.scores import Scores
from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class Method(ABC):
    """Subclass this as a frozen dataclass. Its fields become flags."""

    columns: ClassVar[frozenset[str]]  # those that it reads, which tell a table's header from a title
    learning_rates: ClassVar[tuple[float, float]] = (2e-5, 2e-4)  # the defaults for all weights, and for LoRA

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def uses_reference(self) -> bool:
        return True

    @abstractmethod
    def sequences(self, row: Row, encoder: Encoder) -> dict[str, Sequence]:
        """The same names, in the same order, for every row. Raise `UnusableRow` to skip one."""

    @abstractmethod
    def loss(self, scores: Scores) -> Loss:
        """One loss for each example. A step minimises their mean."""
