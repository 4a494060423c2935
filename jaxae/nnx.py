"""Models as trainable Flax NNX modules."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxae import checks, models, rows
from jaxae.models import Classifier, Model

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"this flax.nnx does not import under jax {jax.__version__}; run pip install -U flax, "
        "and if that is the newest, use an older jax"
    ) from error


class Network(nnx.Module):
    """A jaxae model whose weights are `nnx.Param`s."""

    def __init__(self, model: Model | Classifier):
        leaves, self.structure = jax.tree.flatten_with_path(rows.owned(model))
        kinds = [nnx.Variable if path[-1].name == "fill" else nnx.Param for path, _ in leaves]
        variables = [kind(jnp.array(leaf)) for kind, (_, leaf) in zip(kinds, leaves, strict=True)]
        self.weights = nnx.data(variables)

    def to_model(self) -> Model | Classifier:
        """The jaxae model with the current weights."""
        return jax.tree.unflatten(self.structure, [variable[...] for variable in self.weights])

    def encode(self, x: Array) -> Array:
        """The top layer's codes."""
        return models.forward(models.encoders(self.to_model()), rows.owned(x))

    def __call__(self, x: Array) -> Array:
        return models.forward(models.unrolled(self.to_model()), rows.owned(x))


def to_nnx(model: Model | Classifier) -> Network:
    """A trainable module, on its own copy of the weights. Tied weights are one parameter.

    Calling it gives an autoencoder's reconstruction, or a classifier's logits.
    """
    checks.model(model, classifier=None)
    return Network(model)
