"""Adam for a dictionary, whose latents are directions that each see only a few rows.

A latent's encoder and decoder weights each move as one vector, by a step of a set angle, however
seldom it fires. The encoder is trained on partly whitened inputs, and each row of the decoder is
put back to its first norm after a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxae.core import models, outliers
from jaxae.core.models import Dense
from jaxae.core.moments import row_norms, whitenings, with_norms
from jaxae.core.pytrees import completed, learnt
from jaxae.solvers.adam import Adam, Descent
from jaxae.solvers.coordinates import Coordinates
from jaxae.solvers.optax import Optax
from jaxae.solvers.protocol import Plan, Solver, Survey

SAMPLE_ROWS = 4096  # for a covariance
# These were tuned on two layers of distilgpt2. The gains multiply Adam's rate.
DECODER_GAIN, ENCODER_GAIN = 10.8, 6.5
ENCODER_BIAS_GAIN, DECODER_BIAS_GAIN = 0.5, 0.1
THRESHOLD_GAIN = 0.05  # or the thresholds outrun revival
ENCODER_FOLLOWS, DECODER_FOLLOWS = 0.5, 0.3  # each takes this much of the other's step too
MOMENTUM, SECOND_MOMENTUM = 0.6, 0.9
USUAL_STEPS, SLOWING = 300, 0.25  # a longer run's rate falls with this power of its length


class Latents(NamedTuple):
    """What is moved of one dictionary. Each matrix has a row for each latent."""

    encoder: Array
    encoder_bias: Array
    activation: object
    decoder: Array
    decoder_bias: Array


class Frame(struct.PyTreeNode):
    """Preactivations are `(x − centre) whitening encoderᵀ + unit encoder_bias`."""

    centre: Array
    whitening: Array
    unit: Array  # of a code
    norms: Array  # of the decoder's rows
    alignment: Array  # the mean cosine of a latent's two rows; near 0 for a transcoder
    offset: Array  # the decoder's first bias

    def layers(self, encoder: Dense, decoder: Dense, params: Latents) -> tuple[Dense, Dense]:
        def whitened(x: Array) -> Array:
            return x @ self.whitening if self.whitening.ndim else x * self.whitening

        rows, bias = params.encoder, self.unit * params.encoder_bias
        learned = jax.tree.map(lambda a: self.unit * a, params.activation)
        encoder = encoder.replace(
            w=whitened(rows).T,
            b=bias - jnp.matmul(rows, whitened(self.centre), precision="highest"),
            activation=completed(learned, encoder.activation),
        )
        offset = self.offset + self.unit * self.norms.mean() * params.decoder_bias
        return (
            encoder.computed_by(lambda x, _: (whitened(x - self.centre), rows.T, bias)),
            decoder.replace(w=params.decoder, b=offset),
        )

    def moved(self, params: Latents, step: Latents) -> Latents:
        """An autoencoder's two rows point much the same way, so each learns from both errors."""
        up, down = ENCODER_GAIN * step.encoder, DECODER_GAIN * step.decoder
        if up.shape == down.shape:
            up, down = (
                up + self.alignment * ENCODER_FOLLOWS * down,
                down + self.alignment * DECODER_FOLLOWS * DECODER_GAIN * step.encoder,
            )
        return Latents(
            params.encoder + up,
            params.encoder_bias + ENCODER_BIAS_GAIN * step.encoder_bias,
            jax.tree.map(lambda a, d: a + THRESHOLD_GAIN * d, params.activation, step.activation),
            with_norms(params.decoder + self.norms * down, self.norms),
            params.decoder_bias + DECODER_BIAS_GAIN * step.decoder_bias / len(self.offset) ** 0.5,
        )


def _framed(encoder: Dense, decoder: Dense, x: Array | None) -> tuple[Frame, Latents]:
    """For a sample `x` of the encoder's inputs, if any was seen."""
    x = jnp.zeros_like(encoder.w[:, :2].T) if x is None else x
    ball = outliers.ball(x)
    centred = ball.shrunk(x)
    whitening, colouring = whitenings(centred, (0.25, -0.25))
    rows = jnp.dot(encoder.w.T, colouring)
    length = row_norms(rows).mean()
    length = jnp.where(length > 0, length, 1)
    unit = length * jnp.sqrt((jnp.dot(centred, whitening) ** 2).sum(1).mean())
    unit, norms = jnp.where(unit > 0, unit, length), row_norms(decoder.w)
    norms = jnp.where(norms > 0, norms, 1)
    alignment = jnp.zeros_like(unit)
    if rows.shape == decoder.w.shape:
        alignment = (with_norms(rows, 1 / norms) * decoder.w).sum(1).mean().clip(0)
    params = Latents(
        rows / length,
        Dense.preactivate(encoder, ball.centre) / unit,
        jax.tree.map(lambda a: a / unit, learnt(encoder.activation)),
        decoder.w,
        jnp.zeros_like(decoder.b),
    )
    return Frame(ball.centre, length * whitening, unit, norms, alignment, decoder.b), params


