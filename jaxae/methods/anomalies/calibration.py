"""Putting the members' residuals on one scale, from a sample of each half of the rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core.models import Stack
from jaxae.data.arrays import Data
from jaxae.data.compilation import set_up
from jaxae.methods.anomalies.detector import Blend, Detector, Normal, residual, squares
from jaxae.methods.anomalies.thresholds import GROSS

WIDEST = 512  # features; beyond, a covariance for each member costs more than it tells
WIDEST_NORMAL = 2048  # the rows' own covariance is needed only once
RIDGE, RIDGE_ROWS = 0.03, 0.5  # of the mean variance; and more, for each feature to a row
ROW_RIDGE = 0.02  # the same, for the rows' own covariance
LEAST_SPREAD = 0.1
LEAST_TRIM = 0.02  # of the rows are left out of any covariance
USUAL = 0.8  # a quantile of the scores, below any anomalies


def _quantile(values: Array, share: float | Array) -> Array:
    """Along the last axis. One of the values, since this compiles far sooner than `quantile`."""
    return jnp.sort(values)[..., jnp.asarray(share * (values.shape[-1] - 1)).astype(int)]


def _weighed(r: Array, kept: Array, ridge: Array) -> tuple[Array, Array]:
    """Rows whose products add up to the covariance of those `kept`, and the ridge in its units."""
    r = r * jnp.sqrt(kept / kept.sum())[:, None]
    return r, ridge * (r**2).sum(0).mean() + 1e-5


def _whitening(r: Array, kept: Array, ridge: Array) -> Array:
    r, ridge = _weighed(r, kept, ridge)
    if r.shape[1] > WIDEST:
        return jax.lax.rsqrt((r**2).sum(0) + ridge)
    variances, vectors = jnp.linalg.eigh(r.T @ r)  # the symmetric root keeps features in place
    return vectors * jax.lax.rsqrt(variances.clip(0) + ridge) @ vectors.T


@set_up()
@jax.default_matmul_precision("highest")
def calibrated(detector: Detector, halves: Data, trims: Data, gains: Data, rows: int) -> Detector:
    """`halves` is [2, rows, features]; `trims` and `gains` are those that each member had."""
    z = jnp.asarray(halves).reshape(-1, halves.shape[-1])
    whole, gaps, width = detector.filled(z), jnp.isnan(z), z.shape[1]
    crowding = RIDGE_ROWS * width / jnp.minimum(rows / 2, halves.shape[1])

    def measured(member: tuple[Stack, Array, Array, Array]) -> tuple[Array, Array]:
        """Whitened on the half that it learnt, so that the other half is as new rows are."""
        model, trim, gain, half = member
        r = residual(model, whole, gaps).reshape(halves.shape)
        errors = ((r[half] * gain) ** 2).sum(1)
        kept = errors <= _quantile(errors, 1 - jnp.maximum(trim, LEAST_TRIM))
        whitening = (gain * _whitening(r[half] * gain, kept, RIDGE + crowding).T).T
        scores = squares(whitening, r[1 - half], gaps.reshape(halves.shape)[1 - half]).sum(1)
        typical = _quantile(scores, 0.5).clip(1e-3)
        return whitening * jax.lax.rsqrt(typical), scores / typical

    members = detector.ensemble, trims, gains, jnp.arange(len(trims)) % 2
    whitening, scores = jax.lax.map(measured, members)
    scores = scores.reshape(-1, 2, halves.shape[1])[:, ::-1].reshape(-1, len(z))  # by pair
    blend, total = None, scores.mean(0)
    if detector.trusting is not None:
        blend, total = _blend(scores, detector.trusting // 2, whole, z)
    normal = None
    if width <= WIDEST_NORMAL:
        highest = jnp.minimum(_quantile(total, 1 - LEAST_TRIM), GROSS * _quantile(total, USUAL))
        mean = (kept := total <= highest) @ whole / kept.sum()
        spread = whole.std(0).clip(LEAST_SPREAD)  # a column that never varied gets the least ridge
        r, ridge = _weighed((whole - mean) / spread, kept, ROW_RIDGE + crowding / 5)
        precision = jnp.linalg.inv(r.T @ r + ridge * jnp.eye(width, dtype=r.dtype))
        normal = Normal(mean, precision / spread / spread[:, None])
    return detector.replace(whitening=whitening, blend=blend, normal=normal)


def _blend(scores: Array, trusting: int, whole: Array, z: Array) -> tuple[Blend, Array]:
    """Also gives each row's total."""
    one = jnp.ones((), z.dtype)
    medians = _quantile(few := whole[:: len(z) // 512 + 1].T, 0.5)
    # Unlike a deviation, this is not swollen by many values in other units.
    spreads = _quantile(jnp.abs(few - medians[:, None]), 0.75) / 1.15
    blend = Blend(one, one, medians, jnp.where(spreads > 1e-7, spreads.clip(max=1), 1), one)
    scores = jnp.vstack([scores, blend.distances(z).sum(1)])
    means = jnp.minimum(scores, _quantile(scores, USUAL)[:, None]).mean(1) + 1e-3
    is_trusting = jnp.arange(len(scores)) < trusting
    weights = jnp.stack([is_trusting, ~is_trusting]) / means
    weights /= _quantile(weights @ scores, USUAL).clip(1e-2)[:, None]
    total = blend.total(*weights @ scores)
    novelty, oddness = (weights[:, :-1] / 2).repeat(2, 1)
    oddness, typical = jnp.append(oddness, weights[1, -1]), _quantile(total, 0.5).clip(0.1)
    return blend.replace(novelty=novelty, oddness=oddness, typical=typical), total
