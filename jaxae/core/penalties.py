"""Penalties on weights and codes. Preactivations are a, codes h, and their means over rows ρ̂."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core.batch import Batch
from jaxae.core.models import Dense
from jaxae.core.pytrees import Scalar

Penalty: TypeAlias = Callable[[Dense, Array, Array], Array]  # (encoder, inputs, codes)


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


def l1(batch: Batch, h: Array) -> Array:
    return batch.mean(jnp.abs(h).sum(-1))


def contraction(batch: Batch, encoder: Dense, a: Array) -> Array:
    """‖∂h/∂x‖², where ∂hⱼ/∂xᵢ = s′(aⱼ) Wᵢⱼ."""
    slope = jax.jvp(encoder.activate, (a,), (jnp.ones_like(a),))[1]
    return batch.mean(slope**2) @ (encoder.w**2).sum(0)


def revival(batch: Batch, threshold: Array, a: Array, rho_hat: Array) -> Array:
    """How far the units that no row uses are from being chosen."""
    return jnp.where(rho_hat == 0, batch.mean(jax.nn.relu(threshold) - a), 0).mean()


def own(batch: Batch, penalty: Penalty, encoder: Dense, x: Array, h: Array) -> Array:
    value = jnp.asarray(penalty(encoder, x, h))
    if value.shape not in ((), (len(x),)):
        raise ValueError(f"penalty must return one value a row, got shape {value.shape}")
    return batch.mean(value) if value.ndim else value
