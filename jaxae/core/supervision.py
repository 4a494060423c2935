"""What a classifier or a regressor minimises: the negative log-likelihood, and its regularisers."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxae.core import models, names, noises, penalties, seeds
from jaxae.core.batch import LEAST_GAIN, Aux, Batch, Scales
from jaxae.core.errors import SQUARED
from jaxae.core.models import Classifier
from jaxae.core.moments import moments
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.pytrees import Scalar, Setting, hold_as_nodes


class Supervision(struct.PyTreeNode):
    """The loss of `finetune`, which describes the settings. A batch's targets are its labels."""

    weight_decay: Setting = 0.0
    corruption: Setting = 0.0
    noise: str | Noise | RowNoise = "mask"
    dropout: Setting = 0.0
    label_smoothing: Setting = 0.0
    consistency: Setting = 1.0
    radius: Setting | None = None

    ignores_padding = True
    error_name = "cross_entropy"

    def __post_init__(self) -> None:
        hold_as_nodes(self)

    def __call__(self, model: Classifier, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        h = self._corrupted(batch)
        for depth, encoder in enumerate(model.encoders):
            h = encoder(h)
            if self.dropout is not None:
                h = noises.dropout(batch, h, batch.now(self.dropout), depth)
        terms = {
            self.error_name: batch.mean(self._errors(model, batch, model.head(h))),
            "weight_decay": batch.now(self.weight_decay) * penalties.decay([model.head]),
        }
        if self.radius is not None:
            terms["consistency"] = batch.now(self.consistency) * self._inconsistency(
                model, batch.unlabelled or batch, batch.now(self.radius)
            )
        return jnp.asarray(sum(terms.values())), Aux(terms)

    def _corrupted(self, batch: Batch) -> Array:
        if self.corruption is None:
            return batch.x
        return names.noise(self.noise)(batch, batch.now(self.corruption))[0]

    def _errors(self, model: Classifier, batch: Batch, outputs: Array) -> Array:
        return optax.softmax_cross_entropy(outputs, self._targets(model, batch))

    def _divergence(self, before: Array, after: Array) -> Array:
        before, after = jax.nn.log_softmax(before), jax.nn.log_softmax(after)
        return (jnp.exp(before) * (before - after)).sum(-1)

    def _targets(self, model: Classifier, batch: Batch) -> Array:
        hot = (batch.target[:, None] == jnp.arange(model.head.w.shape[1])).astype(batch.x.dtype)
        hot /= hot.sum(-1, keepdims=True)  # a traced label out of range shows as NaN
        return optax.smooth_labels(hot, batch.now(self.label_smoothing))

    def _inconsistency(self, model: Classifier, batch: Batch, radius: Scalar) -> Array:
        """The KL divergence by which a step of length `radius` can move each row's prediction.

        This is virtual adversarial training: one power iteration finds the worst direction.
        """
        # On clean rows, a model could meet this term by ignoring them, and read only noisy ones.
        x = self._corrupted(batch)
        before = stop_gradient(models.output(model, x))

        def divergence(step: Array) -> Array:
            return self._divergence(before, models.output(model, x + step))

        def to_radius(step: Array) -> Array:
            step /= jnp.abs(step).max(-1, keepdims=True) + 1e-30  # its square may underflow
            return radius * step / (jnp.linalg.norm(step, axis=-1, keepdims=True) + 1e-6)

        draws = seeds.uniform(seeds.derive(batch.seeds, len(model.encoders) + 1), x.shape[1])
        worst = jax.grad(lambda step: divergence(step).sum())(to_radius(draws - 0.5))
        return batch.mean(divergence(to_radius(stop_gradient(worst))))

    def for_validation(self) -> Self:
        """The plain negative log-likelihood, without noise or penalties."""
        return type(self)()

    def scales(self, model: Classifier, batch: Batch) -> Scales:
        models.output(model, self._corrupted(batch.unlabelled or batch))
        return Scales(math.log(model.head.w.shape[1] + 1))

    def beats_a_constant(self, model: Classifier, batch: Batch) -> Array:
        targets = self._targets(model, batch)
        ours = batch.mean(optax.softmax_cross_entropy(models.output(model, batch.x), targets))
        constant, perfect = (
            jax.scipy.special.entr(p).sum() for p in (batch.mean(targets), targets[0])
        )
        one_class = (batch.target == batch.target[0]).all()
        return (constant - ours > LEAST_GAIN * (constant - perfect)) | one_class


class Regression(Supervision):
    """The same for a `Regressor`, with half the squared error. Targets are [rows, targets]."""

    error_name = "squared_error"

    def _errors(self, model: Classifier, batch: Batch, outputs: Array) -> Array:
        return self._divergence(batch.target.astype(outputs.dtype), outputs)

    def _divergence(self, before: Array, after: Array) -> Array:
        return SQUARED(after, after, before).sum(-1)

    def scales(self, model: Classifier, batch: Batch) -> Scales:
        spread = moments(batch.target.astype(batch.x.dtype))[1]
        return super().scales(model, batch)._replace(baseline=(spread**2).sum() / 2)

    def beats_a_constant(self, model: Classifier, batch: Batch) -> Array:
        outputs = models.output(model, batch.x)
        mean = jnp.broadcast_to(batch.mean(batch.target), outputs.shape)
        ours, constant = (batch.mean(self._errors(model, batch, z)) for z in (outputs, mean))
        return (ours < (1 - LEAST_GAIN) * constant) | (batch.target == batch.target[0]).all()
