"""The order in which rows are drawn. It needs no table, so any step's rows are found at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core.seeds import derive
from jaxae.data.arrays import Data, namespace
from jaxae.data.compilation import is_tracer, jit

ROUNDS = 12  # each moves half of the rows, so 1 in 4,096 stays where it was
GOLDEN_RATIO = 0.6180339887498949  # its multiples cover [0, 1) evenly, and alias with no period


def _shuffle(seed: Array, i: Array, n: Array) -> Array:
    """Where a random permutation of range(n) sends i, by swap-or-not."""

    def swap_or_not(turn: Array, i: Array) -> Array:
        bits = derive(seed, turn)
        pivot = bits % n
        partner = jnp.where(pivot >= i, pivot - i, pivot + n - i)
        return jnp.where(derive(bits, jnp.maximum(i, partner)) & 1, partner, i)

    return jax.lax.fori_loop(0, ROUNDS, swap_or_not, i + 0 * seed)


@jit({}, static=(0, 1))
def order(shape: tuple[int, int], run: int, seed: Array, *sizes: int | Array) -> Array:
    """The rows for some steps, [steps, slots], given the batch size, row count and first step.

    Epochs follow on without a break, so no row is ever left over. `run` neighbours move together.
    """
    batch, n, first_step = (jnp.asarray(size, jnp.uint32) for size in sizes)
    step, slot = jnp.indices(shape, jnp.uint32, sparse=True)
    epoch, place = jnp.divmod((first_step + step) * batch + slot, n)
    seed = derive(~seed, epoch)  # `seed` itself draws the noise
    if run == 1:  # a batch of all the rows needs no shuffling
        return jnp.where(batch == n, place, _shuffle(seed, place, n)).astype(jnp.int32)
    # Shuffle the runs, then the rows within each block's worth of runs.
    window = shape[0] * batch
    start = place // window * window
    place = start + _shuffle(derive(seed, start), place - start, jnp.minimum(window, n - start))
    moved = _shuffle(seed, place // run, n // run) * run + place % run
    return jnp.where(place < n // run * run, moved, place).astype(jnp.int32)


def cumulative(weight: Data) -> Data:
    """The share of the total weight in each row and those before it."""
    total = jnp.cumsum(weight) if is_tracer(weight) else np.cumsum(np.asarray(weight), dtype=float)
    return total / total[-1]


def by_weight(shares: Data, position: Data) -> Data:
    """The row that holds each position in [0, 1), when rows take up their `cumulative` shares."""
    xp = namespace(shares, position)
    last = xp.searchsorted(shares, 1)  # rounding must not pass the last row with any weight
    return xp.minimum(xp.searchsorted(shares, position, "right"), last).astype(np.int32)


def resampled(shares: Data, index: Data, first_step: int | Array) -> Data:
    """Turns an even draw of rows into one in proportion to their weights."""
    xp = namespace(shares, index)
    steps = first_step + np.arange(len(index))[:, None]
    return by_weight(shares, (xp.asarray(index) + (steps + 0.5) * GOLDEN_RATIO % 1) / len(shares))
