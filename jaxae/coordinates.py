"""The variables that the solvers move. They change the conditioning, never the objective.

Each layer is trained as `(x − centre) (W₀ + U V) + c₀ + u d`, from V = 0 and d = 0. Centring
removes the one large eigenvalue that a non-zero mean gives the curvature, and the units U and u
make a step mean the same on data of any scale. This is where most of the speed comes from.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae import models
from jaxae.models import Dense

WIDEST_WHITENED = 2048  # beyond this a covariance costs more than it saves
# The constants here were searched for on MNIST, Fashion-MNIST, the digits and a table.
RIDGE = 0.6  # added to the covariance of the scaled inputs before whitening


class Centred(Dense):
    """Subtracting before the product also keeps data with a large offset safe in bfloat16."""

    centre: Any = None

    def preactivate(self, x: Array) -> Array:
        return super().preactivate(x - jax.lax.stop_gradient(self.centre))


class Frame(struct.PyTreeNode):
    """One layer's origin and units: U is `inputs` (a diagonal or a matrix) times `outputs`."""

    origin: Centred
    inputs: Array
    outputs: Array
    bias: Array

    def layer(self, offset: Dense) -> Centred:
        w = self.origin.w
        if offset.w is not None:
            v = offset.w * self.outputs
            w += self.inputs @ v if self.inputs.ndim == 2 else self.inputs[:, None] * v
        b = None if offset.b is None else self.origin.b + self.bias * offset.b
        return self.origin.replace(w=w, b=b)


def moments(x: Array) -> tuple[Array, Array]:
    """Each column's mean and spread. Missing entries are left out.

    The spread is the standard deviation, but at least the median one, so that a column that is
    nearly constant, like a corner pixel, does not get huge weights.
    """
    seen = ~jnp.isnan(x)
    count = jnp.maximum(seen.sum(0), 1)
    mean = jnp.where(seen, x, 0).sum(0) / count
    std = jnp.sqrt((jnp.where(seen, x - mean, 0) ** 2).sum(0) / count)
    varies = std > 8 * jnp.finfo(x.dtype).eps * jnp.abs(mean)
    median = jnp.sort(jnp.where(varies, std, jnp.inf))[varies.sum() // 2]
    fallback = jnp.where(mean.any(), jnp.abs(mean).max(), 1)
    return mean, jnp.maximum(std, jnp.where(varies.any(), median, fallback))


def frames(model: Any, x: Array, target: Array | None, activity: Any, whiten: bool) -> list[Frame]:
    """A frame for each unrolled layer, from a sample `x` of the inputs that it trains on.

    `target` is the clean sample, for an autoencoder. Sigmoid codes are centred on `activity`,
    where the KL term will take them, unless that is 0.
    """
    layers, result = models.unrolled(model), []
    # A lone layer of bounded units recovers from large steps; ReLUs die, and deep stacks saturate.
    lone = target is not None and len(layers) == 2 and layers[0].activation in ("sigmoid", "tanh")
    pace = 1 if lone else 0.25 / 2 ** min(max(len(layers) - 6, 0), 3)
    for depth, layer in enumerate(layers):
        centre, spread = moments(x)
        if depth and layers[depth - 1].activation == "sigmoid":
            is_code = depth <= len(models.encoders(model))
            centre = jnp.where(is_code & (activity > 0), activity, centre)
            spread = jnp.maximum(spread, 0.25)  # the codes may have yet to fill their range
        if layer.b is None:  # nothing could absorb the centre
            centre = jnp.zeros_like(centre)
        a, last = layer.preactivate(x), depth == len(layers) - 1
        if layer.activation in ("sigmoid", "tanh") or (last and target is None):
            unit = jnp.ones((), x.dtype)
        else:
            unit = moments(target)[1] if last and target is not None else moments(a)[1].mean()
        inputs, z = 1 / spread, (x - x.mean(0)) / spread
        gain: Any
        if whiten:
            gain = bias = 0.6 if last else 1.0
            if len(centre) <= WIDEST_WHITENED:
                inputs = inputs[:, None] * _whitening(z)
        else:
            gain, bias = pace * jnp.minimum(1, 200 / _coherence(z)), pace * 6
        origin = Centred(layer.w, layer.preactivate(centre), layer.activation, layer.k, centre)
        result.append(Frame(origin, inputs, gain * unit, bias * unit))
        x = layer.activate(a)
    return result


def _coherence(z: Array) -> Array:
    """How far a preactivation can move when each of its weights moves by 1, as in a step of Adam.

    That is √(features × the top eigenvalue of the covariance), here from one power iteration.
    """
    direction = z[:16] @ z.T @ z
    direction /= jnp.linalg.norm(direction, axis=1, keepdims=True) + 1e-30
    return jnp.sqrt(z.shape[1] * ((z @ direction.T) ** 2).mean(0).max())


def _whitening(x: Array) -> Array:
    """A matrix M with M Mᵀ = (Σ + εI)⁻¹."""
    identity = jnp.eye(x.shape[1], dtype=x.dtype)
    factor = jnp.linalg.cholesky(x.T @ x / len(x) + RIDGE * identity)
    return jax.scipy.linalg.solve_triangular(factor.T, identity)


def model_at(frames: list[Frame], offsets: Any) -> Any:
    """The model at `offsets`, which has the model's structure."""
    stored = models.stored(offsets)
    return models.with_layers(offsets, [f.layer(o) for f, o in zip(frames, stored, strict=True)])


def uncentred(model: Any) -> Any:
    """The same function in ordinary layers."""
    layers: Any = models.unrolled(model)
    plain = [
        Dense(c.w, None if c.b is None else c.b - c.centre @ c.w, c.activation, c.k) for c in layers
    ]
    return models.with_layers(model, plain)
