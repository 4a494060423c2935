"""Telling an array from a stream, and opening either."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike

from jaxae.data import arrays, chunks, feeds, settings, streams, tables
from jaxae.data.arrays import Axes
from jaxae.data.compilation import required, tracing
from jaxae.data.examples import Examples, Layout
from jaxae.data.feeds import Feed, Item, Pieces
from jaxae.data.protocols import Reader, Source
from jaxae.data.streams import Stream, StreamSource
from jaxae.data.tables import Table

type Rows = ArrayLike | Iterable[Item] | Stream | Source  # what a trainer takes as x


def is_stream(x: object) -> bool:
    if isinstance(x, list | tuple):  # of arrays or files, or tuples of them; not of rows
        first = x[0][0] if x and isinstance(x[0], tuple | list) and x[0] else x and x[0]
        return feeds.is_path(first) or getattr(first, "ndim", 0) >= 2
    is_array = hasattr(x, "__array__") or hasattr(x, "shape") or isinstance(x, str | dict)
    # PyTorch's DataLoader is iterable, but neither a sequence nor an array.
    return isinstance(x, Stream) or (isinstance(x, Iterable) and not is_array)


def opened(
    x: Rows,
    target: Rows | None = None,
    weight: Rows | None = None,
    *,
    features: int | None = None,
    gaps: bool = False,
    axes: Axes = None,
    name: str = "x",
    target_name: str = "target",
) -> Source:
    """A user's data, checked now if it is an array, and as it is read if it is a stream."""
    if isinstance(x, Table | StreamSource):
        return x
    x = [x] if feeds.is_path(x) else x  # type: ignore[list-item]
    check = functools.partial(tables.checked, gaps=gaps, target_name=target_name)
    source: Source
    if is_stream(x):
        if isinstance(x, tuple) and len(x) in (2, 3):
            raise ValueError(
                f"{name} is a tuple of {len(x)} arrays; pass a target as {target_name}=, or "
                "several arrays of rows as a list"
            )
        stream = x if isinstance(x, Stream) else Stream(x)  # type: ignore[arg-type]
        items = _beside(stream.items, {target_name: target, "sample_weight": weight})
        source = _streamed(items, stream.buffer_rows, pieces := Pieces(check, name, features, axes))
        source = source.then(lambda table: table.replace(names=pieces.column_names))
    else:
        if axes is not None:
            x = arrays.merged(x, axes, name)  # type: ignore[arg-type]
            target = None if target is None else arrays.merged(target, axes, target_name)  # type: ignore[arg-type]
            features = features or (x.shape[-1] if x.ndim else None)
        source = check(x, target, weight, features=features, name=name)  # type: ignore[arg-type]
    if (weights := source.head.examples.weight) is not None:
        required(weights.sum() > 0, weights, lambda: "sample_weight is 0 for every row")
    return source


def in_order(
    x: Rows, target: Rows | None = None, weight: Rows | None = None, *, features: int
) -> Source:
    """For one pass over the rows as they come, which even a generator allows."""
    if is_stream(x) and not isinstance(x, tuple):
        x = Stream(x.items if isinstance(x, Stream) else x, 0)  # type: ignore[arg-type]
    source = opened(x, target, weight, features=features)
    if not isinstance(source, StreamSource):
        return source
    feed = source.feed

    def rest(_: int) -> Iterator[Examples]:
        yield from feed.take(sys.maxsize)
        if feed.failure:
            raise feed.failure

    return dataclasses.replace(source, one_pass=rest)


def chunked(source: Source, model: object) -> Reader:
    """A reader of chunks that suit the model."""
    return source.reader(Layout(chunks.widest(model), True, tracing(model, source)))


class _Zipped:
    """Streams side by side, read again if they can be."""

    def __init__(self, columns: Sequence[Iterable[Item] | None]):
        self.columns = columns

    def __iter__(self) -> Iterator[Item]:
        given = [column for column in self.columns if column is not None]
        for parts in map(iter, zip(*given, strict=True)):
            yield tuple(None if column is None else next(parts) for column in self.columns)


def _beside(items: Iterable[Item], others: dict[str, Rows | None]) -> Iterable[Item]:
    for name, other in others.items():
        if other is not None and (hasattr(other, "shape") or not isinstance(other, Iterable)):
            raise ValueError(
                f"x is a stream, so {name} must be one too, with an array for each of its arrays; "
                "or let x yield tuples, (x, target) or (x, target, weight)"
            )
    given = [items, *(other for other in others.values() if other is not None)]
    if len(given) == 1:
        return items
    zipped = _Zipped([items, *others.values()])  # type: ignore[list-item]
    if all(isinstance(column, list | tuple) for column in given):
        return list(zipped)
    return iter(zipped) if any(isinstance(column, Iterator) for column in given) else zipped


def _streamed(items: Iterable[Item], buffer_rows: int | None, pieces: Pieces) -> Source:
    if buffer_rows not in (None, 0):
        settings.count("buffer_rows", buffer_rows)
    if isinstance(items, Iterator):
        return StreamSource(Feed(pieces.in_order(items)), None, None, buffer_rows)
    if isinstance(items, list | tuple) and buffer_rows != 0:
        one_pass, rows = pieces.shuffled(items)
        source = StreamSource(Feed(one_pass(0)), one_pass, rows, buffer_rows)
        if rows <= source.buffer_capacity():
            return source.changed(feeds.joined(list(pieces.in_order(items))))
        return StreamSource(source.feed, one_pass, rows, buffer_rows, (rows, source.first_rows.x))

    lengths: list[int] = []

    def counting() -> Iterator[Item]:
        for item in items:
            lengths.append(int(np.prod(np.shape(feeds.parts(item, pieces.name)[0])[:-1])))  # type: ignore[arg-type]
            yield item

    feed = Feed(pieces.in_order(counting()))
    feed.peek(streams.HEAD_ROWS)
    known = sum(lengths) if feed.ended else None
    if known is None and isinstance(items, Sized):
        with contextlib.suppress(TypeError):  # a DataLoader over an IterableDataset has no length
            known = round(len(items) * np.mean(lengths))
    return StreamSource(feed, lambda _: pieces.in_order(items), known, buffer_rows)
