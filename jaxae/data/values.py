"""Checks of the values in a user's data."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxae.core.pytrees import Range
from jaxae.data import arrays, chunks, frames, settings
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer, required

_FLOAT32_MAX = float(np.finfo(np.float32).max)
LEAST_STEPS = 16  # of float32, in a column's deviation; rounding then adds at most 2% of it
_device_range = jax.jit(lambda x: (x.min(), x.max()))


def value_range(
    x: Data,
    name: str = "x",
    gaps: bool = False,
    columns: Sequence[str] | None = None,
    first: int = 0,
) -> Range:
    """The lowest and highest entry. Refuses infinity, and NaN unless `gaps` are expected."""
    if is_tracer(x):
        return jnp.nanmin(arrays.floats(x)), jnp.nanmax(arrays.floats(x))
    if chunks.on_accelerator(x):
        low, high = map(float, _device_range(x))
        if low >= -_FLOAT32_MAX and high <= _FLOAT32_MAX:
            return low, high
    low, high = np.inf, -np.inf
    lowest: np.ufunc = np.fmin if gaps else np.minimum
    highest: np.ufunc = np.fmax if gaps else np.maximum
    for start, given in chunks.slices(x):
        # NumPy compares 16-bit floats slowly.
        part = arrays.floats(given) if given.dtype.itemsize == 2 else given
        low = lowest(low, float(lowest.reduce(part, None)))
        high = highest(high, float(highest.reduce(part, None)))
        if not (low >= -_FLOAT32_MAX and high <= _FLOAT32_MAX):
            raise _bad_entry(given, name, gaps, columns, first + start)
    return float(low), float(high)


def require_finite(x: Data, first: int, gaps: bool, columns: Sequence[str] | None) -> None:
    """The check in `value_range`, of the rows from `first`; with a shortcut for a few of them."""
    small = isinstance(x, np.ndarray) and x.size <= chunks.CHUNK_ENTRIES and x.dtype == np.float32
    if not (small and np.isfinite(np.asarray(x)).all()) and not is_tracer(x):
        value_range(x, "x", gaps, columns, first)


def _bad_entry(
    part: np.ndarray, name: str, gaps: bool, columns: Sequence[str] | None, first_row: int
) -> ValueError:
    """The error for the first entry that is not a finite float32."""
    x = np.asarray(part, float).reshape(len(part), -1)
    row, column = np.argwhere(~(np.abs(x) <= _FLOAT32_MAX) & ~(gaps & np.isnan(x)))[0]
    value = x[row, column]
    found = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value} (too large)"
    where = f"row {first_row + row}, {frames.title(int(column), columns)}"
    fix = ', or see AutoencoderImputer, and noise="missing"' if np.isnan(value) else ""
    return ValueError(f"{name} has {found} at {where}; drop or replace such entries{fix}")


def float32_holds(
    x: Data, name: str, columns: Sequence[str] | None = None, negligible: float = 1e-3
) -> None:
    """Refuses a column whose variation would be lost in rounding `x` to float32.

    A loss that is `negligible` beside the typical column's variation does no harm.
    """
    if not arrays.is_rounded(x):
        return
    sample = np.asarray(x[:: len(x) // 256 + 1]).reshape(-1, x[0].size)
    is_whole = sample.dtype.kind != "f"
    mean = np.ma.masked_invalid(sample).mean(0).filled(0)
    std = np.ma.masked_invalid(sample - sample.min(0) if is_whole else sample).std(0).filled(0)
    step = np.abs(mean) * np.finfo(np.float32).eps
    varies = std > (0 if is_whole else 1e-6 * step)  # by more than float64's own rounding
    typical = np.median(std[varies]) if varies.any() else 0
    lost = varies & (std < LEAST_STEPS * step) & (step > negligible * typical)
    if lost.any():
        i = int(lost.argmax())
        raise ValueError(
            f"{frames.title(i, columns)} of {name} varies by {std[i]:.3g} around {mean[i]:.6g}, "
            "which float32 would round away; subtract its offset first"
        )


def weights(given: ArrayLike, leading: tuple[int, ...], name: str) -> Data:
    """One weight a row, for data with these `leading` axes."""
    weight = arrays.floats(arrays.array(given, name))
    if weight.shape != leading:
        raise ValueError(f"{name} must have shape {leading}, one weight a row; got {weight.shape}")
    weight = weight.ravel() if is_tracer(weight) else np.array(weight).ravel()
    valid = ((weight >= 0) & (weight < np.inf)).all()
    return required(valid, weight, lambda: f"{name} must be finite and at least 0")


def labels(
    given: ArrayLike, rows: int, num_classes: int | None, name: str = "y"
) -> tuple[Data, int]:
    """The labels as a vector, and the number of classes."""
    y = arrays.array(given, name)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim == 2 and not is_tracer(y) and (np.count_nonzero(y, axis=1) != 1).any():
        raise ValueError(
            f"{name} has shape {y.shape} and is not one-hot, but a softmax head predicts one class "
            "a row; for multi-label targets, fit one head for each column"
        )
    if y.ndim != 1:
        raise ValueError(f"{name} must be [rows], got shape {y.shape}; for one-hot use argmax(1)")
    if len(y) != rows:
        raise ValueError(f"x has {rows} rows but {name} has {len(y)} labels; give one for each row")
    if is_tracer(y):
        if num_classes is None:
            raise ValueError("num_classes cannot be read from traced labels; pass num_classes=")
        return y, settings.count("num_classes", num_classes)
    found = np.unique(y).astype(float)
    wrong = found[~np.isfinite(found) | (found < 0) | (found != np.round(found))]
    if len(wrong):
        hint = "for a quantity, use regression=True"
        if wrong[0] == -1 or np.isnan(wrong[0]):
            hint = "pass rows that have no label as unlabelled=, or leave them out"
        raise ValueError(
            f"{name} has the label {wrong[0]:g}; labels must be whole numbers from 0, "
            f"as from np.unique({name}, return_inverse=True); {hint}"
        )
    if num_classes is None:
        if len(found) == 1:
            raise ValueError(f"{name} has a single class, {found[0]:g}; give at least two")
        if found[-1] > 1000 + 10 * len(found):
            raise ValueError(
                f"{name} has {len(found)} classes but the label {found[-1]:.0f}; renumber them "
                f"with np.unique({name}, return_inverse=True), or pass num_classes="
            )
        num_classes = int(found[-1]) + 1
    if found[-1] >= settings.count("num_classes", num_classes):
        raise ValueError(
            f"{name} has the label {found[-1]:g} but there are {num_classes} classes, counted "
            "from 0; give fit_head a larger num_classes"
        )
    return np.asarray(y, np.int32), num_classes
