"""Each column as a few knots: a number's quantiles, or a category's codes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxae.data.arrays import Data, namespace
from jaxae.data.columns import Columns
from jaxae.data.compilation import on_cpu
from jaxae.methods.tables import runs

EXAMPLES = 16
CLOSEST = 1e-3  # of two knots, in a column's units
MOST_MULTIPLIED = 256  # columns, for which an accelerator gathers and scatters by a product


class Knots(struct.PyTreeNode):
    """All the columns' knots, end to end.

    A value is shared between the two knots around it, so that their weighted mean is the value.
    Rows are on the last axis here, so that each gather and scatter moves whole vectors.
    """

    is_number: Data  # for each column; the rest are for each knot
    owner: Data  # its column
    at: Data
    below: Data  # the distance to the knot before; infinite for a column's first
    above: Data
    usual: Data  # its mean share
    examples: Data  # [knots, 16]: the column's values, in proportion to their share in the knot

    @property
    def ordered(self) -> Data:
        return self.is_number[self.owner]

    @property
    def before(self) -> Data:
        """The share of its column's values that belongs to the knots below it."""
        return self.usual.cumsum() - self.usual - self.owner  # each column's add up to 1

    @property
    def rank(self) -> Data:
        return self.before + self.usual / 2

    def _membership(self) -> Array | None:
        if on_cpu() or len(self.is_number) > MOST_MULTIPLIED:
            return None
        return self.owner == jnp.arange(len(self.is_number))[:, None]

    def spread(self, values: Data) -> Data:
        """[columns, rows] -> [knots, rows]. A JAX array must have no gaps."""
        if isinstance(values, np.ndarray) or (membership := self._membership()) is None:
            return values[self.owner]
        return jnp.matmul(membership.T, values, precision="highest")

    def totals(self, values: Array) -> Array:
        """[knots, rows] -> [columns, rows]."""
        if (membership := self._membership()) is None:
            return jax.ops.segment_sum(values, self.owner, len(self.is_number))
        return jnp.matmul(membership, values, precision="highest")

    def distances(self, cells: Data) -> Data:
        """[columns, rows] -> [knots, rows], as are the next two."""
        return self.spread(cells) - self.at[:, None]

    def shares(self, cells: Data) -> Data:
        distance = self.distances(cells)
        ways = distance / self.above[:, None], -distance / self.below[:, None]
        return (1 - namespace(cells).maximum(*ways)).clip(0, 1)

    def ramps(self, cells: Data) -> Data:
        """The shares less their means, but for a number the share at each knot or above it."""
        rising = (1 + self.distances(cells) / self.below[:, None]).clip(0, 1)
        centred = rising - (1 - self.before[:, None]), self.shares(cells) - self.usual[:, None]
        return namespace(cells).where(self.ordered[:, None], *centred)

    def highest(self, scores: Array) -> Array:
        """The place, among all the knots, of each column's highest score."""
        best = jax.ops.segment_max(scores, self.owner, len(self.is_number))[self.owner]
        places = jnp.where(scores == best, jnp.arange(len(self.at))[:, None], len(self.at))
        return jax.ops.segment_min(places, self.owner, len(self.is_number))


def _quantiles(values: np.ndarray, bins: int) -> np.ndarray:
    """Values of the column itself: all of them, if there are few."""
    if len(distinct := np.unique(values)) > bins + 1:
        distinct = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
    return distinct[np.diff(distinct, prepend=-np.inf) > CLOSEST] if len(distinct) else np.zeros(1)


def _of_column(values: np.ndarray, categories: int, bins: int) -> tuple[np.ndarray, ...]:
    values = values[~np.isnan(values)]
    at = (np.arange(categories) if categories else _quantiles(values, bins)).astype(float)
    values = np.sort(np.r_[at, values])
    totals = np.array([np.interp(values, at, unit).cumsum() for unit in np.eye(len(at))])
    places = (np.arange(EXAMPLES) + 0.5) / EXAMPLES
    examples = [values[np.searchsorted(total, places * total[-1])] for total in totals]
    below, above = np.diff(at, prepend=-np.inf), np.diff(at, append=np.inf)
    return at, below, above, totals[:, -1] / len(values), np.array(examples)


def fit_knots(columns: Columns, cells: np.ndarray, bins: int, weight: np.ndarray | None) -> Knots:
    sample = np.asarray(columns.tamed(runs.sample(cells, weight)))
    pairs = zip(sample.T, columns.categories, strict=True)
    each = [_of_column(values, len(found or ()), bins) for values, found in pairs]
    owner = np.repeat(np.arange(len(each), dtype=np.int32), [len(parts[0]) for parts in each])
    joined = (np.concatenate(parts, dtype="f") for parts in zip(*each, strict=True))
    return Knots(columns.is_number, owner, *joined)
