"""Telling a few huge rows, such as each context's first token, from the usual ones."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core.batch import Batch

USUAL_SHARE, HUGE = 0.9, 3.0


class Ball(struct.PyTreeNode):
    """Nine rows in ten are within `radius` of `centre`. A row three times as far is huge."""

    centre: Array
    radius: Array

    def weights(self, x: Array) -> Array:
        """1 for a usual row. A huge one's squared distance is weighed down to the radius's."""
        distance = _distances(x, self.centre)
        huge = (distance > HUGE * self.radius) & (self.radius > 0)
        return jnp.where(huge, self.radius / distance, 1) ** 2

    def shrunk(self, x: Array) -> Array:
        """The rows less the centre, with the huge ones drawn in to the radius."""
        return jnp.nan_to_num(x - self.centre) * jnp.sqrt(self.weights(x))[:, None]


def _distances(x: Array, centre: Array) -> Array:
    return jnp.sqrt(jnp.nansum((x - centre) ** 2, -1))


def ball(x: Array) -> Ball:
    """For a sample. Missing entries are left out."""
    weight = jnp.ones(len(x), x.dtype)
    for _ in range(3):  # huge rows drag the first mean, but still stand out from it
        centre = weight @ jnp.nan_to_num(x) / jnp.maximum(weight @ ~jnp.isnan(x), 1e-30)
        radius = jnp.sort(_distances(x, centre))[int(USUAL_SHARE * len(x))]
        weight = (Ball(centre, radius).weights(x) == 1).astype(x.dtype)
    return Ball(centre, radius)


class Usual(struct.PyTreeNode):
    """Where a batch's inputs usually lie, and its targets if those are other rows."""

    x: Ball
    target: Ball | None = None

    def weights(self, batch: Batch) -> Array:
        weights = self.x.weights(batch.x)
        if self.target is None:
            return weights
        return jnp.minimum(weights, self.target.weights(batch.target))

    @property
    def of_target(self) -> Ball:
        return self.target or self.x


def usual(sample: Batch) -> Usual:
    x, target = sample.x, sample.target
    return Usual(ball(x), None if target is x else ball(target.astype(x.dtype)))
