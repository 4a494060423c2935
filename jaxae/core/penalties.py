"""Penalties on weights and codes. Preactivations are a, codes h, and their means over rows ρ̂."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxae.core.batch import Batch
from jaxae.core.models import Dense
from jaxae.core.pytrees import Scalar
from jaxae.core.sparse import Sparse

type Penalty = Callable[[Dense, Array, Array], Array]  # (encoder, inputs, codes)


def decay(layers: Iterable[Dense]) -> Array:
    """½ Σ‖W‖². A tied decoder's matrix is None, so it is counted once."""
    return jnp.asarray(sum((layer.w**2).sum() for layer in layers if layer.w is not None)) / 2


def kl(batch: Batch, rho: Scalar, rho_hat: Array, h: Array) -> Array:
    """Σⱼ KL(ρ ‖ ρ̂ⱼ) between Bernoulli variables, kept finite for dead and saturated units."""
    eps = float(jnp.finfo(rho_hat.dtype).eps)
    on, off = jnp.maximum(rho_hat, eps**2), jnp.maximum(1 - rho_hat, eps)
    divergence = rho * jnp.log(rho / on) + (1 - rho) * jnp.log((1 - rho) / off)
    if batch.sampling is None:
        return divergence.sum()
    # A minibatch's ρ̂ is noisy, which adds ½ KL″ Var ρ̂ on average and would flatten the codes.
    curvature = jax.lax.stop_gradient(rho / on**2 + (1 - rho) / off**2)
    variance = batch.sampling * batch.replace(weight=batch.weight**2).mean((h - rho_hat) ** 2)
    return (divergence - curvature / 2 * variance).sum()


def l1(batch: Batch, h: Array, reader: Dense) -> Array:
    """Each code counts by the norm of the weights that read it, or they could grow as it shrank."""
    norms = optax.safe_norm(reader.w, 0.0, axis=1) if len(reader.w) == h.shape[1] else 1
    return batch.mean((jnp.abs(h) * norms).sum(-1))


def contraction(batch: Batch, encoder: Dense, a: Array) -> Array:
    """‖∂h/∂x‖², where ∂hⱼ/∂xᵢ = s′(aⱼ) Wᵢⱼ."""
    slope = jax.jvp(encoder.activate, (a,), (jnp.ones_like(a),))[1]
    return batch.mean(slope**2) @ (encoder.w**2).sum(0)


def usage(batch: Batch, codes: Sparse, width: int, pooled: Array | None) -> Array:
    """The share of the rows in which each unit is on."""
    shares = codes._replace(values=batch.weight[:, None] * (codes.values > 0))
    return shares.totals(width) if pooled is None else pooled


def revival(
    batch: Batch, a: Array, b: Array, largest: Array, bar: Array, usage: Array, errors: Array
) -> Array:
    """How far the units that no row uses are below the `bar` at which they would be on.

    The gap is taken as a share of the row's `largest` entries, and times its error, so the term has
    the error's units whatever the data's. Only the biases `b` move, or the gradient would be dense.
    """
    size = jnp.abs(largest).max(1)
    pull = jax.lax.stop_gradient(batch.weight * jnp.where(size > 0, jnp.abs(errors) / size, 0))
    gaps = jax.lax.stop_gradient((pull * bar).sum() - pull @ a)
    gaps -= pull.sum() * (b - jax.lax.stop_gradient(b))
    return jnp.where(usage == 0, gaps, 0).mean().astype(errors.dtype)


def own(batch: Batch, penalty: Penalty, encoder: Dense, x: Array, h: Array) -> Array:
    value = jnp.asarray(penalty(encoder, x, h))
    if value.shape not in ((), (len(x),)):
        raise ValueError(f"penalty must return one value a row, got shape {value.shape}")
    return batch.mean(value) if value.ndim else value
