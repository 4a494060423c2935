"""Flagging odd rows."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from jaxae.data.columns import plain
from jaxae.methods.anomalies import thresholds
from jaxae.methods.anomalies.detector import Detector
from jaxae.methods.anomalies.fitting import LEVELS, fit_detector
from jaxae.methods.anomalies.scores import anomaly_score, expected_values
from jaxae.methods.tables.runs import key_from
from jaxae.sklearn.base import Seed, TableEstimator, counted, parameters
from jaxae.training.history import warn

MOST_SCORED = 2**15  # rows, for the threshold
SPARED_ROWS = 0.7  # an extreme row widens its own column's scale, and so scores a little low


@parameters
class AutoencoderDetector(OutlierMixin, TableEstimator):
    """Flags odd rows with `fit_detector`. As in scikit-learn, outliers are −1 and score low.

    The training rows may hold anomalies. Each is scored as a new row would be, so they all set the
    threshold: it flags `false_positive_rate` of them, and any more that are plainly apart. If you
    know their `contamination`, give it, even if it is 0; any other value is the share to flag.
    """

    false_positive_rate: float = 0.05
    hidden: Sequence[int] = (64, 64)
    levels: Sequence[float] = LEVELS
    epochs: int | None = None
    batch_size: int | None = 128
    learning_rate: float | None = None
    random_state: Seed = None
    contamination: float | None = None

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        kept, rng = counted(X := self._table(X, reset=True), sample_weight), self._rng()
        if (count := len(kept.rows)) < 3:
            raise ValueError(f"a detector needs 3 rows or more; got {count} sample(s)")
        rate, needed = self.false_positive_rate, thresholds.rows_needed(self.false_positive_rate)
        if count < needed and not self.contamination:
            warn(
                f"{count} rows are too few for a false_positive_rate of {rate}: it needs {needed}; "
                f"using {(rate := 1 / (count + 1)):.3g}"
            )
        settings = key_from(rng), kept.of(X), self.hidden, self.levels, self._solver()
        options = {"contamination": self.contamination, "sample_weight": kept.weight}
        detector, _ = fit_detector(*settings, **options)  # type: ignore[arg-type]
        if count > MOST_SCORED:
            kept = kept.at(np.sort(rng.choice(count, MOST_SCORED, replace=False)))
        scores = np.asarray(anomaly_score(detector, kept.of(X)), float)
        self.offset_ = -self._threshold(scores, kept.weight, rate)
        self.columns_, ones = detector.columns, np.ones(len(detector.columns.owners), "f")
        self.model_ = detector.replace(columns=plain(0 * ones, ones))
        return self

    def _threshold(self, scores: np.ndarray, weight: np.ndarray | None, rate: float) -> float:
        gross = np.inf if self.contamination == 0 else thresholds.below_the_gross(scores)
        if self.contamination:
            share = 1 - self.contamination - 1e-9
            threshold = float(np.quantile(scores, share, method="inverted_cdf", weights=weight))
            return min(threshold, gross) if (scores == threshold).sum() > 1 else threshold
        rate = max(rate - SPARED_ROWS / len(scores), 1 / (len(scores) + 1))
        threshold = thresholds.anomaly_threshold(scores, rate, sample_weight=weight)
        # Just under that row's score, so that it is flagged too, unless others tie with it.
        threshold *= 1 - 1e-6 * ((scores == threshold).sum() == 1)
        return min(threshold, gross)

    @property
    def detector_(self) -> Detector:
        """For `anomaly_score` and the plots. `model_` is the same for scaled rows."""
        check_is_fitted(self)
        return self.model_.replace(columns=self.columns_)

    def _scores(self, X: ArrayLike, per_feature: bool) -> np.ndarray:
        scores = anomaly_score(self.detector_, self._table(X), per_feature=per_feature)
        return np.asarray(scores, float)

    def expected_values(self, X: ArrayLike) -> np.ndarray:
        """What each cell should have held, [rows, features]; see `jaxae.expected_values`."""
        return expected_values(self.detector_, self._table(X))

    def feature_scores(self, X: ArrayLike) -> np.ndarray:
        """Each column's share of a row's anomaly score, [rows, features]; higher is odder."""
        return self._scores(X, per_feature=True)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        return -self._scores(X, per_feature=False)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)
