"""Passes over rows, in chunks of a few fixed shapes: flat memory, and no new compilation."""

import contextlib
import functools
import itertools
import math
import mmap
import tempfile
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxae.core.pytrees import private
from jaxae.data.arrays import Data, floats, owned
from jaxae.data.compilation import is_tracer, jit, on_cpu, tracing

CHUNK_ENTRIES = 2**20  # on a CPU, a chunk's widest layer stays in cache
STEADY = 256  # rows: with chunks of one shape, no row's rounding depends on the other rows
SPILL_BYTES = 2**25  # larger results from a memmap go to a temporary file
ALIGNMENT = 64  # bytes, at which JAX on a CPU uses an array without copying it


def on_accelerator(x: object) -> bool:
    return isinstance(x, jax.Array) and not on_cpu()


def device_bytes() -> int:
    """An accelerator's memory; 0 on a CPU, where data placed on the device is only a copy."""
    return 0 if on_cpu() else (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def fits_on_device(x: Data) -> bool:
    return 4 * x.size < device_bytes() // 4


def placed(x: Data) -> Data:
    """`x` on the accelerator if it fits, so that several stages send it only once."""
    if isinstance(x, np.ndarray) and fits_on_device(x) and not tracing():
        return jnp.asarray(floats(x)).block_until_ready()
    return x


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def widest(model: object) -> int:
    return max(max(np.shape(leaf), default=1) for leaf in jax.tree.leaves(model))


def chunk_rows(rows: int, width: int) -> int:
    entries = CHUNK_ENTRIES if on_cpu() else 16 * CHUNK_ENTRIES
    return min(power_of_two(rows), max(256, entries // power_of_two(max(width, 64))))


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An aligned array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def like(x: Data, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Room for a result from `x`: in a temporary file, if `x` is a memmap and the result large."""
    if isinstance(x, np.memmap) and np.prod(shape) * np.dtype(dtype).itemsize > SPILL_BYTES:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, dtype, "w+", shape=shape)
    return empty(shape, dtype)


def _advise(x: Data, advice: str) -> None:
    """Tells the system how a memmap will be used, if it takes that advice."""
    # A copy-on-write map would lose its edits when it is released.
    if isinstance(x, np.memmap) and x.mode not in (None, "c") and hasattr(mmap, advice):
        base = x.base
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            with contextlib.suppress(OSError):
                base.madvise(getattr(mmap, advice))


def release(x: Data) -> None:
    """Unmaps the pages that a memmap has touched, so that resident memory stays flat."""
    _advise(x, "MADV_DONTNEED")


def slices(x: Data, size: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """`size` rows at a time, or as many as stay in cache, each with the number of its first."""
    host = np.asarray(x)
    size = size or max(1, CHUNK_ENTRIES * len(host) // max(host.size, 1))
    held = max(1, SPILL_BYTES // max(host[:size].nbytes, 1))  # slices between releases
    _advise(x, "MADV_HUGEPAGE")  # so that the disk is read ahead, megabytes at a time
    try:
        for count, start in enumerate(range(0, len(host), size), 1):
            yield start, host[start : start + size]
            if count % held == 0:
                release(x)
    finally:
        _advise(x, "MADV_NOHUGEPAGE")
        release(x)


def padded(x: np.ndarray, size: int) -> Data:
    """`size` rows of floats. Padding repeats a row, since zeros may not be valid data."""
    rows = floats(x)
    if len(x) == size:
        return rows
    result = empty((size, *rows.shape[1:]), rows.dtype)
    result[: len(x)], result[len(x) :] = rows, rows[-1]
    return result


take = jax.jit(lambda x, index: x[index])  # one program, where plain indexing compiles six


def gather(x: Data, index: Data) -> Data:
    """`x[index]`, where it is cheapest to take."""
    if is_tracer(x) or is_tracer(index) or on_accelerator(x):
        return take(owned(x), index)
    host, flat = np.asarray(x), np.ravel(index)
    rows = empty((len(flat), *host.shape[1:]), host.dtype)
    if isinstance(x, np.memmap):
        # In file order, a stretch at a time: each page is read once, and few are held.
        order = np.argsort(flat)
        stretch = flat[order] // max(1, SPILL_BYTES // host[0].nbytes)
        for part in np.split(order, np.flatnonzero(np.diff(stretch)) + 1):
            rows[part] = host[flat[part]]
            release(x)
    elif host.flags.c_contiguous:
        host.take(flat, 0, rows, mode="clip")
    else:  # `take` would first copy all of it
        rows[:] = host[flat]
    return rows.reshape(index.shape + host.shape[1:])


@jit({}, static=(0,))
def _apply[T, Result](fn: Callable[[T, Array], Result], model: T, x: Data) -> Result:
    with jax.default_matmul_precision("highest"):  # the same outputs on every kind of device
        return fn(model, jnp.asarray(floats(x)))


@jit({}, static=(0,))
def _apply_to_one[T, Result](fn: Callable[[T, Array], Result], model: T, row: Data) -> Result:
    """XLA's CPU kernel for a lone row takes twice as long as that for two."""
    return jax.tree.map(lambda out: out[:1], _apply(fn, model, jnp.tile(row, (2, 1))))


@jit({}, static=(0, 3))
def _map_traced[T, Result](
    fn: Callable[[T, Array], Result], model: T, x: Data, size: int
) -> Result:
    if len(x) <= size:
        return _apply(fn, model, x)

    def chunk(start: int | Array) -> Result:
        return _apply(fn, model, jax.lax.dynamic_slice_in_dim(x, start, size))

    def write(i: Array, outputs: Result) -> Result:
        # The last chunk overlaps the one before. `lax.map` would copy `x`, and compile `fn` twice.
        start = jnp.minimum(i * size, len(x) - size)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, outputs, chunk(start))

    shapes = jax.eval_shape(chunk, 0)
    blank = jax.tree.map(lambda a: jnp.empty((len(x), *a.shape[1:]), a.dtype), shapes)
    return jax.lax.fori_loop(0, math.ceil(len(x) / size), write, blank)


def map_rows[T, Result](
    fn: Callable[[T, Array], Result],
    model: T,
    x: Data,
    size: int = 0,
    check: Callable[[Data, int], None] = lambda rows, first: None,
) -> Result:
    """`fn(model, x)`, `size` rows at a time, for an `fn` that treats each row by itself.

    `check(rows, first)` sees the rows on the way, so that a file is read only once.
    This has finished with any NumPy array by the time it returns.
    """
    rows = len(x)
    size = size or (1 if rows == 1 else chunk_rows(rows, widest(model)))
    if rows == size or on_accelerator(x) or tracing(model, x):
        check(x, 0)
        model, x = owned(model), private(floats(x)) if isinstance(x, np.ndarray) else x
        if rows == size == 1 and not tracing(model, x):  # under `vmap`, it is not alone
            return _apply_to_one(fn, model, x)
        return _apply(fn, model, x) if rows == size else _map_traced(fn, model, x, size)
    if rows < size:
        check(x, 0)
        result = _apply(fn, model, padded(np.asarray(x), size))
        return jax.tree.map(lambda part: jax.device_put(np.asarray(part)[:rows]), result)

    def store(start: int, result: Result) -> None:
        for output, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(result), strict=True):
            output[start : start + size] = np.asarray(part)[: rows - start]
            release(output)

    def begun(start: int, part: np.ndarray) -> tuple[int, Result]:
        check(part, start)
        return start, _apply(fn, model, padded(part, size))

    results = itertools.starmap(begun, slices(x, size))
    pending = next(results)
    outputs = jax.tree.map(lambda a: like(x, (rows, *a.shape[1:]), a.dtype), pending[1])
    for following in results:  # one chunk is computed while the last is stored
        store(*pending)
        pending = following
    store(*pending)
    return jax.tree.map(lambda a: a if isinstance(a, np.memmap) else jax.device_put(a), outputs)


def map_padded(
    fn: Callable[[Data], Array], x: Data, shape: tuple[int, ...], closed_over: object
) -> Array:
    """A jitted `fn(x)` in one piece, as `shape`. Padding lets row counts share programs."""
    if on_accelerator(x) or tracing(x, closed_over):
        return fn(owned(floats(x))).reshape(shape)
    result = np.asarray(fn(padded(np.asarray(x), power_of_two(len(x)))))
    return jax.device_put(result[: len(x)].reshape(shape))


def observed_from(x: Data, filled: Array) -> Data:
    """`filled`, with the entries of `x` that are not NaN restored to all their digits."""
    if is_tracer(filled) or np.can_cast(x.dtype, filled.dtype):
        return filled
    exact = like(x, x.shape, np.float64)  # JAX would round float64 and large integers
    for (start, given), (_, guess) in zip(slices(x), slices(filled), strict=True):
        exact[start : start + len(given)] = np.where(np.isnan(given), guess, given)
        release(exact)
    return exact
