"""Data in arrays. The same rows come in the same order from memory, a device, a tracer or disk."""

import functools
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core.pytrees import Range, Scalar, static
from jaxae.data import arrays, chunks, frames, sharding, shuffling, values
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer
from jaxae.data.examples import Block, Examples, Layout, read
from jaxae.data.protocols import Batching

LARGE_BYTES = 2**28  # a larger memmap is shuffled in runs of rows, which a disk reads quickly
RUN_BYTES = 2**17


class Table(struct.PyTreeNode):
    """Checked examples, and the lowest and highest value of their `x`. It is a `Source`."""

    examples: Examples
    value_range: Range
    names: tuple[str, ...] | None = static(None)  # of a frame's columns

    single_use = False

    @property
    def head(self) -> Self:
        return self

    @property
    def rows(self) -> int:
        return len(self.examples.x)

    @property
    def features(self) -> int:
        return self.examples.x.shape[1]

    @property
    def identity(self) -> object:
        return {name: getattr(self.examples, name) for name in ("x", "target", "weight")}

    def leading(self, rows: int) -> Self:
        return self

    def then(self, change: Callable[["Table"], "Table"]) -> "Table":
        return change(self)

    def repeatable(self) -> Self:
        return self

    def is_steady(self) -> bool:
        return True

    def opening(self) -> int:
        return 0

    def pass_over(self, rows: int) -> None:
        pass

    def reader(self, layout: Layout) -> "TableReader":
        return TableReader(self, layout)

    def with_target(self, target: Data | None) -> Self:
        return self.replace(examples=self.examples.replace(target=target))

    def mapped[T](self, fn: Callable[[T, Array], Array], model: T) -> "Table":
        """The table with `fn(model, x)` for its `x`."""
        x = chunks.map_rows(fn, model, self.examples.x)
        return Table(self.examples.replace(x=x), values.value_range(x, gaps=True))

    def placed(self) -> Self:
        return self.replace(examples=self.examples.replace(x=chunks.placed(self.examples.x)))

    def mean_weight(self) -> Scalar:
        return 1.0 if self.examples.weight is None else self.examples.weight.mean()

    def sample(self, size: int) -> Examples:
        """`size` rows spread over the table, in proportion to their weights."""
        position, weight = np.arange(size) * shuffling.GOLDEN_RATIO % 1, self.examples.weight
        if weight is None:
            return self.examples.take((position * self.rows).astype(np.int32))
        index = shuffling.by_weight(shuffling.cumulative(weight), position)
        return self.examples.replace(weight=None).take(index)

    def at_most(self, size: int) -> Data:
        """The rows of `x`, or a `sample` if there are more of them or they have weights."""
        whole = self.rows <= size and self.examples.weight is None
        return arrays.owned(arrays.floats(self.examples.x)) if whole else self.sample(size).x

    def sample_with_gaps(self, size: int) -> tuple[Examples, Data]:
        """A sample, and the columns' means. A column whose few values it misses holds its mean."""
        sample, means = self.sample(size), self._column_means()
        xp = arrays.namespace(sample.x)
        means = means.astype(sample.x.dtype)
        return sample.replace(x=xp.where(xp.isnan(sample.x).all(0), means, sample.x)), means

    def _column_means(self) -> Data:
        x, weight = self.examples.x, self.examples.weight
        weight = np.broadcast_to(np.float32(1), len(x)) if weight is None else weight
        if is_tracer(x) or is_tracer(weight):
            return (weight[:, None] * jnp.nan_to_num(x)).sum(0) / (weight @ ~jnp.isnan(x))
        total, seen = np.zeros((2, self.features))
        for start, part in chunks.slices(x):
            share = np.asarray(weight[start : start + len(part)], float)
            gaps = np.isnan(part)
            total += share @ np.where(gaps, 0, part)
            seen += share @ ~gaps
        if not seen.all():
            raise ValueError(f"column {seen.argmin()} of x is NaN in every row; drop it")
        return total / seen


def checked(
    x: ArrayLike,
    target: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    *,
    features: int | None = None,
    gaps: bool = False,
    name: str = "x",
    target_name: str = "target",
) -> Table:
    """A user's arrays as a table of finite numbers. Their leading axes become its rows."""
    examples = as_examples(x, target, weight, features, name, target_name)
    value_range = values.value_range(examples.x, name, gaps, columns := frames.names(x))
    values.float32_holds(examples.x, name, columns)
    return Table(examples, value_range, columns)


