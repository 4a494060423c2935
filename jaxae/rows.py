"""Passes over rows, in chunks of a few fixed shapes: flat memory, and no new compilation."""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae import checks
from jaxae.compilation import jit, on_cpu, tracing
from jaxae.models import widest

CHUNK_ENTRIES = 2**20  # on a CPU, a chunk's widest layer stays in cache
SPILL_BYTES = 2**25  # larger results from a memmap go to a temporary file
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def on_accelerator(x: Any) -> bool:
    return isinstance(x, jax.Array) and not on_cpu()


def device_bytes() -> int:
    """An accelerator's memory; 0 on a CPU, where data placed on the device is only a copy."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def fits_on_device(x: Any) -> bool:
    return 4 * x.size < device_bytes() // 4


def owned(tree: Any) -> Any:
    """`tree` with copies of its NumPy arrays. JAX reads them late, even in `jnp.array`."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, tree)


def placed(x: Any) -> Any:
    """`x` on the accelerator if it fits, so that several stages send it only once."""
    return jnp.asarray(floats(x)) if isinstance(x, np.ndarray) and fits_on_device(x) else x


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def chunk_rows(rows: int, width: int) -> int:
    entries = CHUNK_ENTRIES if on_cpu() else 16 * CHUNK_ENTRIES
    return min(power_of_two(rows), max(256, entries // power_of_two(max(width, 64))))


def floats(x: Any) -> Any:
    """`x` as float32, or as float64 if it is and JAX has been told to allow that."""
    dtype = jax.dtypes.canonicalize_dtype(float) if x.dtype == np.float64 else np.float32
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x, dtype)


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array aligned to 64 bytes, which JAX uses on a CPU without copying it."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def like(x: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Room for a result from `x`: in a temporary file, if `x` is a memmap and the result large."""
    if isinstance(x, np.memmap) and np.prod(shape) * np.dtype(dtype).itemsize > SPILL_BYTES:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, dtype, "w+", shape=shape)
    return empty(shape, dtype)


def release(x: Any) -> None:
    """Unmaps the pages that a memmap has touched, so that resident memory stays flat."""
    # A copy-on-write map would lose its edits.
    if isinstance(x, np.memmap) and x.mode not in (None, "c") and hasattr(mmap, "MADV_DONTNEED"):
        x._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


def slices(x: Any, size: int) -> Iterator[tuple[int, np.ndarray]]:
    host = np.asarray(x)
    for start in range(0, len(host), size):
        yield start, host[start : start + size]
        release(x)


def padded(x: np.ndarray, size: int) -> np.ndarray:
    """`size` rows of floats. Padding repeats a row, since zeros may not be valid data."""
    x = floats(x)
    return x if len(x) == size else np.concatenate([x, x[-1:].repeat(size - len(x), 0)])


def sample(x: Any, size: int) -> Any:
    """`size` rows spread over `x`, by the golden ratio so that no period in the data aliases."""
    index = (np.arange(size) * 0.6180339887498949 % 1 * len(x)).astype(np.int32)
    if checks.is_tracer(x) or on_accelerator(x):
        return floats(x[index])
    return gather(x, index)


def gather(x: Any, index: np.ndarray) -> np.ndarray:
    """`x[index]` as floats, from the host."""
    host, flat = np.asarray(x), index.ravel()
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
    return floats(rows).reshape(index.shape + host.shape[1:])


