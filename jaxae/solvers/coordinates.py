"""The variables that the solvers move. They change the conditioning, never the objective.

Each layer is trained as `(x − centre) (W₀ + U V) + c₀ + u d`, from V = 0 and d = 0. Centring
removes the one large eigenvalue that a non-zero mean gives the curvature, and the units U and u
make a step mean the same on data of any scale. The loss sees only the real model, with W and b.
"""

from typing import Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxae.core import activations, models
from jaxae.core.models import Dense
from jaxae.core.moments import aimed_at, moments
from jaxae.core.pytrees import completed, learnt
from jaxae.solvers.protocol import Survey

T = TypeVar("T")

WIDEST_WHITENED = 2048  # beyond this a covariance costs more than it saves
# These were tuned on MNIST, Fashion-MNIST, the digits and a table.
RIDGE = 0.6  # added to the covariance of the scaled inputs before whitening
WHITENED_OUTPUT_GAIN = 0.6  # the last layer's steps, beside the others'
PACE = 0.25  # of Adam's steps, beside those of a lone bounded layer
BIAS_GAIN = 6.0  # a bias's step, beside a weight's
MOST_COHERENCE = 200.0  # past this, wide or correlated inputs take smaller steps
DAMPED, DAMPING_RIDGE = 24, 0.3  # directions of a lone encoder's inputs; added to their variances
NEAR = 4.0  # units; about what a run of 2,000 steps can cover, at 0.002 a step
CODE_SPREAD = 0.25  # the least assumed of sigmoid codes, which may have yet to fill their range
# An 8-layer stack from a random start collapsed at the usual pace; it halves past 6 layers.
SHALLOW_LAYERS, MOST_HALVINGS = 6, 3


class Chart(Protocol):
    """What a descent asks of its coordinates."""

    def model(self, params: optax.Params) -> object: ...

    def moved(self, params: optax.Params, updates: optax.Updates) -> optax.Params: ...


class Frame(struct.PyTreeNode):
    """One layer's origin and units.

    U is `inputs` (a diagonal or a matrix) times I − D Dᵀ, for any `damping` D, times `outputs`.
    """

    centre: Array
    at_centre: Array  # c₀, the first preactivations there
    inputs: Array
    outputs: Array
    bias: Array
    damping: Array | None = None

    def matrix(self, origin: Array, offset: Array) -> Array:
        v = offset if self.damping is None else offset - self.damping @ (self.damping.T @ offset)
        v *= self.outputs
        return origin + (self.inputs @ v if self.inputs.ndim == 2 else self.inputs[:, None] * v)

    def layer(self, layer: Dense, w: Array, offset: Array) -> Dense:
        """`layer` with its real bias, given the matrix `w` that it uses and the bias's `offset`."""
        at_centre = self.at_centre + self.bias * offset
        real = layer.replace(b=at_centre - jnp.matmul(self.centre, w, precision="highest"))
        # Subtracting before the product keeps data with a large offset safe in bfloat16.
        return real.computed_by(lambda x, w: (x - self.centre, w, at_centre))


class Coordinates(Generic[T], struct.PyTreeNode):  # noqa: UP046 (flax 0.11 needs this order)
    """Maps a solver's `params`, which have the model's structure, to the model.

    Arrays outside the `frames` move in units of `pace`. With no frames at all, `params` are the
    weights themselves.
    """

    origin: T
    frames: dict[int, Frame] | None = None
    pace: float = 1.0

    def start(self) -> T:
        params = learnt(self.origin)
        return params if self.frames is None else jax.tree.map(jnp.zeros_like, params)

    def model(self, params: T) -> T:
        if self.frames is None:
            return completed(params, self.origin)
        moved = jax.tree.map(lambda a, step: a + self.pace * step, learnt(self.origin), params)
        model = completed(moved, self.origin)
        layers, origins, offsets = map(models.layers_in, (model, self.origin, params))
        for i, frame in sorted(self.frames.items()):
            if offsets[i].w is not None:
                layers[i] = layers[i].replace(w=frame.matrix(origins[i].w, offsets[i].w))
            if offsets[i].b is not None:
                layers[i] = frame.layer(layers[i], models.matrix_of(layers, i), offsets[i].b)
        return models.with_layers(model, layers)

    def moved(self, params: T, updates: T) -> T:
        return optax.apply_updates(params, updates)


