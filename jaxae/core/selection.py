"""Finding the largest entries of each row."""

import jax
import jax.numpy as jnp
from jax import Array

MOST_RANKED = 2048  # whose positions take 11 of a float's 23 bits


def at(a: Array, indices: Array) -> Array:
    return jnp.take_along_axis(a, indices, -1, mode="promise_in_bounds")


def exactly_largest(a: Array, k: int) -> Array:
    """The positions of each row's `k` largest entries, in order. A tie goes to the first."""
    rows = jax.lax.stop_gradient(a).reshape(-1, a.shape[-1])
    # A CPU has a quick kernel for float32 alone.
    rows = rows.astype(jnp.promote_types(a.dtype, jnp.float32))
    return jax.lax.top_k(rows, k)[1].reshape(*a.shape[:-1], k)


def largest(a: Array, k: int) -> Array:
    """The same for training, [rows, width] -> [rows, k]: several times sooner on a CPU.

    There, in wide rows, entries that agree in their first 12 bits may count as tied.
    """
    width = a.shape[1]
    size = round((width / k) ** 0.5)  # of a group: this makes both rounds equally long
    if a.dtype != jnp.float32 or size < 4 or k * size > MOST_RANKED - k:
        return exactly_largest(a, k)
    return jax.lax.platform_dependent(
        jax.lax.stop_gradient(a),
        cpu=lambda a: _in_groups(a, k, max(size, -(-width // MOST_RANKED))),
        default=lambda a: exactly_largest(a, k),
    )


def _in_groups(a: Array, k: int, size: int) -> Array:
    """The k largest entries lie in the k groups that have the largest maxima."""
    groups = -(-a.shape[1] // size)
    a = jnp.pad(a, ((0, 0), (0, size * groups - a.shape[1])), constant_values=-jnp.inf)
    best = _ranked(a.reshape(len(a), size, groups).max(1), k)
    offsets = groups * jnp.arange(size, dtype=best.dtype)
    members = (best[:, None] + offsets[:, None]).reshape(len(a), -1)
    return at(members, _ranked(at(a, members), k))


def _ranked(a: Array, k: int) -> Array:
    """Takes the maximum k times, which unlike a heap has no branches.

    Each entry carries its position in its last bits, which also makes the entries distinct.
    """
    mask = (1 << (a.shape[1] - 1).bit_length()) - 1
    finite = jnp.where(jnp.abs(a) > 1e-30, a, 1e-30).clip(-1e38, 1e38)  # and not subnormal
    position = jnp.arange(a.shape[1], dtype=jnp.int32)
    keys = (finite.view(jnp.int32) & ~mask | position).view(a.dtype)

    def below(limit: Array, _: None) -> tuple[Array, Array]:
        found = jnp.where(keys < limit[:, None], keys, -jnp.inf).max(1)
        return found, found

    found = jax.lax.scan(below, jnp.full(len(a), jnp.inf, a.dtype), length=k)[1]
    return found.T.view(jnp.int32) & mask
