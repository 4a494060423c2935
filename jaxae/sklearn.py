"""scikit-learn estimators: thin layers over the functions, for raw tables and DataFrames.

Each keeps its scaling in `mean_` and `scale_`. Its pytree, `model_`, takes `(X - mean_) / scale_`.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn import base
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxae
from jaxae.core import models
from jaxae.core.models import Stack
from jaxae.data import arrays, chunks, values
from jaxae.methods import anomalies

# scikit-learn reads the parameters from the generated __init__, and has its own repr.
_parameters = dataclasses.dataclass(repr=False, eq=False)
Seed: TypeAlias = int | np.random.RandomState | None
_FLOATS = (np.float64, np.float32)


class _Scaled(base.BaseEstimator):
    random_state: Seed

    def _validated(
        self, X: ArrayLike, *y: ArrayLike, reset: bool = False, min_rows: int = 1
    ) -> Any:
        arrays.numeric_columns(X, "X")
        options = {"dtype": _FLOATS, "ensure_all_finite": False, "ensure_min_samples": min_rows}
        checked = validate_data(self, X, *y, reset=reset, **options)
        values.value_range(checked[0] if y else checked, "X", columns=arrays.column_names(X))
        return checked

    def _learn_scaling(self, x: np.ndarray) -> None:
        """Standardises, except that a rare or heavy-tailed column spans at most 10 units."""
        extent = np.ptp(x, axis=0).astype(float)
        self.mean_ = x.mean(0, dtype=float)
        scale = np.maximum(x[:: len(x) // 4096 + 1].std(0, dtype=float), extent / 10)
        self.scale_ = np.where(extent > 0, scale, np.where(x[0] == 0, 1, np.abs(x[0])))

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        z = np.empty(x.shape, np.float32)
        # In the data's own precision: float32 could lose a column with a large offset.
        mean, scale = self.mean_.astype(x.dtype), self.scale_.astype(x.dtype)
        for start, part in chunks.slices(x, 256):
            z[start : start + 256] = (part - mean) / scale
        return z

    def _inputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self._scaled(self._validated(X))

    def _keys(self) -> Array:
        seed = check_random_state(self.random_state).randint(2**31)
        return jax.random.split(jax.random.key(seed))


def _solver(estimator: base.BaseEstimator) -> jaxae.Adam:
    return jaxae.Adam(estimator.epochs, estimator.batch_size, estimator.learning_rate)


def _pretrain(
    estimator: base.BaseEstimator, key: Array, z: np.ndarray, solver: jaxae.Adam
) -> Stack:
    shared = {field.name for field in dataclasses.fields(jaxae.Objective)}
    objective = jaxae.Objective(**{n: v for n, v in estimator.get_params().items() if n in shared})
    return jaxae.pretrain(
        key,
        z,
        estimator.hidden,
        objective,
        solver,
        activation=estimator.activation,
        output="linear",
        progress=False,
    )[0]


@_parameters
class AutoencoderTransformer(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Scaled):
    """Encodes rows with a pretrained stack; `inverse_transform` decodes to the original units.

    The parameters are those of `pretrain`, `Objective` and `Adam`, on the scaled columns.
    """

    hidden: int | Sequence[int] = (64,)
    activation: str = "silu"
    corruption: float = 0.1
    noise: str = "gaussian"
    sparsity: float = 0.1
    sparsity_weight: float = 0.0
    weight_decay: float = 0.0
    l1: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    random_state: Seed = None

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        x = self._validated(X, reset=True)
        self._learn_scaling(x)
        self.model_ = _pretrain(self, self._keys()[0], self._scaled(x), _solver(self))
        self._n_features_out = len(self.model_[-1].encoder.b)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        z = self._inputs(X)
        return np.array(jaxae.encode(self.model_, z))

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        return np.asarray(jaxae.decode(self.model_, check_array(X))) * self.scale_ + self.mean_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


@_parameters
class AutoencoderClassifier(base.ClassifierMixin, _Scaled):
    """Pretrains denoising layers, adds a softmax head, and fine-tunes.

    `corruption` is the pretraining noise. `dropout`, `label_smoothing` and Adam's settings belong
    to fine-tuning.
    """

    hidden: int | Sequence[int] = (256,)
    activation: str = "relu"
    corruption: float = 0.3
    noise: str = "mask"
    dropout: float = 0.4
    label_smoothing: float = 0.1
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    random_state: Seed = None

    def fit(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike | None = None) -> Self:
        """`unlabelled` holds extra rows, with the columns of `X`, to pretrain on."""
        x, y = self._validated(X, y, reset=True)
        check_classification_targets(y)
        self.classes_, y = np.unique(y, return_inverse=True)
        if len(self.classes_) == 1:
            raise ValueError(f"y has one class, {self.classes_[0]!r}; give at least two")
        every = x if unlabelled is None else np.concatenate([x, self._validated(unlabelled)])
        self._learn_scaling(every)
        z, keys = self._scaled(every), self._keys()
        brief = jaxae.Adam(steps=max(150, len(z) // 512 + 1))  # at least one epoch
        encoders = models.encoders(_pretrain(self, keys[0], z, brief))
        # Fine-tuning trains the head as well, so it needs no stage of its own.
        w, b = jax.device_put(
            [np.zeros((*rows, len(self.classes_)), "f") for rows in (encoders[-1].b.shape, ())]
        )
        model = jaxae.Classifier(encoders, jaxae.Dense(w, b, "linear"))
        self.model_, _ = jaxae.finetune(
            keys[1],
            model,
            z[: len(x)],
            y,
            _solver(self),
            progress=False,
            dropout=self.dropout,
            label_smoothing=self.label_smoothing,
        )
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        z = self._inputs(X)
        # One shape of chunk, so that no row's rounding depends on the others.
        logits = chunks.map_rows(models.output, self.model_, z, 256)
        return softmax(np.asarray(logits, float), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


@_parameters
class AutoencoderDetector(base.OutlierMixin, _Scaled):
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

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        x, keys = self._validated(X, reset=True, min_rows=3), self._keys()
        needed = anomalies.rows_needed(self.false_positive_rate)
        held = min(max(len(x) // 5, needed), len(x) // 2)
        if held < needed:
            warnings.warn(
                f"{len(x)} rows are too few for a false_positive_rate of "
                f"{self.false_positive_rate}: it needs {2 * needed}; using {1 / (held + 1):.3g}",
                stacklevel=2,
            )
        self._learn_scaling(x)
        z = np.random.default_rng(np.asarray(jax.random.key_data(keys[0]))).permutation(
            self._scaled(x)
        )
        self.model_, _ = jaxae.fit_detector(
            keys[1], z[held:], self.hidden, self.levels, _solver(self)
        )
        rate = max(self.false_positive_rate, 1 / (held + 1))
        self.offset_ = -jaxae.anomaly_threshold(jaxae.anomaly_score(self.model_, z[:held]), rate)
        return self

    def feature_scores(self, X: ArrayLike) -> np.ndarray:
        """Each column's share of a row's anomaly score, [rows, features]; higher is odder."""
        z = self._inputs(X)
        return np.asarray(jaxae.anomaly_score(self.model_, z, per_feature=True), float)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        z = self._inputs(X)
        return -np.asarray(jaxae.anomaly_score(self.model_, z), float)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)
