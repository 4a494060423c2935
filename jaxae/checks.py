"""Checks at the public entry points. Shapes are always checked, and values when concrete."""

import dataclasses
import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxae import models
from jaxae.noise import NOISES

_FRACTION = (lambda v: (v >= 0) & (v < 1), "at least 0 and below 1")
_OPEN_FRACTION = (lambda v: (v > 0) & (v < 1), "above 0 and below 1")
_POSITIVE = (lambda v: (v > 0) & (v < math.inf), "above 0 and finite")
_WEIGHT = (lambda v: (v >= 0) & (v < math.inf), "at least 0 and finite")
LIMITS = {
    **dict.fromkeys(["dropout", "label_smoothing"], _FRACTION),
    **dict.fromkeys(["sparsity", "false_positive_rate"], _OPEN_FRACTION),
    **dict.fromkeys(["learning_rate", "emphasis", "radius"], _POSITIVE),
    **dict.fromkeys(["corruption", "sparsity_weight", "weight_decay", "l1"], _WEIGHT),
    **dict.fromkeys(["contraction", "revival", "penalty_weight", "consistency"], _WEIGHT),
}


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def choice(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {name} {value!r}; choose one of {', '.join(options)}")


def count(name: str, value: Any) -> int:
    if isinstance(value, jax.Array):
        raise ValueError(f"{name} sets a shape, so it cannot be traced or swept; pass a plain int")
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def number(name: str, value: Any) -> Any:
    """The setting as one float type, so that `3` and `3.0` share a compiled program."""
    if np.shape(value) != () or not (is_tracer(value) or np.asarray(value).dtype.kind in "fiu"):
        raise ValueError(f"{name} must be one number, got {value!r}; to try several, use sweep")
    if is_tracer(value):
        return value
    allowed, wording = LIMITS[name]
    if not allowed(float(value)):
        raise ValueError(f"{name} must be {wording}, got {value}")
    return float(value)


def settings(record: Any) -> Any:
    """The record with each numeric setting checked by its name."""
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    optional = {field.name for field in dataclasses.fields(record) if field.default is None}
    given = [name for name in values if values[name] is not None or name not in optional]
    return record.replace(**{name: number(name, values[name]) for name in given if name in LIMITS})


def within_limits(record: Any) -> Any:
    """Whether the settings would pass their checks. Traced ones cannot raise, so they give NaN."""
    values = {name: value for name, value in vars(record).items() if value is not None}
    allowed = [LIMITS[name][0](value) for name, value in values.items() if name in LIMITS]
    if values.get("noise", "gaussian") != "gaussian":
        allowed.append(values["corruption"] <= 1)
    return jnp.array(allowed, bool).all()


def corruption(level: Any, noise: str) -> None:
    choice("noise", noise, NOISES)
    if noise != "gaussian" and not is_tracer(level) and level > 1:
        raise ValueError(
            f"the corruption level of {noise} noise is a probability, got {level}; 30% is 0.3"
        )


def key(value: Any) -> Any:
    dtype, shape = getattr(value, "dtype", np.dtype(object)), getattr(value, "shape", None)
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and shape == (2,)):
        got = type(value).__name__ if shape is None else f"an array of shape {shape}"
        raise ValueError(f"the first argument must be one key, like jax.random.key(0); got {got}")
    return value


