"""Codes for the rows of a table."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxae import inference
from jaxae.core import models
from jaxae.core.objective import Objective
from jaxae.data import chunks
from jaxae.methods.tables.runs import key_from
from jaxae.sklearn.base import Seed, TableEstimator, counted, parameters
from jaxae.training.trainers import pretrain


@parameters
class AutoencoderTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TableEstimator):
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

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        kept = counted(X := self._table(X, reset=True), sample_weight)
        _, cells = self._fit_columns(kept.of(X), kept.weight)
        shared = {field.name for field in dataclasses.fields(Objective)}
        self.model_, _ = pretrain(
            key_from(self._rng()),
            self.columns_.features(cells),
            self.hidden,
            Objective(**{name: v for name, v in self.get_params().items() if name in shared}),
            self._solver(),
            sample_weight=kept.weight,
            activation=self.activation,
            output="linear",
            progress=False,
        )
        self._n_features_out = len(self.model_[-1].encoder.b)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        _, cells = self._read(X)
        return np.array(chunks.map_rows(models.encode, self.model_, self.columns_.features(cells)))

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """An array of objects, if the table had categories."""
        check_is_fitted(self)
        features = np.asarray(inference.decode(self.model_, check_array(X)))
        return self.columns_.values(self.columns_.from_features(features))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
