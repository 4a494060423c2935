"""Naming a row's faulty columns. A wild cell upsets every output, so residuals alone cannot."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.methods.anomalies.detector import Detector, shared

MOST_SUSPECTS = 4
SUSPICIOUS = 3.0  # deviations from what the rest of the row suggests
RESIDUAL_WEIGHT = 10.0  # a typical row's whole score counts as a little more than a mild suspect
UNSEEN = 10.0**2  # the squared surprise of a new category


def suspicions(detector: Detector, z: Array) -> Array:
    """[rows, columns]: the squared surprise of each suspect, and 0 elsewhere.

    The most surprising cell becomes a gap, which clears the cells that only disagreed with it.
    """
    normal, owners = detector.normal, detector.columns.owners

    def with_another(_: int, found: Array) -> Array:
        gaps = jnp.isnan(z) | (found > 0)[:, owners]
        each = z**2 if normal is None else normal.surprises(jnp.where(gaps, jnp.nan, z))
        surprise = jax.ops.segment_max(jnp.where(gaps, 0, each).T, owners, found.shape[1]).T
        is_worst = surprise.argmax(1, keepdims=True) == jnp.arange(found.shape[1])
        return found + jnp.where(is_worst & (surprise > SUSPICIOUS**2), surprise, 0)

    is_unseen = ~detector.columns.is_number & (detector.by_column(z) == 0)
    return jax.lax.fori_loop(0, MOST_SUSPECTS, with_another, UNSEEN * is_unseen.astype(z.dtype))


def _without_suspects(detector: Detector, z: Array) -> tuple[Array, Array]:
    found = suspicions(detector, z)
    return jnp.where((found > 0)[:, detector.columns.owners], jnp.nan, z), found


def column_scores(detector: Detector, cells: Array) -> Array:
    """A row's score is shared by the suspects, and by the residuals that are left without them."""
    z, voices = detector.features(cells), detector.voices(cells)
    if detector.normal is None:
        return detector.by_column(detector.scores(z, voices))
    rest, found = _without_suspects(detector, z)
    before, after = jax.lax.map(lambda z: detector.scores(z, voices), jnp.stack([z, rest]))
    return shared(before.sum(1), found + RESIDUAL_WEIGHT * detector.by_column(after))


def expected_features(detector: Detector, cells: Array) -> Array:
    rest, _ = _without_suspects(detector, detector.features(cells))
    return detector.denoised(detector.filled(rest))