def model(value: Any, *, classifier: bool | None = False) -> tuple[models.Dense, ...]:
    """Checks an Autoencoder or stack, a Classifier, or (None) either; returns its encoders."""
    stack = value if isinstance(value, tuple | list) else (value,)
    is_stack = bool(stack) and all(isinstance(layer, models.Autoencoder) for layer in stack)
    is_classifier = isinstance(value, models.Classifier)
    if not (is_classifier and classifier is not False) and not (is_stack and not classifier):
        wanted = "a Classifier, from fit_head" if classifier else "an Autoencoder or a stack"
        got = ", ".join(type(part).__name__ for part in stack)
        raise ValueError(f"expected {wanted}, got ({got}); trainers return (model, history)")
    layers = models.encoders(value)
    for depth, layer in enumerate(layers):
        choice("activation", layer.activation, models.ACTIVATIONS)
        if layer.w.ndim != 2:
            raise ValueError("this model has a leading axis; take model[i], or use jax.vmap")
        if depth and layer.w.shape[0] != layers[depth - 1].w.shape[1]:
            raise ValueError(
                f"layer {depth + 1} takes {layer.w.shape[0]} features, but the layer below has "
                f"{layers[depth - 1].w.shape[1]} units; stack layers from the input upwards"
            )
    return layers


def array(x: Any, name: str = "x") -> Any:
    """`x` as an array of real numbers, not copied if it is one already."""
    if isinstance(x, jax.Array):
        if not is_tracer(x) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{name} spans processes; pass a NumPy array or memmap, and mesh=")
        if is_tracer(x) and any((sharding := jax.typeof(x).sharding).spec):
            # Rows cannot be indexed along an Explicit axis, so each device gets them all, once.
            x = jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))
    elif hasattr(x, "detach"):  # PyTorch, whose tensors NumPy may be unable to reach or type
        x = x.detach().cpu()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    elif hasattr(x, "toarray"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray()")
    elif isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(float), np.nan)
    elif hasattr(x, "iloc") and x.ndim == 2:
        x = _frame(x, name)
    elif not isinstance(x, np.memmap):
        try:
            x = np.asarray(x)
            x = x.astype(float) if x.dtype == object else x
        except jax.errors.TracerArrayConversionError:
            x = jnp.asarray(x)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if x.dtype.kind not in "fiub" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, got dtype {x.dtype}; convert it first")
    return x


def numeric_columns(frame: Any, name: str) -> None:
    """Names the first column of a DataFrame that does not hold numbers."""
    for column, values in frame.items() if hasattr(frame, "iloc") and frame.ndim == 2 else ():
        mixed = values.dtype == object and all(isinstance(v, numbers.Real) for v in values.dropna())
        if values.dtype.kind not in "fiub" and not mixed:
            raise ValueError(
                f"column {column!r} of {name} holds {values.dtype}, not numbers; encode or drop it"
            )


def _frame(frame: Any, name: str) -> np.ndarray:
    numeric_columns(frame, name)
    x = frame.to_numpy()
    return frame.to_numpy(float, na_value=np.nan) if x.dtype == object else x


def table(x: Any, width: int | None = None, name: str = "x") -> Any:
    """`x` as an array [rows, width], with its values not yet read."""
    x = array(x, name)
    if x.ndim != 2:
        fix = f"{name}.reshape(len({name}), -1)" if x.ndim > 2 else f"{name}[None] for one row"
        raise ValueError(f"{name} must be [rows, features], got shape {x.shape}; use {fix}")
    if 0 in x.shape:
        raise ValueError(f"{name} has no rows or no features (shape {x.shape}); pass some data")
    if width is not None and x.shape[1] != width:
        fix = f"it looks transposed: pass {name}.T" if len(x) == width else "pass the same columns"
        raise ValueError(f"{name} has {x.shape[1]} features but the model takes {width}; {fix}")
    return x


def bad_entry(x: Any, name: str, gaps: bool, columns: Any = None, first_row: int = 0) -> ValueError:
    """The error for the first entry of `x` that is not a finite float32."""
    x = np.asarray(x, float)
    row, column = np.argwhere(~(np.abs(x) <= np.finfo("f").max) & ~(gaps & np.isnan(x)))[0]
    value = x[row, column]
    found = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value} (too large)"
    where = f"row {first_row + row}, column {column if columns is None else repr(columns[column])}"
    fix = ', or see noise="missing", init(gaps=True) and restore' if np.isnan(value) else ""
    return ValueError(f"{name} has {found} at {where}; drop or replace such entries{fix}")


