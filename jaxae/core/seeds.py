"""Random numbers from one 32-bit seed a row.

Each entry hashes its row's seed with its column. So a row's noise is the same in any chunk and on
any device, and the hash fuses with the arithmetic around it, whereas on a CPU
`jax.random.bernoulli` costs more than a layer's matrix products.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio: its multiples are spread evenly


def _mix(bits: Array) -> Array:
    """A bijection of 32-bit words with full avalanche; the constants are MurmurHash3's."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@jax.jit
def derive(seed: Array, counter: int | Array) -> Array:
    """An unrelated seed for each counter. The two broadcast."""
    return _mix(seed ^ _mix(jnp.asarray(counter, jnp.uint32) + GOLDEN))


@jax.jit
def seed_of(key: Array) -> Array:
    words = jax.random.key_data(key)
    return derive(derive(words[0], 0), words[-1])


def hashed(rows: Array) -> Array:
    """[rows, width] of any 32-bit type -> [rows] hashes of their bits."""
    return derive(rows.view(jnp.uint32), jnp.arange(rows.shape[1])).sum(1, jnp.uint32)


def keys(seeds: Array) -> Array:
    """[rows] seeds -> [rows] keys for `jax.random`."""
    return jax.vmap(jax.random.key)(seeds)


def uniform(seeds: Array, width: int) -> Array:
    """[rows] seeds -> [rows, width] numbers, uniform in the open interval (0, 1)."""
    bits = derive(seeds[..., None], jnp.arange(width))
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def bell(seeds: Array, width: int) -> Array:
    """As `normal`, in a third of the time: each number is a sum of four bytes, standardised."""
    bits = derive(seeds[..., None], jnp.arange(width))
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    total = ((pairs & 0xFFFF) + (pairs >> 16)).astype(jnp.int32).astype(jnp.float32)
    return (total - 510) * (3 / (256**2 - 1)) ** 0.5


def normal(seeds: Array, width: int) -> Array:
    """[rows] seeds -> [rows, width] standard normal numbers."""
    return 2**0.5 * jax.lax.erf_inv(2 * uniform(seeds, width) - 1)
