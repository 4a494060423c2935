"""A normal distribution for a wide table: a few factors, and each column's own noise."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.data.arrays import Data
from jaxae.methods.tables import linear

MOST_FACTORS, SAMPLE_ENTRIES = 64, 2**22
ROUNDS, ITERATIONS = 12, 4
PRIOR_ROWS = 1.0  # of pure noise, so that no column is trusted without limit


class Factors(NamedTuple):
    """For rows divided by `noise`, the inverse covariance is I − `directions` `directions`ᵀ."""

    noise: Data
    directions: Data  # [columns, factors]

    def diagonal(self) -> Data:
        """Of the inverse covariance."""
        return (1 - (self.directions**2).sum(1)) / self.noise**2

    def filled(self, numbers: Array) -> Array:
        """Each row's likeliest completion. By Woodbury's identity, only its factors are sought."""
        gaps, x, u = jnp.isnan(numbers), jnp.nan_to_num(numbers), self.directions
        z = linear.solved(lambda z: z - (gaps * (z @ u.T)) @ u, (x / self.noise) @ u, ITERATIONS)
        return jnp.where(gaps, z @ u.T * self.noise, x)


def fit_factors(rng: np.random.Generator, numbers: np.ndarray) -> Factors:
    """Of centred columns with gaps. Each round refills those, and takes one power iteration."""
    x = numbers[:: numbers.size // SAMPLE_ENTRIES + 1]
    seen, x, (rows, width) = ~np.isnan(x), np.nan_to_num(x), x.shape
    count, noise, whole = min(MOST_FACTORS, -(-rows // 4)), np.ones(width, "f"), x
    scores = rng.standard_normal((rows, count), "f")
    chance = (1 + (width / rows) ** 0.5) ** 2  # the largest variance that noise alone gives
    for _ in range(ROUNDS):
        z = whole / noise
        axes = np.linalg.qr(z.T @ scores)[0]
        variances, turn = np.linalg.eigh((scores := z @ axes).T @ scores / rows)
        kept = 1 - chance / variances.clip(chance)
        directions, unit = axes @ turn * kept**0.5, noise
        expected = z @ directions @ directions.T * unit
        whole = np.where(seen, x, expected)
        # A cell helped to find its own row's factors and its own column's loadings.
        freedom = seen.sum(0) * (1 - (directions**2).sum(1)) * (1 - kept.sum() / rows)
        noise = ((((whole - expected) ** 2).sum(0) + PRIOR_ROWS) / (freedom + PRIOR_ROWS)) ** 0.5
        noise = noise.astype("f")
    return Factors(unit, directions[:, kept > 0].astype("f"))
