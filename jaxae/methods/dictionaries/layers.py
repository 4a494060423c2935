"""Dictionaries for several layers in one run, so that one stream feeds them all."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core.batch import Aux, Batch, Scales
from jaxae.core.models import Autoencoder
from jaxae.core.objective import Objective
from jaxae.data import arrays
from jaxae.methods.dictionaries.losses import Thresholded

# In training a dict, by layer; once finished, one model with a leading axis.
type Dictionaries = dict[int, Autoencoder] | Autoencoder


class _Layer(NamedTuple):
    loss: Objective | Thresholded
    model: Autoencoder
    batch: Batch

    def spread(self) -> Array:
        usual = self.loss.for_validation().usual
        assert usual is not None
        return jnp.where(usual.of_target.radius > 0, usual.of_target.radius, 1) ** 2 / 2


class SideBySide(struct.PyTreeNode):
    """The sum of a loss for each layer, on its own columns and in units of its own spread."""

    losses: tuple[Objective | Thresholded, ...]

    ignores_padding = True

    def _layers(self, model: Dictionaries, batch: Batch) -> list[_Layer]:
        xs = jnp.split(batch.x, len(self.losses), 1)
        targets = xs if batch.target is batch.x else jnp.split(batch.target, len(xs), 1)
        return [
            _Layer(loss, model[i], batch.replace(x=xs[i], target=targets[i]))
            for i, loss in enumerate(self.losses)
        ]

    def __call__(
        self, model: Dictionaries, batch: Batch, pooled: list[list[Array | None]] | None = None
    ) -> tuple[Array, Aux]:
        values, found = [], []
        metrics: dict[str, Array] = {}
        for i, layer in enumerate(self._layers(model, batch)):
            value, aux = layer.loss(layer.model, layer.batch, pooled[i] if pooled else None)
            named = {"reconstruction": aux.terms["reconstruction"], **aux.metrics}
            metrics |= {f"{name} {i}": number for name, number in named.items()}
            values.append(value / layer.spread())
            found.append(aux.pooled)
        return jnp.stack(values).sum(), Aux(metrics=metrics, pooled=found)

    def finished(self, model: Dictionaries, means: dict[str, Array]) -> Autoencoder:
        parts = [
            loss.finished(model[i], {"cut": means[f"cut {i}"]})
            if isinstance(loss, Thresholded)
            else model[i]
            for i, loss in enumerate(self.losses)
        ]
        return arrays.stacked(parts)

    def prepared(self, model: Dictionaries, sample: Batch) -> Self:
        layers = self._layers(model, sample)
        return self.replace(losses=tuple(loss.prepared(part, rows) for loss, part, rows in layers))

    def scales(self, model: Dictionaries, batch: Batch) -> Scales:
        for loss, part, rows in self._layers(model, batch):
            loss.scales(part, rows)  # shows the solver each encoder's inputs
        return Scales(len(self.losses))

    def for_validation(self) -> Self:
        return self.replace(losses=tuple(loss.for_validation() for loss in self.losses))

    def beats_a_constant(self, model: Dictionaries, batch: Batch) -> Array:
        layers = self._layers(model, batch)
        return jnp.array([loss.beats_a_constant(part, rows) for loss, part, rows in layers]).all()