def centred[T](model: T, survey: Survey, whiten: bool) -> Coordinates[T]:
    """Coordinates for a model, with a frame for each layer whose inputs were seen."""
    stored = models.layers_in(model)
    ran = [stored[i].replace(w=models.matrix_of(stored, i)) for i in survey.inputs]
    target, frames = models.as_outputs(survey.target, ran[-1].w.shape[1]) if ran else None, {}
    # A lone layer of bounded units recovers from large steps; ReLUs die, and deep stacks saturate.
    lone = target is not None and len(ran) == 2 and activations.saturates(ran[0].unit)
    is_tied = any(layer.w is None for layer in stored)
    pace = 1 if lone else PACE / 2 ** min(max(len(ran) - SHALLOW_LAYERS, 0), MOST_HALVINGS)
    for depth, (layer, (i, x)) in enumerate(zip(ran, survey.inputs.items(), strict=True)):
        centre, spread = moments(x)
        below, last = ran[depth - 1], depth == len(ran) - 1
        if depth and activations.is_probability(below.unit) and below.w.shape[1] == x.shape[1]:
            spread = jnp.maximum(spread, CODE_SPREAD)
            for code_mean in survey.scales.code_means[depth - 1 : depth]:
                centre = jnp.where(code_mean > 0, code_mean, centre)
        if layer.b is None:  # nothing could absorb the centre
            centre = jnp.zeros_like(centre)
        unit, bias_unit = _units(layer, x, target, last)
        inputs, z = 1 / spread, (x - x.mean(0)) / spread
        gain: float | Array
        damping = None
        if whiten:
            gain = bias = WHITENED_OUTPUT_GAIN if last else 1.0
            if len(centre) <= WIDEST_WHITENED:
                inputs = inputs[:, None] * _whitening(z)
        else:
            if lone and not depth and not is_tied and len(centre) > DAMPED:
                damping = _damping(z)
                z -= z @ damping @ damping.T
            gain, bias = pace * jnp.minimum(1, MOST_COHERENCE / _coherence(z)), pace * BIAS_GAIN
        at_centre = Dense.preactivate(layer, centre)
        frames[i] = Frame(centre, at_centre, inputs, gain * unit, bias * bias_unit, damping)
    return Coordinates(model, frames, 1.0 if whiten else PACE)


def _units(layer: Dense, x: Array, target: Array | None, last: bool) -> tuple[Array, Array]:
    """How far a layer's preactivations may have to move: from row to row, and all together."""
    if activations.saturates(layer.unit) or (last and target is None):
        return jnp.ones((), x.dtype), jnp.ones((), x.dtype)
    a = Dense.preactivate(layer, x)
    if not last or target is None:
        return (unit := moments(a)[1].mean()), unit
    # A start that was not made for this target may be much wider than it, or far from it.
    aim, reach = aimed_at(layer.unit, target.astype(x.dtype))
    unit = jnp.maximum(reach, a.std(0) / NEAR)
    return unit, jnp.maximum(unit, jnp.abs(a.mean(0) - aim) / NEAR)


def _coherence(z: Array) -> Array:
    """How far a preactivation can move when each of its weights moves by 1, as in a step of Adam.

    That is √(features × the top eigenvalue of the covariance), here from one power iteration.
    """
    direction = z[:16] @ z.T @ z
    direction /= jnp.linalg.norm(direction, axis=1, keepdims=True) + 1e-30
    return jnp.sqrt(z.shape[1] * ((z @ direction.T) ** 2).mean(0).max())


def _damping(z: Array) -> Array:
    """D, for which I − D Dᵀ levels the leading variances of `z`. Levelling all costs too much."""
    basis = jnp.linalg.qr(z.T @ (z @ z[:DAMPED].T).astype(float))[0]
    variances, turn = jnp.linalg.eigh((z @ basis).T @ (z @ basis) / len(z))
    variances = variances.clip(0) + DAMPING_RIDGE
    damping = basis @ turn * jnp.sqrt(1 - jnp.sqrt(variances.min() / variances))
    # In a constant input's row there is only rounding, which Adam would enlarge to whole steps.
    return jnp.where((z != z[0]).any(0)[:, None], damping, 0).astype(z.dtype)


def _whitening(x: Array) -> Array:
    """A matrix M with M Mᵀ = (Σ + εI)⁻¹."""
    identity = jnp.eye(x.shape[1], dtype=x.dtype)
    factor = jnp.linalg.cholesky(x.T @ x / len(x) + RIDGE * identity)
    return jax.scipy.linalg.solve_triangular(factor.T, identity)
