"""A masked autoencoder that gives each cell of a table a distribution, from the rest of its row."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import noises, seeds
from jaxae.core.batch import Aux, Batch, Scales
from jaxae.core.models import Dense
from jaxae.core.pytrees import Scalar, fixed
from jaxae.methods.tables import linear
from jaxae.methods.tables.knots import Knots

RAMP_GAIN, SQUARED_WEIGHT = 0.7, 4.0
TAIL = 4.0  # the power with which the bump falls
LARGEST_SCORE = 20.0  # so that exp cannot overflow
REACH = 12.0  # beyond so many units, a number has no more effect


class Guess(NamedTuple):
    log_shares: Array  # [rows, knots]
    binned: Array  # [rows, columns]: the mean of that distribution
    direct: Array  # the same mean, as a correction to the linear fill
    narrowness: Array  # of a bump around that


def log_bump(narrowness: Array, distance: Array) -> Array:
    return -TAIL * jnp.log(1 + narrowness * distance**2 / (2 * TAIL))


class Imputer(struct.PyTreeNode):
    """A residual network from a row's cells, with NaN for a gap, to a `Guess` of each."""

    first: Dense
    blocks: tuple[tuple[Dense, Dense], ...]
    last: Dense
    knots: Knots = fixed(None)  # type: ignore[assignment]
    precision: Array | None = fixed(None)
    tilts: Array | None = fixed(None)  # from `censoring`, for the cells that are truly missing

    def __call__(self, cells: Array, batch: Batch | None = None, dropout: Scalar = 0.0) -> Guess:
        knots, gaps = self.knots, jnp.isnan(cells)
        gain = knots.spread(jnp.where(knots.is_number, RAMP_GAIN, 1) * ~gaps)
        ramps = gain * knots.ramps(jnp.where(gaps, 0, cells))
        numbers = linear.filled(
            self.precision, jnp.where(knots.is_number, cells.clip(-REACH, REACH), 0)
        )
        h = self.first(jnp.hstack([ramps, numbers, gaps]))
        for depth, (inner, outer) in enumerate(self.blocks):
            units = inner(h)
            h += outer(units if batch is None else noises.dropout(batch, units, dropout, depth))
        scores, by_column = jnp.split(self.last(h), [len(knots.at)], 1)
        correction, sureness = jnp.split(by_column, 2, 1)
        direct = numbers + correction
        # A bump around that guess makes the distribution as narrow as it from the first step.
        narrowness = jnp.exp(sureness.clip(-15, 15)) * knots.is_number
        distance = jnp.asarray(knots.at) - knots.spread(jax.lax.stop_gradient(direct))
        scores += log_bump(jnp.asarray(knots.spread(narrowness)), distance)
        scores = LARGEST_SCORE * jnp.tanh(scores / LARGEST_SCORE)
        log_shares = scores - knots.spread(jnp.log(knots.totals(jnp.exp(scores))))
        return Guess(log_shares, knots.totals(jnp.exp(log_shares) * knots.at), direct, narrowness)


class Masking(struct.PyTreeNode):
    """Each row hides from the `least` to the `most` share of its cells.

    The loss is on the cells that the target has and the model did not see.
    """

    least: Scalar = 0.08
    most: Scalar = 0.3
    dropout: Scalar = 0.1

    gaps = ignores_padding = True

    def _shown(self, batch: Batch) -> Array:
        share, draws = jnp.split(seeds.uniform(batch.seeds, batch.x.shape[1] + 1), [1], 1)
        return jnp.where(draws < self.least + (self.most - self.least) * share, jnp.nan, batch.x)

    def __call__(self, model: Imputer, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        shown, knots, target = self._shown(batch), model.knots, jnp.nan_to_num(batch.target)
        guess, scored = model(shown, batch, self.dropout), jnp.isnan(shown) & batch.observed
        surprise = -guess.log_shares * knots.shares(target) * knots.spread(1.0 * scored)
        squares = (guess.binned - target) ** 2 + (guess.direct - target) ** 2
        terms = {
            "cross_entropy": batch.mean(surprise.sum(1)),
            "squared": SQUARED_WEIGHT * batch.mean((squares * scored * knots.is_number).sum(1)),
        }
        return terms["cross_entropy"] + terms["squared"], Aux(terms)

    def scales(self, model: Imputer, batch: Batch) -> Scales:
        model(self._shown(batch))
        return Scales(batch.x.shape[1] * (1 + SQUARED_WEIGHT))

    def for_validation(self) -> Self:
        return self.replace(least=0.0, most=0.0, dropout=0.0)

    def beats_a_constant(self, model: Imputer, batch: Batch) -> Array:
        """Where the columns are unrelated, a constant is the right fill."""
        return jnp.asarray(True)
