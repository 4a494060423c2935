"""Rows on their way to a loss."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxae.core.batch import Batch
from jaxae.core.pytrees import Range, static
from jaxae.core.seeds import derive
from jaxae.data import arrays, chunks, sharding
from jaxae.data.arrays import Data


class Layout(NamedTuple):
    """How one run wants its rows."""

    width: int  # of the model's widest layer, which sets the size of a chunk
    padded: bool  # whether the loss may be shown rows of zero weight
    traced: bool
    mesh: Mesh | None = None

    def slots(self, rows: int, most: int) -> int:
        """The size of a batch that holds `rows`; a few sizes serve all, to compile less."""
        size = min(most, chunks.power_of_two(rows)) if self.padded else rows
        return sharding.divisible(size, self.mesh)


class Examples(struct.PyTreeNode):
    """Arrays that share their rows.

    If only the first `count` are real, the rest are padding: weighed as nothing, or if `cut` is
    that count, cut off. `first` numbers the first row, when these are a chunk of more.
    """

    x: Data
    target: Data | None = None
    weight: Data | None = None
    unlabelled: "Examples | None" = None
    count: int | Array | None = None
    first: int | Array = 0
    cut: int | None = static(None)
    mesh: Mesh | None = static(None)

    def map(self, fn: Callable[[Data], Data]) -> Self:
        x, target, weight = jax.tree.map(fn, (self.x, self.target, self.weight))
        return self.replace(x=x, target=target, weight=weight)

    def take(self, index: Data) -> Self:
        return self.map(lambda column: chunks.gather(column, index)).for_device()

    def for_device(self) -> Self:
        target = None if self.target is None else arrays.for_device(self.target)
        return self.replace(x=arrays.floats(self.x), target=target)

    def laid_out(self, layout: Layout, count: int | Array, first: int | Array = 0) -> Self:
        cut = None if layout.padded else int(count)
        return self.replace(count=count, first=first, cut=cut, mesh=layout.mesh)

    @property
    def rows(self) -> int | Array:
        return len(self.x) if self.count is None else self.count

    def weights(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """Each row's share, and the rows' total weight. Rows that weigh nothing share alike."""
        real = (jnp.arange(self.cut or len(self.x)) < self.rows).astype(dtype)
        if self.weight is None:
            return real / self.rows, jnp.asarray(self.rows, dtype)
        weight = real * jnp.asarray(self.weight[: self.cut], dtype)
        total = weight.sum()
        return jnp.where(
            total == 0, real / self.rows, weight / jnp.where(total == 0, 1, total)
        ), total

    def batch(self, seed: Array, dtype: DTypeLike, step: int | Array, value_range: Range) -> Batch:
        real = self.map(lambda column: jnp.asarray(column)[: self.cut])
        slot = jnp.asarray(self.first, jnp.uint32) + jnp.arange(len(real.x), dtype=jnp.uint32)
        x, share = real.x.astype(dtype), self.weights(jnp.promote_types(dtype, jnp.float32))[0]
        by_row = x, x if real.target is None else real.target, share, derive(seed, slot)
        if self.mesh is not None:
            by_row = jax.lax.with_sharding_constraint(by_row, sharding.spread(self.mesh, 0))
        others = self.unlabelled and self.unlabelled.batch(seed + 1, dtype, step, value_range)
        return Batch(*by_row, step, value_range, unlabelled=others)  # type: ignore[arg-type]


class Block(struct.PyTreeNode):
    """The minibatches of several steps. Step i, of the first `steps`, takes the rows `index[i]`."""

    examples: Examples
    index: Data
    steps: int | Array
    unlabelled: "Block | None" = None

    def at(self, i: Array) -> Examples:
        examples = self.examples.map(lambda column: column[self.index[i]])
        return examples.replace(unlabelled=self.unlabelled and self.unlabelled.at(i))


def read(examples: Examples, index: Data, mesh: Mesh | None) -> Examples:
    """Rows from the host. With a mesh, each device is sent only its share of the last axis."""
    if mesh is None:
        return examples.take(index)

    def place(column: Data) -> Array:
        return jax.make_array_from_callback(
            index.shape + column.shape[1:],
            sharding.spread(mesh, index.ndim - 1),
            lambda part: arrays.for_device(chunks.gather(column, index[part[: index.ndim]])),  # type: ignore[index]
        )

    return examples.map(place)
