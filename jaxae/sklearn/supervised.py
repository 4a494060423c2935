"""Predicting a class or a quantity from a table."""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxae.core import models
from jaxae.core.objective import Objective
from jaxae.core.supervision import Regression, Supervision
from jaxae.data import chunks, frame_edits, frames, settings, wild
from jaxae.data.columns import read_table
from jaxae.methods.tables import prediction
from jaxae.sklearn.base import Counted, Seed, TableEstimator, counted, parameters

UNSET = "unset"


class _Predictor(TableEstimator):
    hidden: int | Sequence[int]
    activation: str
    corruption: float
    noise: str
    members: int | None

    def _fit(
        self,
        X: ArrayLike,
        y: np.ndarray,
        kept: Counted,
        unlabelled: ArrayLike | None,
        loss: Supervision,
    ) -> None:
        """`y` is for the first of the `kept` rows."""
        X, weight = kept.of(X), kept.weight
        if unlabelled is not None:
            self._require_no_earlier_steps()
            if not frames.is_frame(unlabelled) and np.ndim(unlabelled) == 1:
                raise ValueError("unlabelled must be rows like X's; give weights as sample_weight=")
            X = frame_edits.joined(X, unlabelled := self._table(unlabelled))
            weight = None if weight is None else np.r_[weight, np.ones(len(unlabelled))]  # type: ignore[arg-type]
        members = None if self.members is None else settings.count("members", self.members)
        denoising = Objective(self.corruption, self.noise)
        design = prediction.Design(
            self.hidden, self.activation, denoising, loss, self._solver(), members
        )
        _, cells = self._fit_columns(X, weight)
        self.model_ = prediction.fit_predictor(self._rng(), design, self.columns_, cells, y, weight)

    def _require_no_earlier_steps(self) -> None:
        """A pipeline tells its steps nothing of itself, so it is sought among the callers."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "fit" else None
            is_ours = isinstance(caller, Pipeline) and caller.steps[-1][1] is self
            if is_ours and len(caller) > 1 and "unlabelled" not in (caller.transform_input or ()):  # type: ignore[arg-type,union-attr]
                raise ValueError(
                    "unlabelled= would skip the pipeline's earlier steps; put those rows in X and "
                    "mark them with unlabelled_label, or name it in the pipeline's transform_input"
                )

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        _, cells = self._read(X)
        x = self.columns_.features(cells)
        return np.asarray(chunks.map_rows(models.output, self.model_, x, chunks.STEADY), float)


def _required(y: ArrayLike | None) -> ArrayLike:
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    return y


def _labels(y: ArrayLike | None) -> np.ndarray:
    """Each label as it is: NumPy would make text of a −1 among words, and floats of an Int64."""
    if isinstance(y, list) or hasattr(y, "to_list"):
        y = np.array(list(y), object)  # type: ignore[arg-type]
    return column_or_1d(_required(y), warn=True)


def _classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and each row's place among them."""
    if y.dtype == object and len({isinstance(label, str) for label in y}) == 1:
        y = np.array(y.tolist())
    if y.dtype.kind == "f":
        check_array(y, ensure_2d=False, ensure_min_samples=0, input_name="y")
    check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        found = f"one class, {classes[0]}" if len(y) else "no labelled row"
        raise ValueError(f"y has {found}; give at least two classes")
    return classes, codes.astype(np.int32)


