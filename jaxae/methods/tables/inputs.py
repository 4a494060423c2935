"""What a predictor is trained on: a table's features, and a ramp over each bin of each number.

A network can then bend sharply in one column, as a tree does. In the finished model the ramps are
an ordinary first layer.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxae.core.models import Classifier, Dense
from jaxae.data import chunks, provenance, tables
from jaxae.data.columns import Columns
from jaxae.data.tables import Table
from jaxae.methods.tables.knots import fit_knots

MOST_BINS, FEWEST_BINS, ALL_BINS = 16, 6, 256
REACH = 12  # beyond so many units, a feature itself has no more effect
RAMP_GAIN = 0.4  # so that the smooth trend is learnt first


class Front(NamedTuple):
    """Training rows are `(ramps(features) − centre) gain`."""

    ramps: Dense | None
    centre: np.ndarray
    gain: np.ndarray
    features: Table

    def before(self, model: Classifier) -> Classifier:
        """The model as one of the features."""
        first, *upper = model.encoders
        w = self.gain[:, None] * first.w
        layers = self.ramps, first.replace(w=w, b=first.b - self.centre @ w), *upper
        model = jax.device_put(model.replace(encoders=tuple(filter(None, layers))))
        provenance.record(None, model, self.features)
        return model


def prepared(columns: Columns, cells: np.ndarray) -> tuple[Front, np.ndarray]:
    x = columns.features(cells)
    features, numbers = tables.checked(x), columns.is_number.sum()
    bins, ramps, gain = min(MOST_BINS, ALL_BINS // max(numbers, 1)), None, np.ones(x.shape[1], "f")
    if numbers and bins >= FEWEST_BINS:
        ramps = _ramps(columns, cells, bins, x.shape[1])
        x = np.asarray(chunks.map_rows(Dense.__call__, ramps, x))
        gain = np.r_[REACH * gain, np.full(x.shape[1] - len(gain), RAMP_GAIN, "f")]
    centre = x.mean(0, float).astype("f")
    return Front(ramps, centre, gain, features), (x - centre) * gain


def _ramps(columns: Columns, cells: np.ndarray, bins: int, features: int) -> Dense:
    knots = fit_knots(columns, cells, bins, None)
    is_bin = knots.ordered & np.isfinite(np.asarray(knots.below))
    is_bin &= np.bincount(knots.owner)[knots.owner] > 2  # or its ramp is the feature itself
    place, width = np.searchsorted(columns.owners, knots.owner[is_bin]), knots.below[is_bin]
    identity = np.eye(features, dtype="f")
    w = np.hstack([identity / REACH, identity[:, place] * 2 / width])
    b = np.r_[np.zeros(features, "f"), 1 - 2 * knots.at[is_bin] / width]
    return Dense(w, b, "hard_tanh")  # type: ignore[arg-type]
