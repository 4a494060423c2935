"""The weighted mean of a function over all the rows of a source, a chunk at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.data import sharding
from jaxae.data.compilation import HOT, jit
from jaxae.data.examples import Examples
from jaxae.data.protocols import Reader
from jaxae.data.tables import TableReader


@functools.partial(jax.jit, static_argnums=0)
def _of_chunk[T, Mean](fn: Callable[[T, Examples], Mean], args: T, chunk: Examples) -> Mean:
    """Jitted so that finding its shapes, and then running it, trace it only once."""
    return fn(args, chunk)


@jit(HOT, static=(0,), donated=(1,))
def _accumulate[T, Mean](
    fn: Callable[[T, Examples], Mean], so_far: tuple[Mean, Array], args: T, chunk: Examples
) -> tuple[Mean, Array]:
    mean, weight = so_far
    added = chunk.weights(weight.dtype)[1]
    share = added / jnp.where(added == 0, 1, weight + added)
    value = _of_chunk(fn, args, chunk)
    mean = jax.tree.map(lambda m, v: m + (share * (v - m)).astype(m.dtype), mean, value)
    return mean, weight + added


def mean[T, Mean](fn: Callable[[T, Examples], Mean], args: T, reader: Reader) -> Mean:
    """The mean of `fn(args, chunk)`, each chunk counting by its weight."""

    def nothing(chunk: Examples) -> tuple[Mean, Array]:
        shapes = _of_chunk.eval_shape(fn, args, chunk)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return zeros, np.zeros((), jnp.result_type(float))  # type: ignore[return-value]

    if not reader.layout.traced:
        so_far = None
        for chunk in reader.chunks():
            so_far = so_far or sharding.replicated(nothing(chunk), reader.layout.mesh)
            if not jax.tree.leaves(so_far[0]):  # there is nothing to average
                break
            # Waiting keeps the host from reading ahead without limit.
            so_far = _accumulate(fn, jax.block_until_ready(so_far), args, chunk)
        assert so_far is not None
        return so_far[0]

    assert isinstance(reader, TableReader)  # no other can be traced
    size, whole, last = reader.chunk, (reader.rows - 1) // reader.chunk, _last_chunk(reader)
    if not whole:
        return _of_chunk(fn, args, last)

    def add(so_far: tuple[Mean, Array], first: Array) -> tuple[tuple[Mean, Array], None]:
        count = jnp.minimum(size, reader.rows - first) if reader.layout.padded else size
        return _accumulate(fn, so_far, args, reader.chunk_at(first, count, size)), None

    if reader.layout.padded:
        first = reader.chunk_at(0, size, size)
        return jax.lax.scan(add, nothing(first), size * jnp.arange(whole + 1))[0][0]
    so_far = jax.lax.scan(add, nothing(last), size * jnp.arange(whole))[0]
    return _accumulate(fn, so_far, args, last)[0]


def only_chunk(reader: Reader) -> Examples | None:
    """All the rows, if they make just one."""
    if not isinstance(reader, TableReader) or reader.rows > reader.chunk:
        return None
    return _last_chunk(reader) if reader.layout.traced else next(reader.chunks())


def _last_chunk(reader: TableReader) -> Examples:
    """Of a traced table, whose program is for this number of rows anyway, so needs no padding."""
    count = (reader.rows - 1) % reader.chunk + 1
    return reader.chunk_at(
        reader.rows - count, count, sharding.divisible(count, reader.layout.mesh)
    )
