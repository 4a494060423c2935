"""Corruption."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.tree_util import Partial

from jaxae.core import seeds
from jaxae.core.batch import Batch
from jaxae.core.pytrees import Scalar, static

type RowNoise = Callable[[Array, Array, Scalar], Array]  # (key, row, level) -> row
DONORS = 256  # rows from which swap noise takes its entries


class Noise(struct.PyTreeNode):
    """`apply(batch, level)` gives the corrupted rows, and which of their entries it chose.

    With `is_probability` a level above 1 is refused. With `leaves_gaps` the rows may come out, and
    go in, with NaN. Noise that `touches_all` entries leaves none to emphasise.
    """

    apply: Callable[[Batch, Scalar], tuple[Array, Array]]
    is_probability: bool = static(False)
    leaves_gaps: bool = static(False)
    touches_all: bool = static(False)

    def __call__(self, batch: Batch, level: Scalar) -> tuple[Array, Array]:
        noisy, chosen = self.apply(batch, level)
        return noisy.astype(batch.x.dtype), chosen


def _replaced(value: float, batch: Batch, level: Scalar) -> tuple[Array, Array]:
    chosen = seeds.uniform(batch.seeds, batch.x.shape[-1]) < level
    return jnp.where(chosen, value, batch.x), chosen


def _salt_pepper(batch: Batch, level: Scalar) -> tuple[Array, Array]:
    low, high = batch.value_range or (batch.x.min(), batch.x.max())
    u = seeds.uniform(batch.seeds, batch.x.shape[-1])
    return jnp.where(u < level, jnp.where(u < level / 2, low, high), batch.x), u < level


def _swapped(batch: Batch, level: Scalar) -> tuple[Array, Array]:
    """Each chosen entry comes from another row of the batch, drawn by weight, so never padding."""
    u = seeds.uniform(batch.seeds, batch.x.shape[-1])
    places = (jnp.arange(DONORS) + 0.5) / DONORS * batch.weight.sum()
    donors = batch.x[jnp.searchsorted(batch.weight.cumsum(), places, method="compare_all")]
    draws = seeds.uniform(seeds.derive(batch.seeds, DONORS), batch.x.shape[-1])
    others = jnp.take_along_axis(donors, (DONORS * draws).astype(int), 0, mode="clip")
    return jnp.where(u < level, others, batch.x), u < level


def _gaussian(batch: Batch, level: Scalar) -> tuple[Array, Array]:
    return batch.x + level * seeds.normal(batch.seeds, batch.x.shape[-1]), jnp.asarray(True)


def _row_by_row(noise: RowNoise, batch: Batch, level: Scalar) -> tuple[Array, Array]:
    noisy = jax.vmap(lambda key, row: noise(key, row, level))(batch.keys, batch.x)
    if noisy.shape != batch.x.shape:
        raise ValueError(
            f"noise must keep a row's shape, {batch.x.shape[1:]}; got {noisy.shape[1:]}"
        )
    return noisy, noisy != batch.x


def row_by_row(noise: RowNoise) -> Noise:
    return Noise(Partial(_row_by_row, noise))


MASK = Noise(Partial(lambda *args: _replaced(0, *args)), is_probability=True)
MISSING = Noise(Partial(lambda *args: _replaced(jnp.nan, *args)), True, leaves_gaps=True)
SALT_PEPPER = Noise(Partial(_salt_pepper), is_probability=True)
SWAP = Noise(Partial(_swapped), is_probability=True)
GAUSSIAN = Noise(Partial(_gaussian), touches_all=True)
GAUSSIAN_GAPS = GAUSSIAN.replace(leaves_gaps=True)


def dropout(batch: Batch, h: Array, rate: Scalar, layer: int) -> Array:
    """Masking noise whose survivors are rescaled to keep the mean."""
    codes = batch.replace(x=h, seeds=seeds.derive(batch.seeds, layer))
    return MASK(codes, rate)[0] * (1 / (1 - rate))
