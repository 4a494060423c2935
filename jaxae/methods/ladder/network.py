"""The ladder's model and loss. They use only what is public, so a copy of this file trains too."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxae.core import Aux, Batch, Supervision
from jaxae.core.models import Classifier, Dense

type Moments = tuple[Array, Array]  # each unit's mean and deviation

HIDDEN_NOISE = 0.3  # of normalised preactivations
UPPER_COSTS = 1e-3, 1e-4  # of the first hidden layer's error, and of each above it
TEMPERATURE = 0.5  # sharpens the clean prediction, which the noisy one is to match
SMOOTHING = 0.05
RAMP, LONGEST_RAMP = 0.3, 1200  # consistency comes in over that share of the run, or so many steps
EPSILON = 1e-8


class Curve(NamedTuple):
    """A learnt function for each unit: a line plus a sigmoid."""

    height: Array
    sharpness: Array
    centre: Array
    slope: Array
    offset: Array

    def __call__(self, u: Array) -> Array:
        bend = self.height * jax.nn.sigmoid(self.sharpness * u + self.centre)
        return bend + self.slope * u + self.offset


class Lateral(NamedTuple):
    """Denoises a layer as if it were Gaussian, given `u` from the layer above."""

    mean: Curve
    trust: Curve

    def __call__(self, noisy: Array, u: Array) -> Array:
        mean = self.mean(u)
        return mean + self.trust(u) * (noisy - mean)


class Ladder(struct.PyTreeNode):
    """Each of the `layers` adds its bias after normalising. The last one is the head."""

    layers: tuple[Dense, ...]
    gain: Array  # of the logits
    decoders: tuple[Dense, ...]  # from the bottom up, as are the laterals
    laterals: tuple[Lateral, ...]


class Scaling(NamedTuple):
    """From a row's own units to those of the noise. Wild values stop at the ends."""

    low: Array
    high: Array
    centre: Array
    gain: Array

    def __call__(self, x: Array) -> Array:
        return (x.clip(self.low, self.high) - self.centre) * self.gain


class Ascent(NamedTuple):
    logits: Array
    z: list[Array]  # the input, and each layer's normalised preactivations
    moments: list[Moments]


def _moments(rows: Batch, a: Array) -> Moments:
    mean = rows.mean(a)
    return mean, jnp.sqrt(rows.mean((a - mean) ** 2) + EPSILON)


def _ascent(model: Ladder, rows: Batch, noise: Array | None = None) -> Ascent:
    h = rows.x if noise is None else rows.x + noise * rows.noise(rows.x.shape[1])
    zs, moments = [h], []
    for depth, layer in enumerate(model.layers, 1):
        a = layer.replace(b=None).preactivate(h)
        mean, deviation = _moments(rows, a)
        z = (a - mean) / deviation
        z = z if noise is None else z + HIDDEN_NOISE * rows.noise(z.shape[1], depth)
        h = layer.activate(z + layer.b)
        zs.append(z)
        moments.append((mean, deviation))
    return Ascent(model.gain * h, zs, moments)


def _descent(model: Ladder, rows: Batch, top: Array, noisy: list[Array]) -> list[Array]:
    """Each layer denoised, from the bottom up."""
    u, denoised = top, list[Array]()
    for depth in reversed(range(len(noisy))):
        u = model.decoders[depth](denoised[0]) if denoised else u
        mean, deviation = _moments(rows, u)
        denoised.insert(0, model.laterals[depth](noisy[depth], (u - mean) / deviation))
    return denoised


def _after(labelled: Batch, others: Batch) -> Batch:
    """Both, with the statistics of the `others` alone."""
    return others.replace(
        x=jnp.concatenate([labelled.x, others.x]),
        seeds=jnp.concatenate([labelled.seeds, others.seeds]),
        weight=jnp.concatenate([0 * labelled.weight, others.weight]),
    )


class LadderLoss(struct.PyTreeNode):
    """See the maths. `sample` holds typical rows, from which the final statistics come."""

    prior: Array  # each class's share
    scaling: Scaling
    sample: Array
    steps: Array
    corruption: Array
    denoising: Array
    consistency: Array

    def __call__(self, model: Ladder, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        rows = batch.unlabelled or batch
        rows = every = rows.replace(x=self.scaling(rows.x))
        if batch.unlabelled is not None:
            every = _after(batch.replace(x=self.scaling(batch.x)), rows)
        clean, noisy = stop_gradient(_ascent(model, rows)), _ascent(model, every, self.corruption)

        log_p, first = jax.nn.log_softmax(noisy.logits), len(every.x) - len(rows.x)
        labels = jax.nn.one_hot(batch.target, len(self.prior), dtype=log_p.dtype)
        labels += SMOOTHING * (self.prior - labels)
        terms = {"cross_entropy": -batch.mean((labels * log_p[: len(labels)]).sum(1))}

        log_p = log_p[first:]
        denoised = _descent(model, rows, jnp.exp(log_p), [z[first:] for z in noisy.z])
        bottom, *upper = (
            rows.mean(((a - b) ** 2).sum(1)) for a, b in zip(denoised, clean.z, strict=True)
        )
        costs = UPPER_COSTS[0] * upper[0] + UPPER_COSTS[1] * sum(upper[1:])
        terms["denoising"] = self.denoising * (bottom + costs)

        guess = jax.nn.softmax(clean.logits / TEMPERATURE)
        warmth = jnp.minimum(batch.step / jnp.minimum(RAMP * self.steps, LONGEST_RAMP), 1)
        terms["consistency"] = -self.consistency * warmth * rows.mean((guess * log_p).sum(1))
        return jnp.asarray(sum(terms.values())), Aux(terms)

    def finished(self, model: Ladder, means: Mapping[str, Array]) -> Classifier:
        """The encoder alone, with the scaling and the sample's statistics in its weights."""
        x = self.scaling(self.sample)
        rows = Batch(x, x, jnp.full(len(x), 1 / len(x), x.dtype), jnp.zeros(len(x), jnp.uint32))
        first, *rest, head = (
            layer.replace(w=layer.w / deviation, b=layer.b - mean / deviation)
            for layer, (mean, deviation) in zip(
                model.layers, _ascent(model, rows).moments, strict=True
            )
        )
        w = self.scaling.gain[:, None] * first.w
        first = first.replace(w=w, b=first.b - self.scaling.centre @ w)
        return Classifier(
            (first, *rest), head.replace(w=head.w * model.gain, b=head.b * model.gain)
        )

    def for_validation(self) -> Supervision:
        return Supervision()
