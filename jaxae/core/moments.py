"""The centre, spread and covariance of a sample's columns, and the norms of its rows."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxae.core import activations
from jaxae.core.activations import Activation
from jaxae.core.pytrees import Scalar

RIDGE = 0.1
WIDEST_COVARIANCE = 4096  # past this, a sample says little of it, and at great cost


def moments(x: Array) -> tuple[Array, Array]:
    """Each column's mean and spread. Missing entries are left out.

    The spread is the standard deviation, but at least the median one, so that a column that is
    nearly constant, like a corner pixel, does not get huge weights.
    """
    seen = ~jnp.isnan(x)
    count = jnp.maximum(seen.sum(0), 1)
    mean = jnp.where(seen, x, 0).sum(0) / count
    std = jnp.sqrt((jnp.where(seen, x - mean, 0) ** 2).sum(0) / count)
    varies = std > 8 * jnp.finfo(x.dtype).eps * jnp.abs(mean)  # by more than the mean's rounding
    median = jnp.sort(jnp.where(varies, std, jnp.inf))[varies.sum() // 2]
    fallback = jnp.where(mean.any(), jnp.abs(mean).max(), 1)
    return mean, jnp.maximum(std, jnp.where(varies.any(), median, fallback))


def aimed_at(output: Activation, target: Array) -> tuple[Array, Array]:
    """The preactivations that give each column's mean, and how far they must vary about that."""
    centre = activations.inverse(output, moments(target)[0])
    if activations.saturates(output):
        return centre, jnp.ones_like(centre)
    a = activations.inverse(output, target)
    return centre, moments(jnp.where(jnp.isinf(a), jnp.nan, a))[1]


def at_most_one(x: Array) -> Array:
    """Scaled so that its squares neither overflow nor vanish."""
    return x / (jnp.abs(x).max() + jnp.finfo(x.dtype).tiny)


def row_norms(rows: Array) -> Array:
    return jnp.sqrt((rows * rows).sum(-1, keepdims=True))


def with_norms(rows: Array, norms: Scalar) -> Array:
    return rows * (norms / jnp.maximum(row_norms(rows), 1e-30))


def whitenings(centred: Array, powers: Sequence[float]) -> list[Array]:
    """(Σ / its mean eigenvalue + 0.1)^−p for each power p. For very wide rows, the scalar 1."""
    if centred.shape[1] > WIDEST_COVARIANCE:
        return [jnp.ones((), centred.dtype) for _ in powers]
    x = at_most_one(centred.astype(jnp.promote_types(centred.dtype, jnp.float32)))
    variances, axes = jnp.linalg.eigh(x.T @ x, symmetrize_input=False)
    relative = variances.clip(0) / jnp.maximum(variances.mean(), 1e-9) + RIDGE
    return [((axes * relative**-power) @ axes.T).astype(centred.dtype) for power in powers]
