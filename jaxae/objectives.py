"""What an autoencoder minimises: one objective, of which sparse and denoising are dials."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxae import checks, models
from jaxae.batches import Batch
from jaxae.models import Dense, Model, static
from jaxae.noise import corrupted

TERMS = ("reconstruction", "weight_decay", "sparsity", "l1", "contraction", "revival", "penalty")


class Objective(struct.PyTreeNode):
    """The dials of the loss. Numbers are leaves, so a new value compiles nothing.

    A dial that is None is left out of the program, and costs no time.

    - `corruption`, `noise`: the level and kind of input noise; see `corrupt`. With
      `noise="missing"` the data may itself hold NaN, which is left out of the error.
    - `error`: `"squared"`, or `"cross_entropy"` for a sigmoid output.
    - `emphasis`: the weight of a corrupted entry's error; an untouched entry's is 1.
    - `sparsity`, `sparsity_weight`: ρ and β of the KL term, for sigmoid units.
    - `weight_decay`: λ, on every stored matrix.
    - `l1`: the weight of the codes' L1 norm.
    - `contraction`: the weight of the squared Frobenius norm of each encoder's Jacobian.
    - `revival`: the pull on top-k units that no row uses.
    - `penalty`, `penalty_weight`: your own term. `penalty(encoder, inputs, codes)` is called for
      each layer, and returns one value a row, or one number that depends on the weights alone.
    """

    corruption: Any = 0.0
    noise: str = static("mask")
    error: str = static("squared")
    sparsity: Any = 0.1
    sparsity_weight: Any = 0.0
    weight_decay: Any = 0.0
    l1: Any = None
    contraction: Any = None
    emphasis: Any = None
    revival: Any = 0.01
    penalty: Callable[[Dense, Array, Array], Array] | None = static(None)
    penalty_weight: Any = 1.0

    def for_output(self, activation: str) -> "Objective":
        """This objective for an upper layer: cross-entropy only where the decoder is a sigmoid."""
        return self if activation == "sigmoid" else self.replace(error="squared")


def terms(
    model: Model, objective: Objective, ends: Any, batch: Batch, activity: Any = None
) -> tuple[dict[str, Array], list[Array]]:
    """Each weighted term of the loss, and each layer's mean activation ρ̂ on this batch.

    When the batch is one chunk of the data, `activity` is ρ̂ over all of it. The mean over
    chunks of these terms, and of their gradients, is then exactly that of the whole.
    """
    (x,) = batch.columns
    chex.assert_rank(x, 2)
    h, chosen = corrupted(batch.seeds, x, objective.corruption, objective.noise, ends)
    weight = 1 if objective.emphasis is None else jnp.where(chosen, objective.emphasis, 1)
    if objective.noise == "missing":
        h, x, weight = models.fill_gaps(model, h), jnp.nan_to_num(x), weight * ~jnp.isnan(x)

    penalties, means = [], []
    for depth, encoder in enumerate(models.encoders(model)):
        inputs, a = h, encoder.preactivate(h)
        h = encoder.activate(a)
        means.append(rho_hat := batch.mean(h))
        if activity is not None:  # the value of the whole, with the gradient of this chunk
            rho_hat = stop_gradient(activity[depth]) + (rho_hat - stop_gradient(rho_hat))
        penalties.append(_penalties(objective, batch, encoder, inputs, a, h, rho_hat))

    *upper, output = models.decoders(model)
    a = output.preactivate(models.forward(upper, h))
    if objective.error == "squared":
        errors = (output.activate(a) - x) ** 2 / 2
    else:
        errors = _softplus(a) - a * x  # −x log z − (1 − x) log(1 − z), for z = sigmoid(a)
    # Traced values escape the checks. A mistake in them must not give a loss that looks fine.
    mistaken = checks.out_of_range(ends, output.activation) | ~checks.within_limits(objective)
    if any(encoder.activation != "sigmoid" for encoder in models.encoders(model)):
        mistaken |= objective.sparsity_weight > 0
    return {
        "reconstruction": batch.mean((weight * errors).sum(-1)) * jnp.where(mistaken, jnp.nan, 1),
        "weight_decay": decay(objective.weight_decay, [layer.w for layer in models.stored(model)]),
        **jax.tree.map(lambda *layers: sum(layers), *penalties),
    }, means


def _penalties(
    objective: Objective, batch: Batch, encoder: Dense, x: Array, a: Array, h: Array, rho_hat: Array
) -> dict[str, Array]:
    """The terms on one encoder, with inputs x, preactivations a and codes h."""
    result = dict.fromkeys(TERMS[2:], jnp.zeros((), h.dtype))
    if encoder.activation == "sigmoid":
        result["sparsity"] = objective.sparsity_weight * _kl(objective.sparsity, rho_hat, h, batch)
    if objective.l1 is not None:
        result["l1"] = objective.l1 * batch.mean(jnp.abs(h).sum(-1))
    if objective.contraction is not None:  # ∂hⱼ/∂xᵢ = s′(aⱼ) Wᵢⱼ
        slope = jax.jvp(encoder.activate, (a,), (jnp.ones_like(a),))[1]
        result["contraction"] = objective.contraction * batch.mean(slope**2) @ (encoder.w**2).sum(0)
    if encoder.activation == "top-k":  # how far each unused unit is from being chosen
        gap = batch.mean(jax.nn.relu(encoder.threshold(a)) - a)
        result["revival"] = objective.revival * jnp.where(rho_hat == 0, gap, 0).mean()
    if objective.penalty is not None:
        own = jnp.asarray(objective.penalty(encoder, x, h))
        if own.shape not in ((), (len(x),)):
            raise ValueError(f"penalty must return one value a row, got shape {own.shape}")
        result["penalty"] = objective.penalty_weight * batch.mean(jnp.broadcast_to(own, len(x)))
    return result


def _kl(rho: Any, rho_hat: Array, h: Array, batch: Batch) -> Array:
    """Σⱼ KL(ρ ‖ ρ̂ⱼ) between Bernoulli variables, kept finite for dead and saturated units."""
    eps = jnp.finfo(rho_hat.dtype).eps
    on, off = jnp.maximum(rho_hat, eps**2), jnp.maximum(1 - rho_hat, eps)
    kl = rho * jnp.log(rho / on) + (1 - rho) * jnp.log((1 - rho) / off)
    if batch.sampling is None:
        return kl.sum()
    # A minibatch's ρ̂ is noisy, which adds ½ KL″ Var ρ̂ on average and would flatten the codes.
    curvature = stop_gradient(rho / on**2 + (1 - rho) / off**2)
    return (kl - curvature / 2 * batch.sampling * batch.mean((h - rho_hat) ** 2)).sum()


@jax.custom_jvp
def _softplus(a: Array) -> Array:
    """log(1 + eᵃ). The guards in `jax.nn.softplus` cost a tenth of a step on a CPU."""
    return jnp.maximum(a, 0) - jnp.log(jax.nn.sigmoid(jnp.abs(a)))


_softplus.defjvps(lambda tangent, _, a: tangent * jax.nn.sigmoid(a))


def decay(weight_decay: Any, matrices: list[Any]) -> Array:
    """(λ/2) Σ‖W‖². A tied decoder's matrix is None, so it is counted once."""
    return weight_decay / 2 * sum((w**2).sum() for w in matrices if w is not None)


def checked(objective: Any, activations: list[str], output: str) -> Objective:
    """The objective with its settings checked, by themselves and against a model's units."""
    if not isinstance(objective, Objective):
        raise ValueError(f"objective must be a jaxae.Objective, got {type(objective).__name__}")
    objective = checks.settings(objective)
    checks.corruption(objective.corruption, objective.noise)
    checks.choice("error", objective.error, ("squared", "cross_entropy"))
    if objective.error == "cross_entropy" and output != "sigmoid":
        raise ValueError(f'cross_entropy needs output="sigmoid", got {output!r}; or use "squared"')
    others = set(activations) - {"sigmoid"}
    if others and not checks.is_tracer(objective.sparsity_weight) and objective.sparsity_weight:
        raise ValueError(
            f"KL sparsity (sparsity_weight) needs sigmoid units, got {min(others)}; "
            'use an L1 penalty, Objective(l1=...), or activation="top-k"'
        )
    if objective.emphasis is not None and objective.noise == "gaussian":
        raise ValueError("Gaussian noise touches every entry, so none has emphasis; leave it out")
    return objective
