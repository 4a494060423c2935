"""Telling a few huge rows, such as each context's first token, from the usual ones."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import seeds
from jaxae.core.batch import Batch

USUAL_SHARE, HUGE = 0.75, 4.0


class Ball(struct.PyTreeNode):
    """Of distinct rows, three in four are within `radius` of `centre`. Four times that is huge."""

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


def repeats(x: Array) -> Array:
    """Which rows equal an earlier one, by a hash of their bits."""
    marks = seeds.hashed(x.astype(jnp.float32))
    order = jnp.argsort(marks)
    return jnp.zeros(len(x), bool).at[order[1:]].set(jnp.diff(marks[order]) == 0)


def ball(x: Array) -> Ball:
    """For a sample. Missing entries are left out, and padding does not shrink the radius."""
    repeated, filled, seen = repeats(x), jnp.nan_to_num(x), (~jnp.isnan(x)).astype(x.dtype)
    rank = (USUAL_SHARE * (~repeated).sum()).astype(int)

    def around(rows: Array) -> tuple[Ball, Array]:
        weight = rows.astype(x.dtype)
        centre = weight @ filled / jnp.maximum(weight @ seen, 1)
        distances = _distances(x, centre)
        return Ball(centre, jnp.sort(jnp.where(repeated, jnp.inf, distances))[rank]), distances

    first, distances = around(~repeated)  # huge rows drag this centre, but stay the furthest
    second, distances = around(~repeated & (distances <= first.radius))
    return around(distances <= HUGE * second.radius)[0]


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
