"""Training data as the solvers see it: shuffled minibatches, or a mean over every row.

The same rows arrive in the same order from memory, a device, a tracer or a small memmap.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxae import checks, rows
from jaxae.compilation import HOT, jit
from jaxae.models import static
from jaxae.noise import derive

LARGE_BYTES = 2**28  # a larger memmap is shuffled in runs of rows, which a disk reads quickly
RUN_BYTES = 2**17


class Batch(struct.PyTreeNode):
    columns: tuple[Array, ...]  # (x,) or (x, y)
    weight: Array  # 1/m for each of the m real rows, 0 for padding
    seeds: Array  # one a row, for its noise
    sampling: Any = None  # for a minibatch: the variance of its mean, over that of one row

    def mean(self, values: Array) -> Array:
        """The mean over real rows."""
        return jnp.matmul(self.weight, values, precision="highest")


def _batch(columns: Any, real: Any, seed: Array, first: Any, mesh: Mesh | None) -> Batch:
    slot = jnp.arange(len(columns[0]), dtype=jnp.uint32)
    columns = tuple(map(rows.floats, columns))
    weight = (slot < real).astype(columns[0].dtype) / real
    batch = Batch(columns, weight, derive(seed, first + slot))
    return batch if mesh is None else jax.lax.with_sharding_constraint(batch, spread(mesh, 0))


class Block(struct.PyTreeNode):
    """The minibatches of several steps: step i trains on `column[index[i]]`."""

    columns: tuple[Any, ...]
    index: Any
    real: Any
    sampling: Any
    seed: Array
    first_step: Any
    mesh: Mesh | None = static(None)

    def batch(self, i: Array) -> Batch:
        first = jnp.asarray((self.first_step + i) * self.real, jnp.uint32)
        columns = [column[self.index[i]] for column in self.columns]
        return _batch(columns, self.real, self.seed, first, self.mesh).replace(
            sampling=self.sampling
        )


def _shuffle(seed: Array, i: Array, n: Array) -> Array:
    """Where a random permutation of range(n) sends i, by swap-or-not: no table, for any n."""

    def swap_or_not(turn: Array, i: Array) -> Array:
        bits = derive(seed, turn)
        pivot = bits % n
        partner = jnp.where(pivot >= i, pivot - i, pivot + n - i)
        return jnp.where(derive(bits, jnp.maximum(i, partner)) & 1, partner, i)

    return jax.lax.fori_loop(0, 12, swap_or_not, i + 0 * seed)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _order(shape: tuple[int, int], run: int, seed: Array, *sizes: Any) -> Array:
    """The rows for some steps. Epochs follow on without a break, so no row is ever left over."""
    real, n, first_step = (jnp.asarray(size, jnp.uint32) for size in sizes)
    step, slot = jnp.indices(shape, jnp.uint32, sparse=True)
    epoch, place = jnp.divmod((first_step + step) * real + slot, n)
    seed = derive(~seed, epoch)  # `seed` itself draws the noise
    if run == 1:
        return _shuffle(seed, place, n).astype(jnp.int32)
    # Shuffle the runs, then the rows within each block's worth of runs.
    window = shape[0] * real
    start = place // window * window
    place = start + _shuffle(derive(seed, start), place - start, jnp.minimum(window, n - start))
    moved = _shuffle(seed, place // run, n // run) * run + place % run
    return jnp.where(place < n // run * run, moved, place).astype(jnp.int32)


def auto_mesh(mesh: Any) -> Mesh | None:
    """A user's mesh, of any shape and axis types, with every axis left to the compiler."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a Mesh, as from jax.make_mesh, got {type(mesh).__name__}")
    return mesh and Mesh(
        mesh.devices, mesh.axis_names, axis_types=(jax.sharding.AxisType.Auto,) * mesh.devices.ndim
    )


def with_auto_axes(fn: Callable, *args: Any) -> Any:
    """A traced `fn(*args)`, with the Explicit axes of a surrounding `jax.set_mesh` made Auto."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        fn = jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())
    return fn(*args)


def replicated(tree: Any, mesh: Mesh | None) -> Any:
    """`tree` on every device. Across processes, `device_put` would gather and compare it."""
    whole = spread(mesh, None)

    def place(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = place(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, whole, host.__getitem__)

    local = whole is None or whole.is_fully_addressable
    return jax.device_put(tree, whole) if local else jax.tree.map(place, tree)


def mesh_of(x: Any) -> Mesh | None:
    """The mesh that a user's array is already spread over, if any."""
    sharded = isinstance(x, jax.Array) and not checks.is_tracer(x) and len(x.devices()) > 1
    return getattr(x.sharding, "mesh", None) if sharded else None


def spread(mesh: Mesh | None, axis: int | None) -> Any:
    """Split along `axis` over the mesh, or with None replicated. No mesh, no sharding."""
    if mesh is None:
        return None
    spec = () if axis is None else (*[None] * axis, mesh.axis_names)
    return NamedSharding(mesh, PartitionSpec(*spec))


