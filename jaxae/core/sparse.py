"""Codes held as a few values a row, and products whose work and gradients are as sparse.

Three kernels do it all, each the gradient of the others. On a CPU they are loops over pieces that
stay in cache. A TPU is given dense products, and so is any device when the layer is narrow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core.selection import at, exactly_largest

# Below so many units for each one kept, or so many weights, dense products are quicker.
LEAST_WIDTH, LEAST_WEIGHTS = 24, 2**17
PIECE = 32  # rows

LAYER_SCOPE = "jaxae_layer"  # marks a layer's product in a traced program


class Sparse(NamedTuple):
    """Row i has `values[i]` at `indices[i]`, which are distinct, and is zero elsewhere."""

    values: Array
    indices: Array

    def dense(self, width: int) -> Array:
        zeros = jnp.zeros((*self.values.shape[:-1], width), self.values.dtype)
        return jnp.put_along_axis(
            zeros, self.indices, self.values, -1, inplace=False, mode="promise_in_bounds"
        )

    def totals(self, width: int) -> Array:
        """The sum of the rows."""
        return jnp.zeros(width, self.values.dtype).at[self.indices].add(self.values)

    def rectified(self) -> "Sparse":
        return self._replace(values=jax.nn.relu(self.values))


def top(a: Array, k: int) -> Sparse:
    """Each row's `k` largest entries, in order."""
    indices = exactly_largest(a, k)
    return Sparse(at(a, indices), indices)


def product(codes: Sparse, w: Array) -> Array:
    """h W, for codes [rows, slots]."""
    if _is_narrow(codes, w):
        return codes.dense(len(w)) @ w
    dtype = jnp.result_type(codes.values, w)
    return _product(codes.values.astype(dtype), w.astype(dtype), codes.indices)


def selected(x: Array, w: Array, b: Array, select: Callable[[Array], Array]) -> Sparse:
    """The entries of a = x W + b at the positions `select(a)`."""
    a = x @ w + b
    indices = select(jax.lax.stop_gradient(a))
    codes = Sparse(at(a, indices), indices)
    if _is_narrow(codes, w.T):
        return codes
    known = jax.lax.stop_gradient(codes.values)
    operands = (operand.astype(a.dtype) for operand in (x, w.T, b))
    return Sparse(_entries(known, *operands, indices), indices)


def _is_narrow(codes: Sparse, rows: Array) -> bool:
    return len(rows) < LEAST_WIDTH * codes.indices.shape[-1] or rows.size < LEAST_WEIGHTS


def _take(w: Array, indices: Array) -> Array:
    return w.at[indices].get(mode="promise_in_bounds")


def _combined(codes: Sparse, w: Array) -> Array:
    """h W."""

    def by_slot() -> Array:
        def add(total: Array, slot: Sparse) -> tuple[Array, None]:
            return total + slot.values[:, None] * _take(w, slot.indices), None

        zeros = jnp.zeros((len(codes.values), w.shape[1]), w.dtype)
        return jax.lax.scan(add, zeros, Sparse(codes.values.T, codes.indices.T), unroll=8)[0]

    return jax.lax.platform_dependent(
        cpu=by_slot,
        tpu=lambda: codes.dense(len(w)) @ w,
        default=lambda: (codes.values[..., None] * _take(w, codes.indices)).sum(1),
    )


def _dots(x: Array, w: Array, indices: Array) -> Array:
    """x Wᵀ at `indices`."""
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.map(lambda r: _take(w, r[1]) @ r[0], (x, indices), batch_size=PIECE),
        tpu=lambda: at(x @ w.T, indices),
        default=lambda: (x[:, None] * _take(w, indices)).sum(-1),
    )


def _scattered(codes: Sparse, x: Array, width: int) -> Array:
    """hᵀ x."""

    def add(total: Array, rows: tuple[Sparse, Array]) -> tuple[Array, None]:
        (values, indices), x = rows
        outer = values[..., None] * x[..., None, :]
        return total.at[indices].add(outer, mode="promise_in_bounds"), None

    def zeros() -> Array:
        # Constant zeros would be made once, and then copied for each use.
        return jnp.tile(0 * x[0], (width, 1))

    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.scan(add, zeros(), (codes, x))[0],
        tpu=lambda: codes.dense(width).T @ x,
        default=lambda: add(zeros(), (codes, x))[0],
    )


@jax.custom_vjp
def _product(values: Array, w: Array, indices: Array) -> Array:
    return _combined(Sparse(values, indices), w)


def _product_backward(saved: tuple[Array, Array, Array], dz: Array) -> tuple[Array, Array, None]:
    values, w, indices = saved
    return _dots(dz, w, indices), _scattered(Sparse(values, indices), dz, len(w)), None


_product.defvjp(lambda *args: (_product(*args), args), _product_backward)


@jax.custom_vjp
def _entries(known: Array, x: Array, rows: Array, b: Array, indices: Array) -> Array:
    """The entries of x rowsᵀ + b at `indices`, which are already `known`."""
    return known


def _entries_backward(saved: tuple[Array, ...], da: Array) -> tuple[Array | None, ...]:
    _, x, rows, _, indices = saved
    slopes, width = Sparse(da, indices), len(rows)
    return None, _combined(slopes, rows), _scattered(slopes, x, width), slopes.totals(width), None


_entries.defvjp(lambda *args: (args[0], args), _entries_backward)
