"""Models as trainable Flax NNX modules."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core import models
from jaxae.core.models import Model
from jaxae.core.pytrees import learnt
from jaxae.data import arrays, networks

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"this flax.nnx does not import under jax {jax.__version__}; run pip install -U flax, "
        "and if that is the newest, use an older jax"
    ) from error


class Network(nnx.Module):
    """A jaxae model whose weights are `nnx.Param`s."""

    def __init__(self, model: Model):
        leaves, self.structure = jax.tree.flatten_with_path(arrays.owned(model))
        trained = dict(jax.tree.leaves_with_path(learnt(model)))
        kinds = [nnx.Param if path in trained else nnx.Variable for path, _ in leaves]
        variables = [kind(jnp.array(leaf)) for kind, (_, leaf) in zip(kinds, leaves, strict=True)]
        self.weights = nnx.data(variables)

    def to_model(self) -> Model:
        """The jaxae model with the current weights."""
        return jax.tree.unflatten(self.structure, [variable[...] for variable in self.weights])

    def encode(self, x: Array) -> Array:
        """The top layer's codes."""
        return models.encode(self.to_model(), x)

    def __call__(self, x: Array) -> Array:
        return models.output(self.to_model(), x)


def to_nnx(model: Model) -> Network:
    """A trainable module, on its own copy of the weights. Tied weights are one parameter.

    Calling it gives an autoencoder's reconstruction, or a classifier's logits.
    """
    networks.encoders(model, classifier=None)
    return Network(model)
