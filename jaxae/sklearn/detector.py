"""Flagging odd rows."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from jaxae.data.columns import plain
from jaxae.methods import anomalies
from jaxae.methods.tables.runs import key_from
from jaxae.sklearn.base import Seed, TableEstimator, counted, parameters
from jaxae.training.history import warn


@parameters
class AutoencoderDetector(OutlierMixin, TableEstimator):
    """Flags odd rows with `fit_detector`. As in scikit-learn, outliers are −1 and score low.

    A fifth of the rows, or up to half if that is too few, is held out to set the threshold for
    `false_positive_rate`.
    """

    false_positive_rate: float = 0.05
    hidden: Sequence[int] = (64, 64)
    levels: Sequence[float] = (0.2, 0.5, 1.0)
    epochs: int | None = None
    batch_size: int | None = 128
    learning_rate: float | None = None
    random_state: Seed = None

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        kept, rng = counted(X := self._table(X, reset=True), sample_weight), self._rng()
        count, needed = len(kept.rows), anomalies.rows_needed(self.false_positive_rate)
        if count < 3:
            raise ValueError(f"a detector needs 3 rows or more; got {count} sample(s)")
        size = min(max(count // 5, needed), count // 2)
        if size < needed:
            warn(
                f"{count} rows are too few for a false_positive_rate of "
                f"{self.false_positive_rate}: it needs {2 * needed}; using {1 / (size + 1):.3g}"
            )
        held, rest = map(kept.at, np.split(rng.permutation(count), [size]))
        detector, _ = anomalies.fit_detector(
            key_from(rng),
            rest.of(X),
            self.hidden,
            self.levels,
            self._solver(),
            sample_weight=rest.weight,
        )
        scores = anomalies.anomaly_score(detector, held.of(X))
        rate = max(self.false_positive_rate, 1 / (size + 1))
        self.offset_ = -anomalies.anomaly_threshold(scores, rate, sample_weight=held.weight)
        self.columns_, ones = detector.columns, np.ones(len(detector.columns.owners), "f")
        self.model_ = detector.replace(columns=plain(0 * ones, ones))
        return self

    def _scores(self, X: ArrayLike, per_feature: bool) -> np.ndarray:
        check_is_fitted(self)
        detector = self.model_.replace(columns=self.columns_)
        return np.asarray(
            anomalies.anomaly_score(detector, self._table(X), per_feature=per_feature), float
        )

    def feature_scores(self, X: ArrayLike) -> np.ndarray:
        """Each column's share of a row's anomaly score, [rows, features]; higher is odder."""
        return self._scores(X, per_feature=True)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        return -self._scores(X, per_feature=False)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)
