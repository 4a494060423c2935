"""How odd a user's rows are, and why."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae import inference
from jaxae.core import models
from jaxae.core.models import Model
from jaxae.data import arrays, chunks, frames, networks, provenance
from jaxae.methods.anomalies.detector import Detector
from jaxae.methods.anomalies.explanation import column_scores, expected_features
from jaxae.methods.signals.fitting import SignalModel
from jaxae.methods.signals.restoration import channel_scores


def _squared_errors(model: Model, x: Array) -> Array:
    return (models.output(model, x) - x) ** 2


def _total_errors(model: Model, x: Array) -> Array:
    return _squared_errors(model, x).sum(-1)


def _row_scores(detector: Detector, cells: Array) -> Array:
    return detector.scores(detector.features(cells), detector.voices(cells)).sum(-1)


def _run(fn: Callable[[Detector, Array], Array], detector: Detector, x: ArrayLike) -> Array:
    cells = detector.columns.cells(x)
    return inference.run(fn, detector, cells, len(detector.centre), True, chunks.STEADY)


def anomaly_score(
    model: Model | Detector | SignalModel, x: ArrayLike, *, per_feature: bool = False
) -> Array:
    """How odd each row is; higher is odder. `per_feature` splits each score over the columns.

    For a `Detector`, a typical training row scores about 1, and most of a score goes to the
    columns that the rest of the row does not explain. For an autoencoder or a stack, the score is
    the squared reconstruction error.

    For a model from `fit_signal`, `x` is a signal, and each time step gets a score. A spike scores
    high, and so does a channel that stays still for longer than it used to.
    """
    if isinstance(model, SignalModel):
        each = channel_scores(model, x)
        return jax.device_put(arrays.floats(each if per_feature else each.sum(1)))
    if isinstance(model, Detector):
        return _run(column_scores if per_feature else _row_scores, model, x)
    provenance.check_names(model, frames.names(x))
    errors = _squared_errors if per_feature else _total_errors
    return inference.run(errors, model, x, networks.features(model), chunk=chunks.STEADY)


def expected_values(detector: Detector, x: ArrayLike) -> np.ndarray:
    """Each row as the detector would expect it, in the data's units and the training columns.

    A faulty cell, or a gap, is guessed from the rest of its row; the others move only a little.
    With categories, this is an array of objects.
    """
    if not isinstance(detector, Detector):
        raise ValueError("this takes a Detector: from fit_detector, or an estimator's detector_")
    features, columns = (
        np.asarray(_run(expected_features, detector, x)),
        jax.device_get(detector.columns),
    )
    cells = columns.from_features(features.reshape(-1, features.shape[-1]))
    cells = np.where(columns.is_number, cells.clip(columns.low, columns.high), cells)
    return columns.values(cells).reshape(*features.shape[:-1], -1)
