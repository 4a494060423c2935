"""Data that arrives as an iterable of arrays, shuffled through a buffer of bounded size."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxae.data import chunks, feeds, values
from jaxae.data.examples import Block, Examples, Layout, read
from jaxae.data.feeds import Feed, Item
from jaxae.data.protocols import Batching, Source
from jaxae.data.tables import Table

HEAD_ROWS = 4096  # the largest sample that a solver takes
BUFFER_BYTES = 2**25
GROWTH = 4  # the buffer keeps a row for every four that pass, so training need not wait for it


@dataclasses.dataclass(frozen=True)
class Stream:
    """An iterable of arrays, with the size of the buffer that shuffles its rows.

    The trainers take the iterable itself too; its buffer then grows to 32 MiB as it is read.
    Give more `buffer_rows` if neighbouring rows are alike, or 0 to keep the rows in their order.
    """

    items: Iterable[Item]
    buffer_rows: int | None = None


class StreamError(ValueError):
    """A stream ended early, or gave a bad array. `model` and `history` hold the work so far."""

    model: Any = None
    history: Any = None


@dataclasses.dataclass(frozen=True)
class StreamSource:
    """`feed` holds the first rows. Unless the stream is single-use, `one_pass` reads it anew."""

    feed: Feed
    one_pass: Callable[[int], Iterator[Examples]] | None
    rows: int | None
    buffer_rows: int | None
    identity: object = "a stream"
    changes: tuple[Callable[[Table], Table], ...] = ()

    @property
    def single_use(self) -> bool:
        return self.one_pass is None

    @functools.cached_property
    def first_rows(self) -> Examples:
        if (examples := self.feed.peek(HEAD_ROWS)) is None:
            raise self.feed.failure or StreamError(
                "the stream has no rows left, or none with weight; a generator is read only once"
            )
        return examples

    @functools.cached_property
    def head(self) -> Table:
        return self.changed(self.first_rows)

    def leading(self, rows: int) -> Table:
        more = self.feed.peek(rows) if rows > len(self.first_rows.x) else None
        return self.head if more is None else self.changed(more)

    def changed(self, examples: Examples) -> Table:
        table = Table(examples, values.value_range(examples.x, gaps=True))
        return functools.reduce(lambda table, change: change(table), self.changes, table)

    def then(self, change: Callable[[Table], Table]) -> "StreamSource":
        return dataclasses.replace(self, changes=(*self.changes, change))

    def buffer_capacity(self) -> int:
        row_bytes = sum(a[0].nbytes for a in jax.tree.leaves(self.first_rows) if np.ndim(a))
        return BUFFER_BYTES // row_bytes if self.buffer_rows is None else self.buffer_rows

    def repeatable(self) -> Source:
        if not self.single_use:
            return self
        everything = self.feed.peek(max(self.buffer_capacity(), HEAD_ROWS) + 1)
        if self.feed.failure:
            raise self.feed.failure
        return self.changed(everything) if everything and self.feed.ended else self

    def is_steady(self) -> bool:
        again = self.one_pass and Feed(self.one_pass(0)).peek(HEAD_ROWS)
        return again is None or np.array_equal(again.x, self.first_rows.x, equal_nan=True)

    def opening(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.first_rows.x).tobytes())

    def pass_over(self, rows: int) -> None:
        self.feed.to_skip += rows if self.single_use else 0

    def reader(self, layout: Layout) -> "StreamReader":
        if layout.traced:
            raise ValueError(feeds.TRACED)
        return StreamReader(self, layout)


class _Buffer:
    """Rows that wait to be drawn at random, or with no `rng` in order."""

    def __init__(self, like: Examples, capacity: int, rng: np.random.Generator | None):
        self.store = like.map(lambda a: np.empty((capacity, *a.shape[1:]), a.dtype))
        self.free, self.waiting, self.rng = np.arange(capacity), np.arange(0), rng

    @property
    def size(self) -> int:
        return len(self.waiting)

    def _set(self, place: np.ndarray, rows: Examples) -> None:
        for name in ("x", "target", "weight"):
            if (column := getattr(self.store, name)) is not None:
                new = getattr(rows, name)
                if (wide := np.promote_types(column.dtype, new.dtype)) != column.dtype:
                    self.store = self.store.replace(**{name: (column := column.astype(wide))})
                column[place] = new

    def fill(self, feed: Feed, size: int) -> None:
        filled = 0
        for piece in feed.take(size - self.size):
            self._set(self.free[filled : filled + len(piece.x)], piece)
            filled += len(piece.x)
        self.waiting, self.free = np.append(self.waiting, self.free[:filled]), self.free[filled:]

    def draw(self, rows: int) -> Examples:
        picks = np.arange(rows) if self.rng is None else self.rng.choice(self.size, rows, False)
        chosen, self.waiting = self.waiting[picks], np.delete(self.waiting, picks)
        self.free = np.append(chosen, self.free)
        return self.store.take(chosen)


class StreamReader:
    def __init__(self, source: StreamSource, layout: Layout):
        self.source, self.layout = source, layout

    def blocks(self, seed: Array, batching: Batching, origin: int, step: int) -> Iterator[Block]:
        source, batch = self.source, batching.batch_size
        feed = source.feed if source.one_pass is None else Feed(feeds.repeated(source.one_pass))
        most = source.buffer_capacity()
        rng = np.random.default_rng(int(seed)) if source.buffer_rows != 0 else None
        buffer = _Buffer(source.first_rows, batching.block * batch + most, rng)
        # Drawing the earlier blocks again leaves the buffer as it was when the run stopped.
        spans = itertools.chain(batching.spans(origin, step), batching.spans(step, batching.steps))
        for start, steps in spans:
            spare = min(most, HEAD_ROWS + (start - origin) * batch // GROWTH)
            spare = most if source.buffer_rows is not None else spare
            buffer.fill(feed, min(steps * batch + spare, (batching.steps - start) * batch))
            found = min(steps, buffer.size // batch)
            if found:
                drawn = buffer.draw(found * batch)
                if start >= step:
                    yield self._block(source.changed(drawn).examples, found, batching)
            if found < steps:
                raise feed.failure or ValueError(
                    f"it ended, but {batching.steps:,} steps of {batch:,} rows need "
                    f"{(batching.steps - start - found) * batch - buffer.size:,} more; "
                    "ask for fewer steps, or pass a list or a DataLoader, which can be read again"
                )

    def _block(self, examples: Examples, steps: int, batching: Batching) -> Block:
        batch, mesh = batching.batch_size, self.layout.mesh
        if mesh is None and steps == batching.block:
            examples = examples.map(lambda a: np.asarray(a).reshape(steps, batch, *a.shape[1:]))
        else:
            slots = np.arange(self.layout.slots(batch, batch))
            index = batch * np.arange(batching.block)[:, None] + slots
            examples = read(examples, index.clip(max=steps * batch - 1), mesh)
        return Block(examples.laid_out(self.layout, batch), np.arange(batching.block), steps)

    def chunks(self) -> Iterator[Examples]:
        if self.source.one_pass is None:
            raise ValueError(
                "this needs every row more than once, but a generator can be read only once; "
                "pass a list of arrays or files, or a DataLoader"
            )
        feed, size = Feed(self.source.one_pass(0)), chunks.chunk_rows(2**30, self.layout.width)
        for first in itertools.count(0, size):
            if not (pieces := list(feed.take(size))):
                break
            examples = self.source.changed(feeds.joined(pieces)).examples
            count = len(examples.x)
            index = np.arange(self.layout.slots(count, size)).clip(max=count - 1)
            yield read(examples, index, self.layout.mesh).laid_out(self.layout, count, first)
        if feed.failure:
            raise StreamError(str(feed.failure)) from feed.failure