def as_examples(
    x: ArrayLike,
    target: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    features: int | None = None,
    name: str = "x",
    target_name: str = "target",
) -> Examples:
    """Checks the shapes, and the weights."""
    whole = arrays.array(x, name)
    rows, leading = arrays.matrix(whole, features, name), whole.shape[:-1]
    examples = Examples(rows)
    if target is not None:
        target = arrays.array(target, target_name)
        if target.shape[: len(leading)] != leading:
            found = target.shape[: len(leading)]
            raise ValueError(
                f"{name} has {_by(leading)} rows but {target_name} has {_by(found)}; "
                "give one for each row"
            )
        examples = examples.replace(target=target.reshape(len(rows), *target.shape[len(leading) :]))
    if weight is not None:
        examples = examples.replace(weight=values.weights(weight, leading, "sample_weight"))
    return examples


def _by(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape)) or "none"


class TableReader:
    def __init__(self, table: Table, layout: Layout):
        self.layout, self.rows, self.features = layout, table.rows, table.features
        self.chunk = sharding.divisible(chunks.chunk_rows(self.rows, layout.width), layout.mesh)
        self._given, self._bytes = table.examples, 4 * table.examples.x.size
        self._resident = layout.traced or chunks.fits_on_device(table.examples.x)
        self._examples, weight = self._placed(), table.examples.weight
        self._shares = None if weight is None else shuffling.cumulative(weight)

    def _placed(self) -> Examples:
        if not self._resident:
            return self._given.map(lambda a: a if isinstance(a, np.ndarray) else np.asarray(a))
        examples = self._given.for_device()
        examples = arrays.owned(examples) if self.layout.traced else examples
        return examples.map(lambda column: sharding.replicated(column, self.layout.mesh))

    def _read(self, examples: Examples, index: Data) -> Examples:
        mesh = self.layout.mesh
        if not self._resident:
            return read(examples, np.asarray(index), mesh)
        if mesh is not None and not self.layout.traced:
            index = jax.device_put(np.asarray(index), sharding.spread(mesh, index.ndim - 1))
        return examples.map(lambda column: chunks.take(column, index))

    def _order(self, seed: Array, batching: Batching, step: int | Array) -> Array:
        batch = min(batching.batch_size, self.rows)
        run = max(1, min(RUN_BYTES // (4 * self.features), batching.block * batch // 256))
        run = run if self._bytes > LARGE_BYTES and isinstance(self._given.x, np.memmap) else 1
        shape = batching.block, self.layout.slots(batch, batching.batch_size)
        return shuffling.order(shape, run, seed, batch, self.rows, step)

    def _block(
        self, index: Data, batching: Batching, step: int | Array, steps: int | Array
    ) -> Block:
        examples, batch = self._examples, min(batching.batch_size, self.rows)
        if self._shares is not None and batch < self.rows:
            # Drawing rows by weight is as steady as repeating them; weighing an even draw is not.
            examples = examples.replace(weight=None)
            index = shuffling.resampled(self._shares, index, step)
        if not self.layout.traced:
            examples, index = self._read(examples, index), np.arange(batching.block)
        return Block(examples.laid_out(self.layout, batch), index, steps)

    def block(self, seed: Array, batching: Batching, step: Array) -> Block:
        """The block that begins at a traced `step`."""
        steps = jnp.minimum(batching.block, batching.steps - step)
        return self._block(self._order(seed, batching, step), batching, step, steps)

    def blocks(self, seed: Array, batching: Batching, origin: int, step: int) -> Iterator[Block]:
        following = self._order(seed, batching, step)
        for start, steps in batching.spans(step, batching.steps):
            # Ask a block ahead: the device answers in turn, and should train while the host reads.
            index, following = following, self._order(seed, batching, start + steps)
            yield self._block(index, batching, start, steps)

    def chunk_at(self, first: int | Array, count: int | Array, slots: int) -> Examples:
        index = (first + np.arange(slots, dtype=np.int32)).clip(max=self.rows - 1)
        return self._read(self._examples, index).laid_out(self.layout, count, first)

    def _chunks(self) -> Iterator[Examples]:
        for first in range(0, self.rows, self.chunk):
            count = min(self.chunk, self.rows - first)
            slots = self.chunk if self.layout.padded else self.layout.slots(count, self.chunk)
            yield self.chunk_at(first, count, slots)

    @functools.cached_property
    def _kept_chunks(self) -> list[Examples] | None:
        return list(self._chunks()) if self._resident or self._bytes <= chunks.SPILL_BYTES else None

    def chunks(self) -> Iterator[Examples]:
        return iter(self._kept_chunks or self._chunks())
