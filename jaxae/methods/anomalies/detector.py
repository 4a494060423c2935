"""A detector, and its score for each feature of a row."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import models, seeds
from jaxae.core.models import Stack
from jaxae.core.pytrees import static
from jaxae.data.arrays import Data
from jaxae.data.columns import FARTHEST, Columns
from jaxae.methods.tables import linear

FILLING_ROUNDS = 6
GRID = 256  # to a unit: rows that agree so closely get one mark, however they were rounded


class Blend(struct.PyTreeNode):
    """Weighs two opinions of a row, each of which is about 1 at the 80th percentile.

    Members that learnt all the rows say how new it is. Those that were trimmed, and its distance
    from the `medians`, say how far it is from the bulk; they alone see a cluster of anomalies.
    """

    novelty: Array  # a weight for each member
    oddness: Array  # likewise, and a last one for the distance
    medians: Array
    spreads: Array
    typical: Array

    def distances(self, z: Array) -> Array:
        """By feature; they add up to the squared sum."""
        each = jnp.nan_to_num(jnp.abs(z - self.medians) / self.spreads).clip(max=FARTHEST)
        return each * each.sum(-1, keepdims=True)

    def total(self, novelty: Array, oddness: Array) -> Array:
        return jnp.cbrt(oddness) * jnp.cbrt(jnp.hypot(1, novelty)) ** 2 / self.typical


class Normal(struct.PyTreeNode):
    """A normal distribution of the features of the usual rows."""

    mean: Array
    precision: Array

    def filled(self, z: Array) -> Array:
        return jnp.where(jnp.isnan(z), self.mean + linear.filled(self.precision, z - self.mean), z)

    def surprises(self, z: Array) -> Array:
        """Each feature's squared distance from what the others suggest, in deviations."""
        return ((self.filled(z) - self.mean) @ self.precision) ** 2 / self.precision.diagonal()


class Detector(struct.PyTreeNode):
    """Autoencoders on a leading axis, which take rows as its `columns` read them.

    For numbers that is `(x − centre) / scale`. A member's `whitening` (a matrix, or for many
    features a diagonal) maps its residuals on normal rows to uncorrelated ones, whose squared
    length has a median of 1. Those are averaged, unless the members after the first `trusting`
    ones were trimmed, and there is a `blend`. `normal` helps with gaps and blame.

    Even and odd members learnt the even and odd rows, in the order of their `marks`. A row with one
    of those marks is scored by the members that did not learn it.
    """

    columns: Columns
    ensemble: Stack
    whitening: Array
    normal: Normal | None = None
    blend: Blend | None = None
    marks: Array | None = None
    trusting: int | None = static(None)

    @property
    def centre(self) -> Data:
        return self.columns.centre

    @property
    def scale(self) -> Data:
        return self.columns.scale

    def features(self, cells: Data) -> Array:
        return jnp.asarray(self.columns.one_hot(cells))

    def by_column(self, values: Array) -> Array:
        if not any(self.columns.categories):
            return values
        return jax.ops.segment_sum(values.T, self.columns.owners, len(self.centre)).T

    def denoised(self, z: Array) -> Array:
        members = jax.tree.map(lambda leaf: leaf[: self.trusting], self.ensemble)
        return jax.vmap(models.output, (0, None))(members, z).mean(0)

    def filled(self, z: Array) -> Array:
        """The gaps as a normal distribution would fill them, then as the members see fit."""
        gaps = jnp.isnan(z)

        def refined(_: int, z: Array) -> Array:
            return jnp.where(gaps, self.denoised(z), z)

        def filled() -> Array:
            first = jnp.nan_to_num(z) if self.normal is None else self.normal.filled(z)
            return jax.lax.fori_loop(0, FILLING_ROUNDS, refined, first)

        return jax.lax.cond(gaps.any(), filled, lambda: z)

    def voices(self, cells: Array) -> Array:
        """[members, rows]: 1 for a new row; for a training row, 0 if it was learnt, or else 2."""
        members = len(self.whitening)
        if self.marks is None:
            return jnp.ones((members, len(cells)), cells.dtype)
        marks = marks_of(self.features(self.columns.tamed(cells)))
        place = jnp.searchsorted(self.marks, marks).clip(max=len(self.marks) - 1)
        unseen = (place + jnp.arange(members)[:, None]) % 2
        return jnp.where(self.marks[place] == marks, 2 * unseen, 1).astype(cells.dtype)

    def scores(self, z: Array, voices: Array) -> Array:
        """[rows, features], which add up to each row's score."""
        whole, gaps = self.filled(z), jnp.isnan(z)
        mean = jnp.full(len(voices), 1 / len(voices), z.dtype)
        blend = self.blend
        weights = mean[None] if blend is None else jnp.stack([blend.novelty, blend.oddness[:-1]])

        def added(total: Array, member: tuple[Stack, Array, Array, Array]) -> tuple[Array, None]:
            model, whitening, weight, voice = member
            each = squares(whitening, residual(model, whole, gaps), gaps) * voice[:, None]
            return total + weight[:, None, None] * each, None

        members = self.ensemble, self.whitening, weights.T, voices
        opinions = jax.lax.scan(added, jnp.zeros((len(weights), *z.shape), z.dtype), members)[0]
        if blend is None:
            return opinions[0]
        novelty, oddness = opinions[0], opinions[1] + blend.oddness[-1] * blend.distances(z)
        return shared(blend.total(novelty.sum(1), oddness.sum(1)), novelty + oddness)


def shared(total: Array, parts: Array) -> Array:
    """Each row's `total`, in proportion to its `parts`."""
    return total[:, None] * (parts / (parts.sum(1, keepdims=True) + 1e-30))


def residual(model: Stack, whole: Array, gaps: Array) -> Array:
    return jnp.where(gaps, 0, models.output(model, whole) - whole)


def squares(whitening: Array, r: Array, gaps: Array) -> Array:
    """A gap takes the residual that is likeliest beside the others, and so raises no alarm."""
    if whitening.ndim == 1:
        return (r * whitening) ** 2

    def completed() -> Array:
        return linear.filled(whitening @ whitening.T, jnp.where(gaps, jnp.nan, r))

    return (jax.lax.cond(gaps.any(), completed, lambda: r) @ whitening) ** 2


def marks_of(z: Array) -> Array:
    """A hash of each row."""
    steps = jnp.where(jnp.isnan(z), 2**30, jnp.round(z * GRID).clip(-(2**29), 2**29))
    return seeds.hashed(steps.astype(jnp.int32))
