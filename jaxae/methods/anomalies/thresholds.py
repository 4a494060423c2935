"""From scores to alarms."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxae.data import arrays, settings, values

# Rows are plainly apart if most score so high, and all so many times as high as the others.
GROSS, GAP, SURE = 8.0, 1.3, 10.0
FEW, GROSS_PATTERN = 0.2, 1e5  # a larger share of the rows, or a pattern, must score this high


def rows_needed(false_positive_rate: float) -> int:
    return math.ceil(1 / settings.number("false_positive_rate", false_positive_rate) - 1 - 1e-9)


def anomaly_threshold(
    scores: ArrayLike, false_positive_rate: float, *, sample_weight: ArrayLike | None = None
) -> float:
    """The score that new normal rows exceed, on average, at no more than `false_positive_rate`.

    `scores` must be those of normal rows that the model was not trained on. With their
    `sample_weight`, the rate is a share of the weight.
    """
    scores, needed = np.asarray(arrays.array(scores, "scores")), rows_needed(false_positive_rate)
    if scores.ndim != 1 or not np.isfinite(scores).all():
        raise ValueError("scores must be one finite number a row, as from anomaly_score")
    if len(scores) < needed:
        raise ValueError(
            f"{len(scores)} rows are too few for a false_positive_rate of {false_positive_rate}; "
            f"hold out at least {needed} normal rows, or raise the rate"
        )
    # A new row is as likely to fall in any of the n + 1 gaps between the sorted scores.
    given = np.ones(len(scores)) if sample_weight is None else sample_weight
    order = np.argsort(-scores)
    weight = np.asarray(values.weights(given, scores.shape, "sample_weight"), float)[order]
    above = weight.cumsum() <= (weight.sum() + weight.mean()) * false_positive_rate * (1 + 1e-9)
    return float(scores[order[max(above.sum() - 1, 0)]])


def below_the_gross(scores: np.ndarray) -> float:
    """A threshold under a detector's scores for the rows that are plainly apart, or infinity.

    In a table whose rows mostly repeat, rarer patterns are apart too, but are no anomalies.
    """
    ordered = np.sort(scores)
    least = GROSS_PATTERN if len(np.unique(ordered)) < len(ordered) / 2 else GROSS
    for i in np.flatnonzero(ordered[1:] > GAP * np.maximum(ordered[:-1], np.median(ordered))):
        median = np.median(apart := ordered[i + 1 :])
        # In a long tail, the log of a gap times the rows beyond it is about 1 by chance alone.
        is_chance = len(apart) * np.log(ordered[i + 1] / max(ordered[i], 1e-30)) < SURE
        bar = least if len(apart) <= FEW * len(ordered) else GROSS_PATTERN
        if median > bar and not is_chance:
            return float(np.sqrt(ordered[i] * ordered[i + 1]))
    return math.inf
