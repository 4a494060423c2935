"""What a classifier minimises: the negative log-likelihood, and its regularisers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxae import checks, models, noise
from jaxae.batches import Batch
from jaxae.models import Classifier, static
from jaxae.objectives import decay


class Supervision(struct.PyTreeNode):
    """The dials of `finetune`, which describes them."""

    weight_decay: Any = 0.0
    corruption: Any = 0.0
    noise: str = static("mask")
    dropout: Any = 0.0
    label_smoothing: Any = 0.0
    consistency: Any = 1.0
    radius: Any = None


def loss(
    model: Classifier, dials: Supervision, ends: Any, batch: Batch, unlabelled: Batch | None = None
) -> Array:
    x, y = batch.columns
    h, _ = noise.corrupted(batch.seeds, x, dials.corruption, dials.noise, ends)
    for depth, encoder in enumerate(model.encoders):
        h = noise.dropped(noise.derive(batch.seeds, depth), encoder(h), dials.dropout)
    targets = (y[:, None] == jnp.arange(model.head.w.shape[1])).astype(h.dtype)
    targets /= targets.sum(-1, keepdims=True)  # a traced label out of range shows as NaN
    targets = optax.smooth_labels(targets, dials.label_smoothing)
    value = batch.mean(optax.softmax_cross_entropy(model.head(h), targets))
    value += decay(dials.weight_decay, [model.head.w])
    if dials.radius is not None:
        value += dials.consistency * _inconsistency(model, dials, ends, unlabelled or batch)
    return value * jnp.where(checks.within_limits(dials), 1, jnp.nan)


def _inconsistency(model: Classifier, dials: Supervision, ends: Any, batch: Batch) -> Array:
    """The KL divergence by which a step of length `radius` can move each row's prediction.

    This is virtual adversarial training: one power iteration finds the worst direction.
    """
    # On clean rows, a model could meet this term by ignoring them, and read only noisy ones.
    x, _ = noise.corrupted(batch.seeds, batch.columns[0], dials.corruption, dials.noise, ends)
    layers = models.unrolled(model)
    frozen = jax.lax.stop_gradient(layers)
    before = jax.nn.log_softmax(models.forward(frozen, x))

    def divergence(step: Array, layers: Any) -> Array:
        after = jax.nn.log_softmax(models.forward(layers, x + step))
        return (jnp.exp(before) * (before - after)).sum(-1)

    def to_radius(step: Array) -> Array:
        step /= jnp.abs(step).max(-1, keepdims=True) + 1e-30  # its square may underflow
        return dials.radius * step / (jnp.linalg.norm(step, axis=-1, keepdims=True) + 1e-6)

    probe = to_radius(noise.uniform(noise.derive(batch.seeds, len(layers)), x.shape[1]) - 0.5)
    worst = jax.grad(lambda step: divergence(step, frozen).sum())(probe)
    return batch.mean(divergence(to_radius(worst), layers))
