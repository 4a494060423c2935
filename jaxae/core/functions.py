"""`corrupt` and `loss`, on arrays with any leading axes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import names, seeds
from jaxae.core.batch import Batch, Loss
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Scalar, private


def _batch(key: Array, x: Array, target: Array | None = None, weight: Array | None = None) -> Batch:
    leading = x.shape[:-1]
    rows = math.prod(leading)
    x = jnp.reshape(private(x), (rows, -1)).astype(jnp.result_type(x, 1.0))
    if target is not None:
        target = jnp.reshape(private(target), (rows, *target.shape[len(leading) :]))
    share: Array | np.ndarray
    if weight is None:
        share = np.full(rows, 1 / rows, jnp.promote_types(x.dtype, jnp.float32))
    else:
        share = jnp.reshape(private(weight), rows) / jnp.sum(private(weight))
    row_seeds = seeds.derive(seeds.seed_of(key), np.arange(rows))
    return Batch(x, x if target is None else target, share, row_seeds)  # type: ignore[arg-type]


def corrupt(key: Array, x: Array, level: Scalar, noise: str | Noise | RowNoise = "mask") -> Array:
    """A noisy copy of `x`, [..., features]."""
    return names.noise(noise)(_batch(key, x), level)[0].reshape(x.shape)


def loss[T](
    key: Array,
    model: T,
    x: Array,
    objective: Loss[T] | Objective = Objective(),
    *,
    target: Array | None = None,
    sample_weight: Array | None = None,
    step: int | Array = 0,
) -> Array:
    """The objective over the rows of `x`, [..., features], under the noise of `corrupt(key, x)`.

    `target` and `sample_weight` have the same leading axes. Schedules are read at `step`.
    """
    batch = _batch(key, x, target, sample_weight).replace(step=step)
    return names.loss(objective)(model, batch)[0]
