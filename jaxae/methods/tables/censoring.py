"""Finding the columns whose high, or low, values are the likelier to be missing.

If a cell's odds of being missing are exp(a + b rank), rows in which the model expects a high rank
lack it more often, and that gives b. A missing cell's distribution is then an observed one's,
times exp(b rank).
"""

import numpy as np
from scipy.special import logsumexp, softmax

from jaxae.methods.tables.knots import Knots

SLOPE = 3.0  # the prior's deviation, of the log odds from a column's lowest rank to its highest
EFFECT = SLOPE**2 / 12  # the variance that this gives the log odds


def _components(a: np.ndarray) -> np.ndarray:
    """Uncorrelated columns with a total variance of 1, the largest last."""
    a = a.astype(float) - a.mean(0)
    return a @ np.linalg.eigh(a.T @ a)[1] / (a.var(0).sum() + 1e-12) ** 0.5


def _evidence(gaps: np.ndarray, causes: np.ndarray, variance: float) -> float:
    """The log Bayes factor for logistic slopes on uncorrelated causes, against none."""
    score, information = gaps @ causes, gaps @ gaps * causes.var(0)
    return np.sum(score**2 / (information + 1 / variance) - np.log1p(information * variance)) / 2


def tilts(knots: Knots, cells: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each column's b, from the rank that is `expected` of each cell by the rest of its row.

    It is weighed by the chance that the gaps follow the column itself, and not any function of
    another column, a sum over the others, or nothing.
    """
    missing, ramps = np.isnan(cells), np.nan_to_num(knots.ramps(cells.T).T)
    each = [_components(np.c_[ramps[:, knots.owner == i], m]) for i, m in enumerate(missing.T)]
    found = np.zeros(len(each), "f")
    for i in np.flatnonzero(missing.any(0) & knots.is_number):
        gaps, others = missing[:, i] - missing[:, i].mean(), each[:i] + each[i + 1 :]
        evidence = [
            _evidence(gaps, rank := expected[:, i], SLOPE**2),
            logsumexp([_evidence(gaps, other, EFFECT) for other in others], b=1 / len(others)),
            _evidence(gaps, _components(np.hstack([other[:, -2:] for other in others])), EFFECT),
            0,
        ]
        found[i] = softmax(evidence)[0] * (gaps @ rank) / (gaps @ gaps * rank.var() + SLOPE**-2)
    return found
