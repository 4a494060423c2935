"""Filling a table's gaps."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from jaxae.data import frame_edits, frames, settings
from jaxae.methods.tables import imputation
from jaxae.sklearn.base import Seed, TableEstimator, counted, parameters


@parameters
class AutoencoderImputer(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    """Fills gaps from the rest of their rows. A frame comes back as the same frame, but whole.

    Observed cells and dtypes are untouched. A number's fill is its expected value, within the
    column's observed range less any wild values; a category's is the likeliest. `members` masked
    autoencoders (up to six, and fewer on a large table), each `hidden` units wide, are averaged.
    """

    hidden: int = 128
    members: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    random_state: Seed = None

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        kept = counted(X := self._table(X, reset=True), sample_weight)
        raw, cells = self._fit_columns(X := kept.of(X), kept.weight)
        cells = imputation.known_cells(columns := self.columns_, cells)
        raw, known = np.asarray(raw, float), ~np.isnan(cells)
        columns.require_values(cells)
        self.kinds_ = tuple(column.kind for column in frames.columns(X))
        self.data_min_ = raw.min(0, where=known, initial=np.inf)
        self.data_max_ = raw.max(0, where=known, initial=-np.inf)
        members = None if self.members is None else settings.count("members", self.members)
        hidden, solver = settings.count("hidden", self.hidden), self._solver()
        self.model_ = imputation.fit_imputer(
            self._rng(), columns, cells, kept.weight, hidden, members, solver
        )
        return self

    def transform[Table: ArrayLike](self, X: Table) -> Table:
        return self._filled(*self._read(X), None)

    def sample[Table: ArrayLike](self, X: Table, draws: int = 5) -> list[Table]:
        """Several plausible completions of `X`, for multiple imputation.

        Each gap is drawn from its distribution given the rest of its row, as a value that its
        column held in training. The same `random_state` gives the same draws.
        """
        rng, (table, cells) = self._rng(), self._read(X)
        return [self._filled(table, cells, rng) for _ in range(settings.count("draws", draws))]

    def _filled(
        self, table: ArrayLike, cells: np.ndarray, rng: np.random.Generator | None
    ) -> frames.Native:
        gaps = np.isnan(cells)
        known = imputation.known_cells(self.columns_, cells[rows := np.flatnonzero(gaps.any(1))])
        if rng is not None:
            known = imputation.drawn_fills(rng, self.model_, known)
        elif len(rows):
            known = imputation.best_fills(self.model_, known)
        values, fills = self.columns_.values(known, (self.data_min_, self.data_max_)), {}
        for i in np.flatnonzero(gaps.any(0)).tolist():
            found, kind = values[gap := gaps[rows, i], i], self.kinds_[i]
            found = found if kind == "float" else found.astype(float).round().astype(kind)
            fills[i] = rows[gap], found.tolist()
        return frame_edits.filled(table, fills)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