def float32_holds(x: Any, name: str, columns: Any = None) -> None:
    """Refuses a column whose variation would be lost in rounding `x` to float32."""
    kept = x.dtype == np.float64 and jax.dtypes.canonicalize_dtype(float) == np.float64
    if is_tracer(x) or kept or np.can_cast(x.dtype, np.float32):
        return
    sample = np.ma.masked_invalid(np.asarray(x[:: len(x) // 256 + 1], float))
    mean, std = sample.mean(0).filled(0), sample.std(0).filled(0)
    step = np.abs(mean) * np.finfo(np.float32).eps
    varies = std > 1e-6 * step  # by more than float64's own rounding
    # A loss that is negligible beside the other columns' variation does no harm.
    lost = (
        varies & (16 * step > std) & (1000 * step > np.median(std[varies] if varies.any() else 0))
    )
    if lost.any():
        i = lost.argmax()
        raise ValueError(
            f"column {i if columns is None else repr(columns[i])} of {name} varies by {std[i]:.3g} "
            f"around {mean[i]:.6g}, which float32 would round away; subtract its mean first"
        )


def tied_scale(sample: Any, ends: Any, activation: str, output: str) -> None:
    """One matrix cannot both keep bounded units in their range and undo the data's units."""
    bounded = ("sigmoid", "tanh")
    if is_tracer(sample) or is_tracer(ends[0]) or not {activation, output} & set(bounded):
        return
    # On the digits, such a layer explains 0.96 of the variance within these limits, then falls off.
    spread = np.sqrt(np.nanvar(np.asarray(sample, float), 0).mean())
    if spread > 2 or 0 < ends[1] - ends[0] < 0.2:
        raise ValueError(
            f"x ranges from {ends[0]:.6g} to {ends[1]:.6g}, but tied weights with "
            f"{activation if activation in bounded else output} units only train at a scale near "
            "1; scale x into [0, 1] or to unit variance, or use tied=False"
        )


def out_of_range(ends: Any, output: str) -> Any:
    low, high = models.RANGES.get(output, (-math.inf, math.inf))
    return (ends[0] < low - 1e-5) | (ends[1] > high + 1e-5)


def output_range(ends: Any, output: str) -> None:
    if not is_tracer(ends[0]) and out_of_range(ends, output):
        low, high = models.RANGES[output]
        raise ValueError(
            f"x ranges from {ends[0]:.6g} to {ends[1]:.6g}, but a {output} output covers only "
            f"[{low}, {high}]; scale x into that range (8-bit images: x / 255), or use "
            'output="linear" with error="squared" and tied=False'
        )


def labels(y: Any, rows: int, num_classes: int | None, name: str = "y") -> tuple[Any, int]:
    """The labels as a vector, and the number of classes."""
    y = array(y, name)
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
        return y, count("num_classes", num_classes)
    y = np.asarray(y)
    found = np.unique(y).astype(float)
    wrong = found[~np.isfinite(found) | (found < 0) | (found != np.round(found))]
    if len(wrong):
        raise ValueError(
            f"{name} has the label {wrong[0]:g}; labels must be whole numbers from 0, "
            f"as from np.unique({name}, return_inverse=True)"
        )
    if num_classes is None:
        if len(found) == 1:
            raise ValueError(f"{name} has a single class, {found[0]:g}; give at least two")
        if found[-1] > 1000 + 10 * len(found):
            raise ValueError(
                f"{name} has {len(found)} classes but the label {found[-1]:.0f}; renumber them "
                f"with np.unique({name}, return_inverse=True), or pass num_classes="
            )
        return y, int(found[-1]) + 1
    if found[-1] >= count("num_classes", num_classes):
        raise ValueError(
            f"{name} has the label {found[-1]:g} but there are {num_classes} classes, counted "
            "from 0; give fit_head a larger num_classes"
        )
    return y, num_classes
