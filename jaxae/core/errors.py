"""Errors: how far each entry of an output is from its target."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.tree_util import Partial

from jaxae.core.activations import SIGMOID, Activation

type EntryError = Callable[[Array, Array], Array]  # (z, target) -> one value an entry


class Error(struct.PyTreeNode):
    """`function(z, target)` gives one value an entry.

    If it has an `output` activation built in, it needs a decoder with that one, and z is the
    decoder's preactivation.
    """

    function: EntryError
    output: Activation | None = None

    def __call__(self, a: Array, z: Array, target: Array) -> Array:
        errors = self.function(z if self.output is None else a, target)
        if jnp.shape(errors) != target.shape:
            raise ValueError(
                f"error must return one value an entry, shape {target.shape}; "
                f"got {jnp.shape(errors)}, so take no sum or mean"
            )
        return errors


@jax.custom_jvp
def _softplus(a: Array) -> Array:
    """log(1 + eᵃ). The guards in `jax.nn.softplus` cost a tenth of a step on a CPU."""
    return jnp.maximum(a, 0) - jnp.log(jax.nn.sigmoid(jnp.abs(a)))


_softplus.defjvps(lambda tangent, _, a: tangent * jax.nn.sigmoid(a))

SQUARED = Error(Partial(lambda z, x: (z - x) ** 2 / 2))
# −x log z − (1 − x) log(1 − z), for z = sigmoid(a)
CROSS_ENTROPY = Error(Partial(lambda a, x: _softplus(a) - a * x), SIGMOID)
