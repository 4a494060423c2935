"""JAX's primitive operations in NumPy, by name. Each is given its operands, and its parameters."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

type Axes = tuple[int, ...]
type Rule = Callable[..., ndarray | Sequence[ndarray]]


def _divide(a: ndarray, b: ndarray) -> ndarray:
    """Whole numbers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift_right(a: ndarray, bits: ndarray) -> ndarray:
    unsigned = f"u{a.itemsize}"
    return a.astype(unsigned) >> bits.astype(unsigned)


def _erf_inv(x: ndarray) -> ndarray:
    from scipy.special import erfinv

    return erfinv(x)


def _convert(x: ndarray, new_dtype: np.dtype, **_: object) -> ndarray:
    if x.dtype.kind == "f" and new_dtype.kind in "iu":
        x = np.nan_to_num(x.astype(float)).clip(np.iinfo(new_dtype).min, np.iinfo(new_dtype).max)
    return x.astype(new_dtype, copy=False)


def _broadcast(x: ndarray, shape: Axes, broadcast_dimensions: Axes, **_: object) -> ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _iota(shape: Axes, dimension: int, **_: object) -> ndarray:
    return _broadcast(np.arange(shape[dimension]), shape, (dimension,))


def _reshape(x: ndarray, new_sizes: Axes, dimensions: Axes | None, **_: object) -> ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: ndarray, start_indices: Axes, limit_indices: Axes, strides: Axes | None) -> ndarray:
    return x[*map(slice, start_indices, limit_indices, strides or itertools.repeat(1))]


def _dynamic_slice(x: ndarray, *starts: ndarray, slice_sizes: Axes) -> ndarray:
    first = np.clip(starts, 0, np.subtract(x.shape, slice_sizes))
    return x[*map(slice, first, first + slice_sizes)]


def _select(which: ndarray, *cases: ndarray) -> ndarray:
    return np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases)


def _product(
    a: ndarray, b: ndarray, dimension_numbers: tuple[tuple[Axes, Axes], ...], **_: object
) -> ndarray:
    summed, (left, right) = dimension_numbers
    if not left:
        return np.tensordot(a, b, summed)
    of_a, of_b = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*summed[0], *left), (*summed[1], *right), strict=True):
        of_b[j] = i
    return np.einsum(a, of_a, b, of_b, [*left, *sorted({*of_a} ^ {*of_b})], optimize=True)


def _sort(*operands: ndarray, dimension: int, num_keys: int, **_: object) -> list[ndarray]:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(operand, order, dimension) for operand in operands]


def _sum(x: ndarray, axes: Axes, **_: object) -> ndarray:
    """NumPy adds rows one after another, which in float32 would lose a column's last digits."""
    return x.sum(axes, float if x.dtype.kind == "f" else x.dtype)


def _elementwise(function: Callable[..., ndarray], *operands: ndarray, **_: object) -> ndarray:
    return function(*operands)


def _reduction(function: np.ufunc, x: ndarray, axes: Axes, **_: object) -> ndarray:
    return function.reduce(x, axes)


_SAME_NAME = "abs add ceil cos exp expm1 floor log log1p sign sin sqrt square tanh"
_ELEMENTWISE: dict[str, Callable[..., ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_logical": _shift_right,
    "is_finite": np.isfinite,
    "atanh": np.arctanh,
    "asinh": np.arcsinh,
    "erf_inv": _erf_inv,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "select_n": _select,
    "stop_gradient": np.asarray,
    "copy": np.asarray,
}
_REDUCTIONS = {"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or}

RULES: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, rule) for name, rule in _ELEMENTWISE.items()},
    **{f"reduce_{name}": functools.partial(_reduction, rule) for name, rule in _REDUCTIONS.items()},
    "reduce_sum": _sum,
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "argmin": lambda x, axes, **_: x.argmin(*axes),
    "integer_pow": lambda x, y: x**y,
    "convert_element_type": _convert,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dot_general": _product,
    "sort": _sort,
    "qr": lambda x, full_matrices, **_: np.linalg.qr(x, "complete" if full_matrices else "reduced"),
    "eigh": lambda x, lower, **_: np.linalg.eigh(x, "L" if lower else "U")[::-1],
}
