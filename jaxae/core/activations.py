"""Activations. Any function of an array is one; so is a pytree, whose arrays are then learnt."""

import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core.pytrees import static

UNBOUNDED = (-math.inf, math.inf)


class Activation(Protocol):
    """Maps preactivations [..., units] to outputs of the same shape.

    It may also have a `value_range` and an `inverse`, as `Elementwise` does, and if it chooses
    among a row's units, a `threshold`, as `TopK` does.
    """

    def __call__(self, a: Array, /) -> Array: ...


def _unchanged(a: Array) -> Array:
    return a


class Elementwise(struct.PyTreeNode):
    """A function of each entry, with what it helps to know of it.

    Data outside an output's `value_range` is refused, the KL term needs the range (0, 1), and the
    solver takes larger steps for bounded units. `inverse` gives a preactivation for about a given
    output, and starts the biases.
    """

    function: Callable[[Array], Array] = static(_unchanged)
    value_range: tuple[float, float] = static(UNBOUNDED)
    inverse: Callable[[Array], Array] = static(_unchanged)

    def __call__(self, a: Array) -> Array:
        return self.function(a)


class TopK(struct.PyTreeNode):
    """ReLU of the `k` largest entries of each row, and zero elsewhere."""

    k: int = static(1)

    def threshold(self, a: Array) -> Array:
        """The k-th largest entry of each row."""
        return jax.lax.top_k(jax.lax.stop_gradient(a), self.k)[0].min(-1, keepdims=True)

    def __call__(self, a: Array) -> Array:
        return jax.nn.relu(jnp.where(a >= self.threshold(a), a, 0))


# The inverses stop short of saturation, where a unit would start without a gradient.
SIGMOID = Elementwise(
    jax.nn.sigmoid, (0, 1), lambda h: jax.scipy.special.logit(h.clip(0.002, 0.998))
)
TANH = Elementwise(jnp.tanh, (-1, 1), lambda h: jnp.arctanh(h.clip(-0.99, 0.99)))
RELU = Elementwise(jax.nn.relu, (0, math.inf))
SILU = Elementwise(jax.nn.silu, (-0.28, math.inf))
LINEAR = Elementwise()


def value_range(activation: Activation) -> tuple[float, float]:
    return getattr(activation, "value_range", UNBOUNDED)


def inverse(activation: Activation, h: Array) -> Array:
    return getattr(activation, "inverse", _unchanged)(h)


def threshold(activation: Activation) -> Callable[[Array], Array] | None:
    return getattr(activation, "threshold", None)


def saturates(activation: Activation) -> bool:
    return all(map(math.isfinite, value_range(activation)))


def is_probability(activation: Activation) -> bool:
    return tuple(value_range(activation)) == (0, 1)
