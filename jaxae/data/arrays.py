"""From whatever a user passes to an array of real numbers, of the right shape."""

import math
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core.pytrees import private
from jaxae.data import frames
from jaxae.data.compilation import is_tracer, tracing

type Data = np.ndarray | Array  # on the host (a memmap too), on a device, or traced
# The sizes of the axes before the last that also belong to one row. With None there are none, and
# what looks like unflattened images is refused.
type Axes = tuple[int, ...] | None


@runtime_checkable
class Tensor(Protocol):
    """PyTorch's, which NumPy cannot read if they need a gradient, or are bfloat16 or on a GPU."""

    def detach(self) -> "Tensor": ...
    def cpu(self) -> "Tensor": ...
    def float(self) -> "Tensor": ...
    def is_floating_point(self) -> bool: ...
    def element_size(self) -> int: ...
    def numpy(self) -> np.ndarray: ...


def array(x: object, name: str = "x") -> Data:
    """`x` as an array of real numbers, not copied if it is one already."""
    if type(x) is np.ndarray and x.dtype.kind == "f":  # at once, for the latency of one row
        return x
    result = x if isinstance(x, np.memmap) else _converted(x, name)
    try:
        result = result.astype(float) if result.dtype == object else result
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if result.dtype.kind not in "fiub" and not jnp.issubdtype(result.dtype, jnp.floating):
        raise ValueError(
            f"{name} must hold real numbers, got dtype {result.dtype}; convert it first"
        )
    return result


def _converted(x: object, name: str) -> Data:
    if isinstance(x, jax.Array):
        if not is_tracer(x) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{name} spans processes; pass a NumPy array or memmap, and mesh=")
        if is_tracer(x) and any((sharding := jax.typeof(x).sharding).spec):
            # Rows cannot be indexed along an Explicit axis, so each device gets them all, once.
            return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))
        return x
    if isinstance(x, Tensor):
        x = x.detach().cpu()
        return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    if hasattr(x, "toarray"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if isinstance(x, np.ma.MaskedArray):
        return np.ma.filled(x.astype(float), np.nan)
    if isinstance(x, Iterable) and not isinstance(x, Sequence) and not hasattr(x, "__array__"):
        raise ValueError(f"{name} must be an array here, not a stream; pass one piece at a time")
    if hasattr(x, "tensors"):
        raise ValueError(f"{name} is a PyTorch Dataset; pass its tensors, or a DataLoader over it")
    if frames.is_frame(x):
        columns = list(map(frames.numbers_of, frames.columns(x, name)))
        return np.array(columns).T if columns else np.empty((0, 0))
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def matrix(x: ArrayLike, width: int | None = None, name: str = "x") -> Data:
    """`x` as [rows, width], with its leading axes merged, and its values not yet read."""
    x = array(x, name)
    if x.ndim == 2 and x.size and width in (None, x.shape[1]):
        return x
    flatten = "for images use x.reshape(len(x), -1)"
    if x.ndim < 2:
        raise ValueError(
            f"{name} must be [rows, features], got shape {x.shape}; use {name}[None] for one row"
        )
    if 0 in x.shape:
        raise ValueError(f"{name} has no rows or no features (shape {x.shape}); pass some data")
    if width is None and (x.ndim > 3 or (x.ndim == 3 and x.shape[1] == x.shape[2])):
        raise ValueError(
            f"{name} has shape {x.shape}, as images do; {flatten}, and for sequences "
            f"x.reshape(-1, {x.shape[-1]})"
        )
    if width is not None and x.shape[-1] != width:
        fix = f"it looks transposed: pass {name}.T" if len(x) == width else "pass the same columns"
        raise ValueError(
            f"{name} has {x.shape[-1]} features but the model takes {width}; "
            f"{flatten if x.ndim > 2 else fix}"
        )
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def merged(x: ArrayLike, axes: Axes, name: str) -> Data:
    """`x` with `axes` and its last axis as one."""
    x = array(x, name)
    if not axes:
        return x
    if x.shape[-1 - len(axes) : -1] != axes or x.ndim < len(axes) + 2:
        wanted = ", ".join(map(str, axes))
        raise ValueError(f"{name} must be [..., rows, {wanted}, features], got shape {x.shape}")
    return x.reshape(*x.shape[: -1 - len(axes)], math.prod(axes) * x.shape[-1])


def namespace(*values: object) -> ModuleType:
    """NumPy, which compiles nothing, unless any of these is traced."""
    return jnp if any(map(is_tracer, values)) else np


def floats(x: Data) -> Data:
    """`x` as float32, or as float64 if it is and JAX has been told to allow that."""
    dtype = jax.dtypes.canonicalize_dtype(float) if x.dtype == np.float64 else np.float32
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x, dtype)


def for_device(x: Data) -> Data:
    """As `floats`, but whole numbers stay whole, for they may be labels or indices."""
    if x.dtype.kind not in "iub":
        return floats(x)
    return x if isinstance(x, jax.Array) else np.asarray(x, x.dtype.newbyteorder("="))


def is_rounded(x: Data) -> bool:
    """Whether `floats` loses digits of `x`."""
    return isinstance(x, np.ndarray) and not np.can_cast(x.dtype, floats(x[:0]).dtype)


def owned[T](tree: T) -> T:
    """`tree` with copies of its NumPy arrays, which JAX reads late, even in `jnp.array`."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            return jax.tree.map(private, tree)
    return tree


def stacked[T](trees: Sequence[T]) -> T:
    """Equal pytrees on a new leading axis; on the host if possible, which compiles nothing."""
    if tracing(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
    return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *trees))


def on_host(x: ArrayLike, name: str, reason: str) -> np.ndarray:
    x = array(x, name)
    if tracing(x):
        raise ValueError(f"{reason}; call this outside jit and vmap")
    return np.asarray(x)
