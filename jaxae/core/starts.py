"""Starting weights."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import activations, names, seeds
from jaxae.core.activations import Activation
from jaxae.core.atoms import dictionary
from jaxae.core.models import Autoencoder, Dense
from jaxae.core.moments import aimed_at, moments
from jaxae.core.pytrees import Range, Scalar, static

HEAD_SCALE = 0.005  # the UFLDL tutorial's


class Design(struct.PyTreeNode):
    """One autoencoder before it has weights; `init` describes the fields."""

    activation: str | Activation
    output: str | Activation
    hidden: int = static(1)
    tied: bool = static(False)
    k: int | None = static(None)
    from_data: bool = static(True)

    @property
    def units(self) -> tuple[Activation, Activation]:
        return names.activation(self.activation, self.k), names.activation(self.output)

    @property
    def is_dictionary(self) -> bool:
        plain = self.from_data and not self.tied and names.takes_k(self.activation)
        return plain and self.units[1] is activations.LINEAR


def autoencoder(
    seed: Array, design: Design, x: Array, target: Array | None, sparsity: Scalar
) -> Autoencoder:
    """One layer's start, from a sample of its inputs `x`, and of any other targets."""
    target = None if target is None else target.astype(x.dtype)
    if design.is_dictionary:
        return dictionary(seed, x, target, design.hidden, design.k or 0)
    target = x if target is None else target
    (features, outputs), hidden = (x.shape[1], target.shape[1]), design.hidden
    draws = 2 * seeds.uniform(seeds.derive(seed, jnp.arange(features + outputs)), hidden) - 1
    up, down = draws[:features].astype(x.dtype), draws[features:].T.astype(x.dtype)

    def layers(w: Array, b: Array, back: Array, bias: Array) -> Autoencoder:
        decoder = Dense(None if design.tied else back, bias, design.output)  # type: ignore[arg-type]
        return Autoencoder(Dense(w, b, design.activation, design.k), decoder)

    if not design.from_data:
        limit = (6 / (features + hidden + 1)) ** 0.5
        return layers(limit * up, jnp.zeros_like(up[0]), limit * down, jnp.zeros_like(down[0]))

    unit, output = design.units
    (mean, spread), (aim, reach) = moments(x), aimed_at(output, target)
    w = up / features**0.5 / spread[:, None]
    if design.tied and not (activations.saturates(unit) or activations.is_probability(output)):
        w = up * (3 / max(features, hidden)) ** 0.5  # W Wᵀ must be of order 1 at any scale
    resting = jnp.asarray(sparsity if activations.is_probability(unit) else 0, x.dtype)
    b = activations.inverse(unit, resting) - mean @ w
    back = down * reach * (0.5 / hidden) ** 0.5
    back = w.T if design.tied else back
    codes = unit(jnp.where(jnp.isnan(x), mean, x) @ w + b).mean(0)
    return layers(w, b, back, aim - codes @ back)


def head(seed: Array, features: int, classes: int, dtype: jnp.dtype, inputs: Range) -> Dense:
    """Small enough that the first logits are near zero, for inputs of any size."""
    w = HEAD_SCALE / jnp.abs(jnp.array([1, *inputs])).max()
    w *= seeds.normal(seeds.derive(seed, jnp.arange(features)), classes)
    return Dense(w.astype(dtype), jnp.zeros(classes, dtype), "linear")
