"""Activations. Any function of an array is one; so is a pytree, whose arrays are then learnt."""

import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import selection, sparse
from jaxae.core.pytrees import static

UNBOUNDED = (-math.inf, math.inf)


class Activation(Protocol):
    """Maps preactivations [..., units] to outputs of the same shape.

    It may also have a `value_range` and an `inverse`, as `Elementwise` does, and if it is ReLU on
    a few of a row's units and zero on the rest, a `select`, as `TopK` does.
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
    """ReLU of the `k` largest entries of each row, and zero elsewhere. A tie goes to the first."""

    k: int = static(1)

    def select(self, a: Array) -> Array:
        """The units that each row keeps in training, [rows, k], from the largest down."""
        return selection.largest(a, self.k)

    def __call__(self, a: Array) -> Array:
        return sparse.top(a, self.k).rectified().dense(a.shape[-1])


class JumpReLU(struct.PyTreeNode):
    """ReLU of the entries above their unit's `threshold`, and zero elsewhere."""

    threshold: Array

    def __call__(self, a: Array) -> Array:
        return jnp.where(a <= jax.nn.relu(self.threshold), 0, a)


# The inverses stop short of saturation, where a unit would start without a gradient.
SIGMOID = Elementwise(
    jax.nn.sigmoid, (0, 1), lambda h: jax.scipy.special.logit(h.clip(0.002, 0.998))
)
TANH = Elementwise(jnp.tanh, (-1, 1), lambda h: jnp.arctanh(h.clip(-0.99, 0.99)))
HARD_TANH = Elementwise(jax.nn.hard_tanh, (-1, 1))
RELU = Elementwise(jax.nn.relu, (0, math.inf))
SILU = Elementwise(jax.nn.silu, (-0.28, math.inf))
LINEAR = Elementwise()


def value_range(activation: Activation) -> tuple[float, float]:
    return getattr(activation, "value_range", UNBOUNDED)


def inverse(activation: Activation, h: Array) -> Array:
    return getattr(activation, "inverse", _unchanged)(h)


def selector(activation: Activation) -> Callable[[Array], Array] | None:
    return getattr(activation, "select", None)


def is_sparse(activation: Activation) -> bool:
    """Whether it leaves few units on, without the help of a penalty."""
    return isinstance(activation, JumpReLU) or selector(activation) is not None


def saturates(activation: Activation) -> bool:
    return all(map(math.isfinite, value_range(activation)))


def is_probability(activation: Activation) -> bool:
    return tuple(value_range(activation)) == (0, 1)
