"""Reading the arrays of an iterable, as checked pieces of a bounded size."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxae.data import arrays, chunks, frames
from jaxae.data.arrays import Axes, Data
from jaxae.data.compilation import is_tracer
from jaxae.data.examples import Examples
from jaxae.data.tables import Table

type Part = ArrayLike | os.PathLike[str] | None
type Item = Part | Sequence[Part]  # x, or (x, target), or (x, target, weight)
type Check = Callable[..., Table]  # `tables.checked`, with a trainer's options

PIECE_BYTES = 2**18  # a list's shards are read in pieces this large, in random order
TRACED = "a stream cannot be read under jit, vmap or sweep; pass an array"


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_several(item: Item) -> bool:
    is_sequence = isinstance(item, tuple | list) and len(item) > 0
    return is_sequence and (is_path(item[0]) or hasattr(item[0], "shape"))  # type: ignore[index]


def parts(item: Item, name: str) -> list[Data | None]:
    """An item's x, target and weight. Files are mapped, not read."""
    given = list(item) if _is_several(item) else [item]  # type: ignore[arg-type]
    if len(given) > 3 or isinstance(item, dict):
        raise ValueError(f"{name} must be an array, or a tuple (x, target) or (x, target, weight)")
    found = [None if part is None else _array(part, name) for part in given]
    if found[0] is None or found[0].ndim < 2:
        raise ValueError(f"{name} must be [rows, features]; a stream yields batches, not rows")
    return found + [None] * (3 - len(found))


def _array(part: object, name: str) -> Data:
    if is_tracer(part):
        raise ValueError(TRACED)
    if not is_path(part):
        return np.asanyarray(arrays.array(part, name))
    try:
        return arrays.array(np.lib.format.open_memmap(part, "r"), name)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {part} as an .npy file: {error}") from None


