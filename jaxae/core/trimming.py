"""Learning from the bulk of the rows, when some of them are anomalies."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core.batch import Aux, Batch, Scales
from jaxae.core.models import Model
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Setting, hold_as_nodes

MOST_COMPARED = 512  # rows, each with every other: sooner compiled and run than a sort


class Trimmed(struct.PyTreeNode):
    """An `objective` that leaves out the `share` of each batch that is reconstructed worst.

    Rows are ranked by their error without noise. A denoiser learns even a lone row as a mode, and
    then no longer moves it; a row that is left out from the start stays odd.
    """

    objective: Objective
    share: Setting = 0.1

    ignores_padding = True

    def __post_init__(self) -> None:
        hold_as_nodes(self)

    @property
    def noise(self) -> object:
        return self.objective.noise

    def __call__(self, model: Model, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        return self.objective(model, self.trimmed(model, batch), pooled)  # type: ignore[arg-type]

    def trimmed(self, model: Model, batch: Batch) -> Batch:
        share = batch.now(self.share)

        def kept() -> Array:
            errors = jax.lax.stop_gradient(self.objective.clean_errors(model, batch))
            weight = batch.weight * (_weight_below(errors, batch.weight) < 1 - share - 1e-6)
            return (weight / weight.sum()).astype(batch.weight.dtype)

        return batch.replace(weight=jax.lax.cond(share > 0, kept, lambda: batch.weight))

    def prepared(self, model: Model, sample: Batch) -> Self:
        return self.replace(objective=self.objective.prepared(model, sample))

    def for_validation(self) -> Self:
        return self

    def scales(self, model: Model, batch: Batch) -> Scales:
        return self.objective.scales(model, batch)

    def beats_a_constant(self, model: Model, batch: Batch) -> Array:
        return self.objective.beats_a_constant(model, self.trimmed(model, batch))


def _weight_below(errors: Array, weight: Array) -> Array:
    """For each row, that of the rows with a lower error."""
    if len(errors) <= MOST_COMPARED:
        return ((errors < errors[:, None]) * weight).sum(1)
    ordered, weight = jax.lax.sort_key_val(errors, weight)
    return (weight.cumsum() - weight)[jnp.searchsorted(ordered, errors)]
