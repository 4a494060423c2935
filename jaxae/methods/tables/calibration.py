"""Making a classifier's probabilities true, by its logits on rows that it did not train on."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from jaxae.core.models import Dense
from jaxae.data import feeds
from jaxae.data.tables import Table

PRIOR = 1.0  # holds the logits as they are; without it, having no error would sharpen them for ever


def calibration(head: Dense, held_out: Sequence[Table]) -> Dense:
    """The head with the gain, and the shift for each class, that give the least log loss."""
    rows = feeds.joined([table.examples for table in held_out])
    logits = np.asarray(rows.x, float)
    hot = np.eye(logits.shape[1])[rows.target]
    weight = np.ones(len(hot)) if rows.weight is None else rows.weight / rows.weight.mean()

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(parameters[0]) * logits
        log_p = special.log_softmax(scaled + parameters[1:], axis=1)
        slopes = weight[:, None] * (np.exp(log_p) - hot)
        value = -weight @ (hot * log_p).sum(1) + PRIOR * parameters @ parameters / 2
        return value, np.r_[(slopes * scaled).sum(), slopes.sum(0)] + PRIOR * parameters

    start = np.zeros(1 + logits.shape[1])
    bounds = [(-10, 10)] * len(start)
    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x.astype("f")
    return head.replace(w=np.exp(best[0]) * head.w, b=np.exp(best[0]) * head.b + best[1:])
