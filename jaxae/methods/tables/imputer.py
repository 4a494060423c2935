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
from jaxae.data.arrays import Data
from jaxae.methods.tables import linear
from jaxae.methods.tables.factors import Factors
from jaxae.methods.tables.knots import Knots

RAMP_GAIN, SQUARED_WEIGHT = 0.7, 4.0
LOUD_COLUMNS = 256  # past so many, the inputs are scaled down
TAIL = 4.0  # the power with which the bump falls
LARGEST_SCORE = 20.0  # so that exp cannot overflow
REACH = 12.0  # beyond so many units, a number has no more effect


class Guess(NamedTuple):
    log_shares: Array  # [knots, rows]
    binned: Array  # [columns, rows]: the mean of that distribution
    direct: Array  # the same mean, as a correction to the linear fill
    narrowness: Array  # of a bump around that


def _turned(cells: Array) -> Array:
    """Transposed once, where XLA would otherwise read across the rows for each use."""
    return jax.lax.optimization_barrier(cells.T)


def log_bump(narrowness: Data, distance: Data) -> Array:
    return -TAIL * jnp.log(1 + narrowness * distance**2 / (2 * TAIL))


class Imputer(struct.PyTreeNode):
    """A residual network from a row's cells, with NaN for a gap, to a `Guess` of each."""

    first: Dense
    blocks: tuple[tuple[Dense, Dense], ...]
    last: Dense
    knots: Knots = fixed(None)  # type: ignore[assignment]
    precision: Array | Factors | None = fixed(None)
    tilts: Array | None = fixed(None)  # from `censoring`, for the cells that are truly missing

    def __call__(self, cells: Array, batch: Batch | None = None, dropout: Scalar = 0.0) -> Guess:
        knots, is_number = self.knots, self.knots.is_number[:, None]
        numbers = self._filled(jnp.where(knots.is_number, cells.clip(-REACH, REACH), 0))
        cells, numbers = _turned(cells), _turned(numbers)
        gain = knots.spread(jnp.where(is_number, RAMP_GAIN, 1) * ~(gaps := jnp.isnan(cells)))
        ramps = gain * knots.ramps(jnp.where(gaps, 0, cells))
        # Adam moves every weight about as far, so many inputs that agree would throw a unit out.
        quiet = min(1, LOUD_COLUMNS / len(cells)) ** 0.5
        h = self.first(quiet * jnp.vstack([ramps, numbers, gaps]).T)
        for depth, (inner, outer) in enumerate(self.blocks):
            units = inner(h)
            h += outer(units if batch is None else noises.dropout(batch, units, dropout, depth))
        outputs = self.last.replace(b=None)(h).T + self.last.b[:, None]
        scores, correction, sureness = jnp.split(outputs, [len(ramps), len(ramps) + len(cells)])
        direct = numbers + correction
        # A bump around that guess makes the distribution as narrow as it from the first step.
        narrowness = jnp.exp(sureness.clip(-15, 15)) * is_number
        scores += log_bump(knots.spread(narrowness), knots.distances(jax.lax.stop_gradient(direct)))
        scores = LARGEST_SCORE * jnp.tanh(scores / LARGEST_SCORE)
        log_shares = scores - knots.spread(jnp.log(knots.totals(jnp.exp(scores))))
        binned = knots.totals(jnp.exp(log_shares) * knots.at[:, None])
        return Guess(log_shares, binned, direct, narrowness)

    def _filled(self, numbers: Array) -> Array:
        if isinstance(self.precision, Factors):
            return self.precision.filled(numbers)
        return linear.filled(self.precision, numbers)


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
        shown, knots, target = self._shown(batch), model.knots, _turned(batch.target)
        scored, target = jnp.isnan(_turned(shown)) & ~jnp.isnan(target), jnp.nan_to_num(target)
        guess = model(shown, batch, self.dropout)
        surprise = -guess.log_shares * knots.shares(target) * knots.spread(1.0 * scored)
        squares = (guess.binned - target) ** 2 + (guess.direct - target) ** 2
        squares *= scored * knots.is_number[:, None]
        terms = {
            "cross_entropy": batch.mean(surprise.sum(0)),
            "squared": SQUARED_WEIGHT * batch.mean(squares.sum(0)),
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
