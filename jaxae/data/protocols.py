"""What the training loop asks of data, whether that is an array or a stream."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jax import Array

from jaxae.data.examples import Block, Examples, Layout

if TYPE_CHECKING:
    from jaxae.data.tables import Table


class Batching(NamedTuple):
    steps: int
    block: int  # the steps between two returns to Python
    batch_size: int

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The first step and the length of each block, or part of one, from `start` to `stop`."""
        while start < stop:
            length = min(self.block - start % self.block, stop - start)
            yield start, length
            start += length


class Reader(Protocol):
    """One run's view of a source."""

    layout: Layout

    def blocks(self, seed: Array, batching: Batching, origin: int, step: int) -> Iterator[Block]:
        """Minibatches from `step` on, for a run that began to read this source at `origin`."""

    def chunks(self) -> Iterator[Examples]:
        """Every row, once."""


class Source(Protocol):
    @property
    def head(self) -> "Table":
        """Rows to take samples and statistics from: all of an array, or the first of a stream."""

    @property
    def rows(self) -> int | None:
        """How many there are, if that is known."""

    @property
    def single_use(self) -> bool: ...

    @property
    def identity(self) -> object:
        """What a checkpoint can compare, to tell that this is the same data."""

    def leading(self, rows: int) -> "Table":
        """The `head`, with at least so many rows if there are that many."""

    def then(self, change: Callable[["Table"], "Table"]) -> "Source":
        """These rows, each checked or changed by a function of any table of them."""

    def repeatable(self) -> "Source":
        """A source that can be read many times, if this one is short enough to keep."""

    def is_steady(self) -> bool:
        """Whether another pass, if there can be one, gives the same rows in the same order."""

    def opening(self) -> int:
        """A checksum of the first rows, where reading on from a checkpoint depends on them."""

    def pass_over(self, rows: int) -> None:
        """Notes that a run, since read from its checkpoint, had used so many rows."""

    def reader(self, layout: Layout) -> Reader: ...