class Pieces:
    """Cuts items into checked copies, and holds every item to the form of the first."""

    def __init__(self, check: Check, name: str, features: int | None, axes: Axes):
        self.check, self.name, self.features, self.axes = check, name, features, axes
        self.column_names: tuple[str, ...] | None = None
        self.form: list[tuple[int, ...] | None] | None = None

    def opened(self, item: Item, name: str) -> list[Data | None]:
        x = item[0] if _is_several(item) else item  # type: ignore[index]
        if (found := frames.names(x)) is not None:
            self.column_names = self.column_names or found
            if found != self.column_names:
                raise ValueError(
                    f"{name} has the columns {found}, but the first had {self.column_names}"
                )
        *rows, weight = parts(item, name)
        rows = [None if part is None else arrays.merged(part, self.axes, name) for part in rows]
        if self.axes is not None and rows[0] is not None:
            self.features = self.features or rows[0].shape[-1]
        return [*rows, weight]

    def starts(self, columns: list[Data | None], name: str) -> range:
        """Where the item's pieces begin, once its shapes have been checked."""
        x = columns[0]
        assert x is not None
        form = [None if c is None else c.shape[x.ndim - 1 :] for c in columns]
        if self.form is None and x.size:  # only the first is asked if it is images
            like = np.broadcast_to(np.float32(0), x.shape)
            self.features = arrays.matrix(like, self.features, self.name).shape[1]
        self.form = self.form or form
        if form != self.form:
            raise ValueError(
                f"{name} has {_described(form)}, but the first had {_described(self.form)}"
            )
        if any(c is not None and c.shape[:1] != x.shape[:1] for c in columns):
            raise ValueError(f"the arrays of {name} differ in their number of rows")
        return range(0, len(x) if x.size else 0, max(1, PIECE_BYTES * len(x) // max(4 * x.size, 1)))

    def cut(self, columns: list[Data | None], start: int, size: int, name: str) -> Examples:
        rows = [None if c is None else np.array(c[start : start + size]) for c in columns]
        for column in columns:
            chunks.release(column)  # type: ignore[arg-type]
        where = f"{name} (from its row {start})" if start else name
        return self.check(*rows, features=self.features, name=where).examples.for_device()

    def in_order(self, items: Iterable[Item]) -> Iterator[Examples]:
        for number, item in enumerate(items):
            columns = self.opened(item, name := f"array {number} of {self.name}")
            starts = self.starts(columns, name)
            for start in starts[::16]:  # nothing is gained here by small pieces
                yield self.cut(columns, start, 16 * starts.step, name)

    def shuffled(self, items: Sequence[Item]) -> tuple[Callable[[int], Iterator[Examples]], int]:
        """What makes the n-th pass over a list, and its number of rows."""
        names = [f"{self.name}[{number}]" for number in range(len(items))]
        opened = functools.lru_cache(64)(lambda number: self.opened(items[number], names[number]))
        starts, rows = [], 0
        for number, name in enumerate(names):
            starts.append(self.starts(columns := opened(number), name))
            rows += int(np.prod(np.shape(columns[0])[:-1]))  # type: ignore[arg-type]
        ends = np.cumsum([len(part) for part in starts])

        def one_pass(n: int) -> Iterator[Examples]:
            for piece in np.random.default_rng(n).permutation(ends[-1]):
                number = int(np.searchsorted(ends, piece, "right"))
                start, size = starts[number][piece - ends[number]], starts[number].step
                yield self.cut(opened(number), start, size, names[number])

        return one_pass, rows


def _described(form: list[tuple[int, ...] | None]) -> str:
    assert form[0] is not None
    target = "no target" if form[1] is None else f"targets of shape {form[1]}"
    return f"{form[0][0]} features, {target} and {'no ' if form[2] is None else ''}weights"


def joined(pieces: Sequence[Examples]) -> Examples:
    columns = [(piece.x, piece.target, piece.weight) for piece in pieces]
    return Examples(*jax.tree.map(lambda *parts: np.concatenate(parts), *columns))


def repeated(one_pass: Callable[[int], Iterator[Examples]]) -> Iterator[Examples]:
    """Pass after pass, until one is empty."""
    for n in itertools.count():
        pieces = one_pass(n)
        if (first := next(pieces, None)) is None:
            return
        yield first
        yield from pieces


def _weighs_nothing(piece: Examples) -> bool:
    return piece.weight is not None and not piece.weight.any()


class Feed:
    """Pieces that can be looked at before they are taken.

    An error ends them, and is kept as the `failure`, so that the rows before it are still used.
    """

    def __init__(self, pieces: Iterator[Examples]):
        # The first rows give the samples, so some of them must count.
        self._pieces = itertools.dropwhile(_weighs_nothing, pieces)
        self._waiting = collections.deque[Examples]()
        self.to_skip, self.ended = 0, False
        self.failure: Exception | None = None

    def _fetch(self) -> bool:
        try:
            self._waiting.append(next(self._pieces))
        except Exception as error:
            self.ended = True
            self.failure = self.failure or (None if isinstance(error, StopIteration) else error)
        return not self.ended

    def _take(self, rows: int) -> Iterator[Examples]:
        while rows > 0 and (self._waiting or self._fetch()):
            piece = self._waiting.popleft()
            if len(piece.x) > rows:
                self._waiting.appendleft(piece.map(lambda column, rows=rows: column[rows:]))  # type: ignore[misc]
                piece = piece.map(lambda column, rows=rows: column[:rows])  # type: ignore[misc]
            rows -= len(piece.x)
            yield piece

    def take(self, rows: int) -> Iterator[Examples]:
        """The next `rows`, or as many as there are."""
        skipped, self.to_skip = self.to_skip, 0
        collections.deque(self._take(skipped), maxlen=0)
        return self._take(rows)

    def peek(self, rows: int) -> Examples | None:
        """What `take` would give, in one piece."""
        if not (pieces := list(self.take(rows))):
            return None
        self._waiting.appendleft(whole := joined(pieces))
        return whole