_take = jax.jit(lambda column, index: column[index])


@jit(HOT, static_argnums=(0, 1), donate_argnums=2)
def _accumulate(fn: Callable, mesh: Any, total: Any, args: Any, seed: Array, *chunk: Any) -> Any:
    columns, first, real, n = chunk
    value = fn(args, _batch(columns, real, seed, jnp.asarray(first, jnp.uint32), mesh))
    return jax.tree.map(lambda t, v: t + (v * real / n).astype(t.dtype), total, value)


class Table:
    """Arrays that share their rows: `(x,)` or `(x, y)`."""

    def __init__(self, columns: tuple[Any, ...], width: int, traced: bool, mesh: Mesh | None):
        self.source, self.traced, self.mesh = columns, traced, mesh
        self.rows, self.features = columns[0].shape
        self.chunk = self._divisible(rows.chunk_rows(self.rows, width))
        self.bytes = 4 * self.rows * self.features
        self.resident = traced or rows.fits_on_device(columns[0])
        self._ahead: dict[int, Array] = {}

    def _divisible(self, size: int) -> int:
        devices = 1 if self.mesh is None else self.mesh.size
        return math.ceil(size / devices) * devices

    @functools.cached_property
    def columns(self) -> tuple[Any, ...]:
        if not self.resident:
            return tuple(a if isinstance(a, np.ndarray) else np.asarray(a) for a in self.source)
        columns = tuple(a if checks.is_tracer(a) else rows.floats(a) for a in self.source)
        if self.traced:
            return jax.device_put(rows.owned(columns), spread(self.mesh, None))
        return replicated(columns, self.mesh)

    def _read(self, index: Any) -> tuple[Any, ...]:
        """Rows by index. With a mesh, each device is sent only its share of the last axis."""
        sharding = spread(self.mesh, index.ndim - 1)
        if self.resident:
            index = jax.device_put(np.asarray(index), sharding) if sharding else index
            return tuple(_take(column, index) for column in self.columns)
        index = np.asarray(index)
        if sharding is None:
            return tuple(rows.gather(column, index) for column in self.columns)
        return tuple(
            jax.make_array_from_callback(
                index.shape + column.shape[1:],
                sharding,
                lambda part, column=column: rows.gather(column, index[part[: index.ndim]]),  # type: ignore[misc,index]
            )
            for column in self.columns
        )

    def block(self, seed: Array, first_step: Any, steps: int, batch_size: int) -> Block:
        real = min(batch_size, self.rows)
        size = self._divisible(min(batch_size, rows.power_of_two(real)))
        run = max(1, min(RUN_BYTES // (4 * self.features), steps * real // 256))
        run = run if self.bytes > LARGE_BYTES and isinstance(self.source[0], np.memmap) else 1
        order = functools.partial(_order, (steps, size), run, seed, real, self.rows)
        if self.traced:
            source = self.columns, order(first_step)
        else:
            # Ask a block ahead: the device answers in turn, and should train while the host reads.
            index = self._ahead[first_step] if first_step in self._ahead else order(first_step)
            self._ahead = {first_step + steps: order(first_step + steps)}
            source = self._read(index), np.arange(steps)
        return Block(*source, real, 1 / real - 1 / self.rows, seed, first_step, self.mesh)

    def _chunks(self) -> Iterator[tuple[Any, ...]]:
        for first in range(0, self.rows, self.chunk):
            index = np.arange(first, first + self.chunk, dtype=np.int32).clip(max=self.rows - 1)
            yield self._read(index), first, min(self.chunk, self.rows - first), self.rows

    @functools.cached_property
    def _kept_chunks(self) -> list[tuple[Any, ...]] | None:
        keep = self.resident or self.bytes <= rows.SPILL_BYTES
        return list(self._chunks()) if keep else None

    def mean(self, fn: Callable, args: Any, seed: Array, like: Any) -> Any:
        """The mean of `fn(args, batch)` over all rows, a chunk at a time; shaped `like`."""
        add = functools.partial(_accumulate, fn, self.mesh)
        total = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        if not self.traced:
            total = replicated(total, self.mesh)
            for chunk in self._kept_chunks or self._chunks():
                # Waiting keeps the host from reading ahead without limit.
                total = add(jax.block_until_ready(total), args, seed, *chunk)
            return total
        arrays = self.columns

        def step(total: Any, first: Any) -> tuple[Any, None]:
            index = jnp.minimum(first + jnp.arange(min(self.chunk, self.rows)), self.rows - 1)
            real = jnp.minimum(self.chunk, self.rows - first)
            return add(total, args, seed, [a[index] for a in arrays], first, real, self.rows), None

        return jax.lax.scan(step, total, np.arange(0, self.rows, self.chunk))[0]