@parameters
class AutoencoderClassifier(ClassifierMixin, _Predictor):
    """Pretrains a denoising autoencoder, and fine-tunes copies of it under softmax heads.

    Each of the `members` (five, or fewer on a large table) stops early on a fold of the rows. They
    are averaged into one network, whose probabilities are calibrated on those folds. `corruption`
    and `noise` belong to pretraining; `dropout`, `label_smoothing` and Adam's settings to
    fine-tuning. `class_weight` is `"balanced"` or a dict, and tilts the probabilities.

    Rows whose label is `unlabelled_label`, such as −1, are learnt from without it. None says that
    every label is a class. Left unset, −1 is a class beside +1 alone, and is otherwise refused.
    """

    hidden: int | Sequence[int] = (128, 128)
    activation: str = "relu"
    corruption: float = 0.3
    noise: str = "mask"
    dropout: float = 0.1
    label_smoothing: float = 0.0
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    random_state: Seed = None
    members: int | None = None
    class_weight: str | Mapping[object, float] | None = None
    unlabelled_label: object = UNSET

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        unlabelled: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """`unlabelled` holds extra rows, with the columns of `X`."""
        X, given = self._table(X, reset=True), _labels(y)
        check_consistent_length(X, given)
        kept = counted(X, sample_weight, given)
        lacks_label = self._unlabelled(given[kept.rows])
        kept = kept.at(np.argsort(lacks_label, kind="stable"))
        self.classes_, codes = _classes(given[kept.rows[: (~lacks_label).sum()]])
        loss = Supervision(dropout=self.dropout, label_smoothing=self.label_smoothing)
        self._fit(X, codes, self._tilted(kept, codes), unlabelled, loss)
        return self

    def _unlabelled(self, y: np.ndarray) -> np.ndarray:
        mark, labels, gaps = self.unlabelled_label, y.astype(object), frames.gaps_in(y)
        if mark is not None and frames.gaps_in(np.array([mark], object)).all():
            return gaps
        if gaps.any():
            raise ValueError(
                "Input y contains NaN; drop those rows, or set unlabelled_label=np.nan"
            )
        if mark != UNSET:
            return labels == mark
        if (labels == -1).any() and not ((labels == -1) | (labels == 1)).all():
            raise ValueError(
                "y has the label -1, scikit-learn's mark for an unlabelled row. If that is meant, "
                "set unlabelled_label=-1; if it is a class, set unlabelled_label=None"
            )
        return gaps

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the rows that have a label."""
        labels = _labels(y)
        rows = ~self._unlabelled(labels)
        weight = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return accuracy_score(labels[rows].tolist(), self.predict(X)[rows], sample_weight=weight)

    def _tilted(self, kept: Counted, y: np.ndarray) -> Counted:
        if self.class_weight is None:
            return kept
        weight = np.ones(len(kept.rows)) if kept.weight is None else kept.weight.copy()
        if self.class_weight == "balanced":
            gains = 1 / np.bincount(y, weight[: len(y)])
        else:
            labels = self.classes_[y]
            gains = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
        weight[: len(y)] *= gains[y] / gains[y].mean()
        return kept._replace(weight=weight)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return softmax(self._outputs(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


def _require_no_sentinel(y: np.ndarray) -> None:
    """Any other wild target may be real, and the very thing to predict."""
    columns, raw = read_table(y, name="y")
    tamed = np.asarray(columns.tamed(columns.scaled(raw)))
    if (found := np.isnan(tamed) & wild.is_nines(y)).any():
        raise ValueError(
            f"y has {y[found][0]:g}, which looks like a mark for a gap; drop those rows"
        )


@parameters
class AutoencoderRegressor(RegressorMixin, _Predictor):
    """As `AutoencoderClassifier`, for one or several targets in any units.

    Its `model_` gives `(y - target_mean_) / target_scale_`.
    """

    hidden: int | Sequence[int] = (128, 128)
    activation: str = "relu"
    corruption: float = 0.3
    noise: str = "mask"
    dropout: float = 0.1
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    random_state: Seed = None
    members: int | None = None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        unlabelled: ArrayLike | None = None,
    ) -> Self:
        """`unlabelled` holds extra rows, with the columns of `X`, to pretrain on."""
        X = self._table(X, reset=True)
        if np.asarray(_required(y)).dtype.kind in "mM":
            raise ValueError("y holds dates or times; give it as a number, such as days")
        given = check_array(y, dtype=float, ensure_2d=False, input_name="y")
        check_consistent_length(X, given)
        kept = counted(X, sample_weight, given)
        _require_no_sentinel(given[kept.rows].reshape(len(kept.rows), -1))
        self.target_mean_ = np.asarray(np.average(given[kept.rows], 0, kept.weight))
        offsets = given[kept.rows] - self.target_mean_
        variance = np.average(offsets**2, 0, kept.weight)
        self.target_scale_ = np.where(variance > 0, np.sqrt(variance), 1)
        targets = (offsets / self.target_scale_).reshape(len(offsets), -1).astype("f")
        self._fit(X, targets, kept, unlabelled, Regression(dropout=self.dropout))
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        y = self._outputs(X) * self.target_scale_ + self.target_mean_
        return y.reshape(len(y), *self.target_mean_.shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
