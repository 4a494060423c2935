"""What the estimators share: reading a table, its weights, and their random numbers."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxae.data import frame_edits, frames, provenance, values
from jaxae.data.arrays import Data
from jaxae.data.columns import Columns, read_table
from jaxae.solvers.adam import Adam

# scikit-learn reads the parameters from the generated __init__, and has its own repr.
parameters = dataclasses.dataclass(repr=False, eq=False)
type Seed = int | np.random.RandomState | None
FEW_ROWS = 64


class TableEstimator(BaseEstimator):
    columns_: Columns
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    random_state: Seed

    @property
    def mean_(self) -> np.ndarray:
        return self.columns_.mean

    @property
    def scale_(self) -> np.ndarray:
        return np.asarray(self.columns_.scale, float)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: ArrayLike, reset: bool = False) -> ArrayLike:
        """A frame as it is, and anything else as an array."""
        if reset:  # a fit that fails must not leave the old model beside new columns
            self.__dict__.pop("model_", None)
        if (names := frames.names(X)) is None or not frames.is_frame(X):
            if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
                X = np.array(X, object)  # or its numbers would become text
            X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        elif not hasattr(X, "iloc"):  # scikit-learn 1.6 cannot read the names of a polars frame
            if reset:
                self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
            else:
                known = tuple(getattr(self, "feature_names_in_", names))
                provenance.same_names(known, names, "X")
            return X
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _fit_columns(self, X: ArrayLike, weight: np.ndarray | None) -> tuple[Data, np.ndarray]:
        """Learns how to read the training rows, and gives their cells before and after scaling."""
        self.columns_, raw = read_table(X, weight, name="X")
        return raw, np.asarray(self.columns_.scaled(raw))

    def _read(self, X: ArrayLike) -> tuple[ArrayLike, np.ndarray]:
        """New rows as a table, and their cells."""
        check_is_fitted(self)
        cells = np.asarray(self.columns_.cells(table := self._table(X), "X"))
        self.columns_.require_units(cells)
        return table, cells

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _solver(self) -> Adam:
        return Adam(self.epochs, self.batch_size, self.learning_rate)


class Counted(NamedTuple):
    """The rows of a table that count, and their weights unless those are all alike."""

    rows: np.ndarray
    weight: np.ndarray | None

    def at(self, places: np.ndarray) -> "Counted":
        return Counted(self.rows[places], None if self.weight is None else self.weight[places])

    def of(self, X: ArrayLike) -> ArrayLike:
        is_all = len(self.rows) == len(X) and (np.diff(self.rows) == 1).all()  # type: ignore[arg-type]
        return X if is_all else frame_edits.take(X, self.rows)


def counted(X: ArrayLike, sample_weight: ArrayLike | None, y: ArrayLike = ()) -> Counted:
    """Rows of no weight are dropped. In a tiny table, a weight of 2 is the row given twice."""
    count = len(X)  # type: ignore[arg-type]
    if not count:
        raise ValueError("X has no rows; pass some data")
    weight = np.ones(count)
    if sample_weight is not None:
        given = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
        weight = np.asarray(values.weights(given, (count,), "sample_weight"), float)
        if not weight.any():
            raise ValueError("sample_weight is zero for every row; give some weight")
    rows = np.flatnonzero(weight)
    if weight.sum() <= FEW_ROWS and (weight == weight.round()).all():
        keys = [column.values.astype(str) for column in frames.columns(X, "X")]
        rows = np.lexsort([*keys, *np.asarray(y).astype(str).reshape(count, -1).T])
        return Counted(rows.repeat(weight[rows].astype(int)), None)
    return Counted(rows, None if np.ptp(weight[rows]) == 0 else weight[rows] / weight[rows].mean())
