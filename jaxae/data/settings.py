"""Checks of settings. Shapes are always checked; a traced value that is wrong becomes NaN."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import names
from jaxae.core.pytrees import Scalar, schedules
from jaxae.data.compilation import is_tracer, required


class Limit(NamedTuple):
    allows: Callable[[Scalar], bool | Array]
    wording: str


_FRACTION = Limit(lambda v: (v >= 0) & (v < 1), "at least 0 and below 1")
_OPEN_FRACTION = Limit(lambda v: (v > 0) & (v < 1), "above 0 and below 1")
_POSITIVE = Limit(lambda v: (v > 0) & (v < math.inf), "above 0 and finite")
_WEIGHT = Limit(lambda v: (v >= 0) & (v < math.inf), "at least 0 and finite")
LIMITS = {
    **dict.fromkeys(["dropout", "label_smoothing", "share"], _FRACTION),
    **dict.fromkeys(["sparsity", "false_positive_rate"], _OPEN_FRACTION),
    **dict.fromkeys(["learning_rate", "emphasis", "radius"], _POSITIVE),
    **dict.fromkeys(["corruption", "sparsity_weight", "weight_decay", "l1"], _WEIGHT),
    **dict.fromkeys(["denoising", "decay"], _WEIGHT),
    **dict.fromkeys(["contraction", "revival", "penalty_weight", "consistency"], _WEIGHT),
}


def count(name: str, value: object) -> int:
    if isinstance(value, jax.Array):
        raise ValueError(f"{name} sets a shape, so it cannot be traced or swept; pass a plain int")
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def sizes(hidden: int | Sequence[int]) -> list[int]:
    found = [count("hidden", size) for size in (hidden if np.ndim(hidden) else [hidden])]  # type: ignore[union-attr]
    if not found:
        raise ValueError("hidden is empty; give at least one layer size, such as (200,)")
    return found


def number(name: str, value: Scalar) -> Scalar:
    """The setting as one float type, so that `3` and `3.0` share a compiled program."""
    if callable(value):
        raise ValueError(
            f"{name} cannot be a schedule here; for a rate, give it to an optax optimizer"
        )
    if np.shape(value) != () or not (is_tracer(value) or np.asarray(value).dtype.kind in "fiu"):
        raise ValueError(f"{name} must be one number, got {value!r}; to try several, use sweep")
    limit, scalar = LIMITS[name], value if is_tracer(value) else float(value)
    return required(
        limit.allows(scalar), scalar, lambda: f"{name} must be {limit.wording}, got {value}"
    )


def corruption(level: Scalar, noise: object) -> Scalar:
    level = number("corruption", level)
    return required(
        not names.noise(noise).is_probability or level <= 1,  # type: ignore[arg-type]
        level,
        lambda: f"the corruption level of {noise} noise is a probability, got {level}; 30% is 0.3",
    )


def _checked(record: object, name: str, value: Scalar) -> Scalar:
    if name == "corruption":
        return corruption(value, getattr(record, "noise", "mask"))
    return number(name, value)


def numbers_of[T](record: T) -> T:
    """The record with each number checked by its name. `scheduled` checks its schedules."""
    fields, skipped = dataclasses.fields(record), schedules(record)  # type: ignore[arg-type]
    values = {field: getattr(record, field.name) for field in fields if field.name in LIMITS}
    checked = {
        field.name: _checked(record, field.name, value)
        for field, value in values.items()
        if field.name not in skipped and (value is not None or field.default is not None)
    }
    return dataclasses.replace(record, **checked)  # type: ignore[type-var]


def scheduled(record: object, steps: int) -> list[Scalar]:
    """The least and greatest value of each schedule over a run, checked."""
    extremes = []
    for name, schedule in schedules(record).items():
        some_steps = np.linspace(0, steps - 1, 1024).round().astype(np.int32)
        try:
            values = jnp.asarray(jax.vmap(schedule)(some_steps))  # type: ignore[arg-type]
        except jax.errors.ConcretizationTypeError as error:
            raise ValueError(
                f"the schedule for {name} is traced, so write it with jnp.where or jnp.minimum, "
                "not Python's if or min"
            ) from error
        extremes += [_checked(record, name, value) for value in (values.min(0), values.max(0))]
    return extremes


def key(value: Array) -> Array:
    dtype, shape = getattr(value, "dtype", np.dtype(object)), getattr(value, "shape", None)
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and shape == (2,)):
        got = type(value).__name__ if shape is None else f"an array of shape {shape}"
        raise ValueError(f"the first argument must be one key, like jax.random.key(0); got {got}")
    return value


def per_layer[T](name: str, value: T | Sequence[T], depth: int) -> list[T]:
    """One value for each layer, from one for all or a sequence."""
    values = cast(
        list[T],
        [*value]
        if isinstance(value, Sequence) and type(value) in (list, tuple)
        else [value] * depth,
    )
    if len(values) != depth:
        raise ValueError(
            f"{name} has {len(values)} entries for {depth} layers; give one, or one each"
        )
    return values
