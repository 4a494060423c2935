"""The fills that a normal distribution gives, from which a network need only learn the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MOST_COLUMNS, SAMPLE_ENTRIES = 96, 2**21
ROUNDS, ITERATIONS = 12, 8
PRIOR_ROWS = 0.2  # of unrelated columns, which keep the covariance invertible; more if rows are few


def fit_precision(numbers: np.ndarray) -> np.ndarray | None:
    """The inverse covariance of centred columns with gaps, by expectation maximisation."""
    if (width := numbers.shape[1]) == 1:
        return None
    x = numbers[:: len(numbers) * width**2 // SAMPLE_ENTRIES + 1].astype(float)
    gaps, x, identity = np.isnan(x), np.nan_to_num(x), np.eye(width)
    both, precision = gaps[:, :, None] & gaps[:, None], identity
    prior = PRIOR_ROWS * (1 + 10 * width**2 / len(x))
    for _ in range(ROUNDS):
        doubt = np.linalg.inv(np.where(both, precision, identity)) * both
        whole = x - (doubt @ (x @ precision)[..., None])[..., 0]
        precision = np.linalg.inv((whole.T @ whole + doubt.sum(0) + prior * identity) / len(x))
    return precision.astype("f")


def filled(precision: Array | None, numbers: Array) -> Array:
    """Each row's likeliest completion: exact for up to 8 gaps."""
    gaps, x = jnp.isnan(numbers), jnp.nan_to_num(numbers)
    if precision is None:
        return x
    return x + solved(lambda v: gaps * (v @ precision), -(x @ precision) * gaps, ITERATIONS)


def solved(times: Callable[[Array], Array], wanted: Array, iterations: int) -> Array:
    """For each row, the x with `times(x) = wanted`, by conjugate gradients."""

    def improved(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = state
        turned, size = times(direction), (residual**2).sum(1, keepdims=True)
        step = size / ((direction * turned).sum(1, keepdims=True) + 1e-12)
        residual -= step * turned
        keep = (residual**2).sum(1, keepdims=True) / (size + 1e-12)
        return x + step * direction, residual, residual + keep * direction

    return jax.lax.fori_loop(0, iterations, improved, (jnp.zeros_like(wanted), wanted, wanted))[0]