class Frames(struct.PyTreeNode):
    """Coordinates for each dictionary in a model, of which `outline` lacks only the matrices."""

    outline: object
    frames: list[Frame]

    def model(self, params: list[Latents]) -> object:
        layers = models.layers_in(self.outline)
        pairs = map(Frame.layers, self.frames, layers[::2], layers[1::2], params)
        return models.with_layers(self.outline, [layer for pair in pairs for layer in pair])

    def moved(self, params: list[Latents], updates: list[Latents]) -> list[Latents]:
        return list(map(Frame.moved, self.frames, params, updates))


def _scale_by_rows() -> optax.GradientTransformation:
    """Adam's scaling, with one second moment for each row of a matrix."""

    def size(g: Array) -> Array:
        return (g * g).sum(1, keepdims=True) if g.ndim == 2 else g * g

    def init(params: optax.Params) -> optax.ScaleByAdamState:
        zeros = jax.tree.map(jnp.zeros_like, params)
        return optax.ScaleByAdamState(jnp.int32(0), zeros, jax.tree.map(size, zeros))

    def update(
        gradient: optax.Updates, state: optax.ScaleByAdamState, _: object = None
    ) -> tuple[optax.Updates, optax.ScaleByAdamState]:
        count, moment = state.count + 1, optax.tree.update_moment
        mu = moment(gradient, state.mu, MOMENTUM, 1)
        nu = moment(jax.tree.map(size, gradient), state.nu, SECOND_MOMENTUM, 1)
        unbias = jnp.sqrt(1 - SECOND_MOMENTUM**count) / (1 - MOMENTUM**count)
        updates = jax.tree.map(
            lambda m, v: m * (unbias / (jnp.sqrt(v) + 1e-12)).astype(m.dtype), mu, nu
        )
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(init, update)


class DictionaryAdam(Adam):
    def plan(self, rows: int | None, weights: int) -> Plan:
        return super().plan(rows, weights)._replace(sample_rows=SAMPLE_ROWS)

    def transformation(self, steps: Array) -> optax.GradientTransformationExtraArgs:
        pace = jnp.minimum(USUAL_STEPS / steps, 1) ** SLOWING
        rate = self.schedule(steps)
        return optax.chain(_scale_by_rows(), optax.scale_by_learning_rate(lambda t: pace * rate(t)))

    def init(self, model: object, survey: Survey) -> Descent:
        layers = models.layers_in(model)
        inputs = map(survey.inputs.get, range(0, len(layers), 2))
        frames, params = map(
            list, zip(*map(_framed, layers[::2], layers[1::2], inputs), strict=True)
        )
        outline = models.with_layers(model, [layer.replace(w=None) for layer in layers])
        optimizer = self.transformation(survey.steps).init(params)
        unit = 1 / survey.scales.baseline
        return Descent(params, optimizer, Frames(outline, frames), unit, survey.steps)


class Projected(Coordinates[object]):
    """The weights themselves, with each row of each decoder kept at its first norm."""

    def moved(self, params: object, updates: object) -> object:
        layers, first = models.layers_in(optax.apply_updates(params, updates)), self.origin
        for i, decoder in list(enumerate(models.layers_in(first)))[1::2]:
            layers[i] = layers[i].replace(w=with_norms(layers[i].w, row_norms(decoder.w)))
        return models.with_layers(params, layers)


class DictionaryOptax(Optax):
    def init(self, model: object, survey: Survey) -> Descent:
        return super().init(model, survey)._replace(coordinates=Projected(model))


def suited(solver: Solver, model: object) -> Solver:
    """Our minibatch solvers have a form for dictionaries. Any other is left as it is."""
    forms: dict[type, type[Adam]] = {Adam: DictionaryAdam, Optax: DictionaryOptax}
    form = forms.get(type(solver))
    return form(**vars(solver)) if form and models.is_dictionary(model) else solver