def value_range(x: Any, name: str = "x", gaps: bool = False, columns: Any = None) -> Any:
    """The lowest and highest entry. Refuses infinity, and NaN unless `gaps` are expected."""
    if checks.is_tracer(x):
        return jnp.nanmin(floats(x)), jnp.nanmax(floats(x))
    if on_accelerator(x):
        low, high = map(float, _device_range(x))
        if low >= -_FLOAT32_MAX and high <= _FLOAT32_MAX:
            return low, high
    low, high = np.inf, -np.inf
    lowest, highest = (np.fmin, np.fmax) if gaps else (np.minimum, np.maximum)
    for start, part in slices(x, max(1, CHUNK_ENTRIES // x.shape[1])):
        low = lowest(low, float(lowest.reduce(part, None)))
        high = highest(high, float(highest.reduce(part, None)))
        if not (low >= -_FLOAT32_MAX and high <= _FLOAT32_MAX):
            raise checks.bad_entry(part, name, gaps, columns, start)
    return float(low), float(high)


_device_range = jax.jit(lambda x: (x.min(), x.max()))


def require_finite(x: Any, gaps: bool, columns: Any) -> None:
    """The check in `value_range`, with a shortcut for the latency of small inputs."""
    small = isinstance(x, np.ndarray) and x.size <= CHUNK_ENTRIES and x.dtype == np.float32
    if not (small and np.isfinite(x).all()):
        value_range(x, "x", gaps, columns)


def checked(
    x: Any, width: int | None = None, name: str = "x", gaps: bool = False
) -> tuple[Any, Any]:
    """A user's data as an array [rows, width] of finite numbers, and its `value_range`."""
    table, columns = checks.table(x, width, name), getattr(x, "columns", None)
    ends = value_range(table, name, gaps, columns)
    checks.float32_holds(table, name, columns)
    return table, ends


def column_means(x: Any) -> Any:
    """Each column's mean over all the rows where it is not NaN. Refuses an empty column."""
    if checks.is_tracer(x):
        return jnp.nanmean(floats(x), 0)
    total, count = np.zeros((2, x.shape[1]))
    for _, part in slices(x, max(1, CHUNK_ENTRIES // x.shape[1])):
        total += np.nansum(part, 0, float)
        count += (~np.isnan(part)).sum(0)
    if not count.all():
        raise ValueError(f"column {count.argmin()} of x is NaN in every row; drop it")
    return total / count


def sample_with_gaps(x: Any, size: int, means: Any) -> Any:
    """As `sample`, but a column whose few values it would miss holds their mean instead."""
    rows = sample(x, size)
    return jnp.where(jnp.isnan(rows).all(0), jnp.asarray(means, rows.dtype), rows)


@jit({}, static_argnums=0)
def _apply(fn: Callable, model: Any, x: Array) -> Any:
    with jax.default_matmul_precision("highest"):  # the same outputs on every kind of device
        return fn(model, floats(x))


@jit({}, static_argnums=(0, 3))
def _map_traced(fn: Callable, model: Any, x: Array, size: int) -> Any:
    if len(x) <= size:
        return _apply(fn, model, x)
    return jax.lax.map(lambda row: _apply(fn, model, row), x, batch_size=size)


def map_rows(fn: Callable, model: Any, x: Any, size: int = 0) -> Any:
    """`fn(model, x)`, `size` rows at a time, for an `fn` that treats each row by itself."""
    rows = len(x)
    size = size or (1 if rows == 1 else chunk_rows(rows, widest(model)))
    if rows == size or on_accelerator(x) or tracing(model, x):
        model, x = owned((model, x if isinstance(x, jax.Array) else floats(x)))
        return _apply(fn, model, x) if rows == size else _map_traced(fn, model, x, size)
    if rows < size:
        result = _apply(fn, model, padded(np.asarray(x), size))
        return jax.tree.map(lambda part: jax.device_put(np.asarray(part)[:rows]), result)

    def store(start: int, result: Any) -> None:
        for output, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(result), strict=True):
            output[start : start + size] = np.asarray(part)[: rows - start]
            release(output)

    results = ((start, _apply(fn, model, padded(part, size))) for start, part in slices(x, size))
    pending = next(results)
    outputs = jax.tree.map(lambda a: like(x, (rows, *a.shape[1:]), a.dtype), pending[1])
    for following in results:  # one chunk is computed while the last is stored
        store(*pending)
        pending = following
    store(*pending)
    return jax.tree.map(lambda a: a if isinstance(a, np.memmap) else jax.device_put(a), outputs)
