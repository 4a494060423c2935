"""The units in which a ladder adds its noise, so that one level suits images and tables."""

import numpy as np

from jaxae.data import arrays, wild
from jaxae.data.arrays import Data
from jaxae.data.compilation import required
from jaxae.methods.ladder.network import Scaling

ALIKE = 0.1  # ranges that differ by less than this share are taken to be one, as pixels' are
MOST_DEVIATIONS = 10  # in a column's range, or a rare value would outweigh all others
MOST_SPREAD = 4  # times a column's deviation; past it, noise would drown the finer detail
PAIRED = 512  # rows, each with as many others


def scaling_of(sample: Data) -> Scaling:
    """Evens out the columns, and gives the typical principal axis a deviation of 1."""
    xp = arrays.namespace(sample)
    low, high, *_ = wild.tame_range(sample, np.ones(sample.shape[1], bool), wild.RARE)
    tame, span, varies = sample.clip(low, high), high - low, high > low
    span = required(varies.any(), span, lambda: "every row of x is the same; give rows that differ")
    usual = xp.nanmedian(xp.where(varies, span, np.nan))
    share_a_range = (abs(span - usual) < ALIKE * usual).sum() > varies.sum() / 2
    gain = varies / xp.where(varies, span, 1)
    z = (tame - low) * gain
    centre, deviation = low + span * z.mean(0), z.std(0).clip(1 / MOST_DEVIATIONS)
    unit = xp.where(share_a_range, 1, deviation)
    z = (z - z.mean(0)) / unit
    # The mean of the covariance's eigenvalues, weighed by themselves, is Σλ² / Σλ.
    total, squares = (z**2).sum(1).mean(), ((z[:PAIRED] @ z[PAIRED : 2 * PAIRED].T) ** 2).mean()
    variance = xp.minimum(squares / total, MOST_SPREAD**2 * total / varies.sum())
    return Scaling(low, high, centre, (gain / unit / variance**0.5).astype(sample.dtype))  # type: ignore[arg-type]
