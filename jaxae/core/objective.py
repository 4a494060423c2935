"""What an autoencoder minimises: one objective, of which sparse and denoising are settings."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import activations, models, names, outliers, penalties
from jaxae.core.activations import Activation
from jaxae.core.batch import LEAST_GAIN, Aux, Batch, Scales
from jaxae.core.errors import EntryError, Error
from jaxae.core.models import Dense, Model
from jaxae.core.moments import moments
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.outliers import Usual
from jaxae.core.passes import Pass, through
from jaxae.core.penalties import Penalty
from jaxae.core.pytrees import Scalar, Setting, at_step, hold_as_nodes, is_off

TERMS = ("reconstruction", "weight_decay", "sparsity", "l1", "contraction", "revival", "penalty")


class Objective(struct.PyTreeNode):
    """The built-in loss. Numbers are leaves, so a new value of a term in use compiles nothing.

    Any number may be a schedule: a function of the step, such as `optax.linear_schedule(...)`.
    A weight that is 0 or None is left out of the program, and costs no time.

    - `corruption`, `noise`: the level and kind of input noise; see `corrupt`. With
      `noise="missing"` the data may itself hold NaN, which is left out of the error.
    - `error`: `"squared"`, `"cross_entropy"` for a sigmoid output, or your own `error(z, target)`,
      which gives one value an entry.
    - `emphasis`: the weight of a corrupted entry's error; an untouched entry's is 1.
    - `sparsity`, `sparsity_weight`: ρ and β of the KL term, for sigmoid units.
    - `weight_decay`: λ, on every stored matrix.
    - `l1`: the weight of the codes' L1 norm, each code times the norm of its decoder's row.
    - `contraction`: the weight of the squared Frobenius norm of each encoder's Jacobian.
    - `revival`: the pull on top-k units that no row uses.
    - `penalty`, `penalty_weight`: your own term. `penalty(encoder, inputs, codes)` is called for
      each layer, and returns one value a row, or one number that depends on the weights alone.
    - `usual`: set by the trainers, for a dictionary, so that a few huge rows count as usual ones.
    """

    corruption: Setting = 0.0
    noise: str | Noise | RowNoise = "mask"
    error: str | Error | EntryError = "squared"
    sparsity: Setting = 0.1
    sparsity_weight: Setting = 0.0
    weight_decay: Setting = 0.0
    l1: Setting | None = None
    contraction: Setting | None = None
    emphasis: Setting | None = None
    revival: Setting = 0.3
    penalty: Penalty | None = None
    penalty_weight: Setting = 1.0
    usual: Usual | None = None

    ignores_padding = True

    def __post_init__(self) -> None:
        hold_as_nodes(self)

    def __call__(
        self, model: Model, batch: Batch, pooled: Sequence[Array | None] | None = None
    ) -> tuple[Array, Aux]:
        batch = self.tempered(batch)
        x, entry_weight = self._corrupted(model, batch)
        passes = through(models.unrolled(model), x)
        a, z = passes[-1].a, passes[-1].h
        errors = self._errors(batch, entry_weight, a, z)
        parts, activity = [("reconstruction", batch.mean(errors))], []
        for depth in range(len(models.encoders(model))):
            encoder, reader = passes[depth], passes[depth + 1].layer
            rho_hat = self._activity(batch, encoder, None if pooled is None else pooled[depth])
            activity.append(rho_hat)
            for name, weight, value in self._penalties(batch, encoder, reader, rho_hat, errors):
                parts.append((name, batch.now(weight) * value))
        if not is_off(self.weight_decay):
            decay = penalties.decay(models.layers_in(model))
            parts.append(("weight_decay", batch.now(self.weight_decay) * decay))
        terms = {name: _sum([v for n, v in parts if n == name], z) for name in TERMS}
        return _sum([value for _, value in parts], z), Aux(terms, pooled=activity)

    def tempered(self, batch: Batch) -> Batch:
        if self.usual is None:
            return batch
        return batch.replace(weight=batch.weight * self.usual.weights(batch))

    def clean_errors(self, model: Model, batch: Batch) -> Array:
        """Each row's mean error over its observed entries, without noise."""
        last = through(models.unrolled(model), models.fill_gaps(model, batch.x))[-1]
        return self._errors(batch, batch.observed, last.a, last.h) / batch.observed.sum(1).clip(1)

    def _corrupted(self, model: Model, batch: Batch) -> tuple[Array, Scalar | None]:
        """The encoder's input, and the weight of each entry's error unless all are 1."""
        noise = names.noise(self.noise)
        if is_off(self.corruption) and noise.is_probability and not noise.leaves_gaps:
            return batch.x, None
        x, chosen = noise(batch, batch.now(self.corruption))
        weight = None if self.emphasis is None else jnp.where(chosen, batch.now(self.emphasis), 1)
        if noise.leaves_gaps:
            return models.fill_gaps(model, x), batch.observed * (1 if weight is None else weight)
        return x, weight

    def _errors(self, batch: Batch, entry_weight: Scalar | None, a: Array, z: Array) -> Array:
        """One for each row."""
        target = batch.target.astype(z.dtype)
        if names.noise(self.noise).leaves_gaps:
            target = jnp.nan_to_num(target)
        errors = names.error(self.error)(a, z, target)
        return (errors if entry_weight is None else entry_weight * errors).sum(-1)

    def _activity(self, batch: Batch, encoder: Pass, pooled: Array | None) -> Array | None:
        """ρ̂ where the KL term needs it, and for top-k units how often each is on."""
        if encoder.kept is not None:
            return penalties.usage(batch, encoder.kept, encoder.h.shape[1], pooled)
        if activations.is_probability(encoder.layer.unit) and not is_off(self.sparsity_weight):
            return batch.pooled_mean(encoder.h, pooled)
        return None

    def _penalties(
        self, batch: Batch, at: Pass, reader: Dense, rho_hat: Array | None, errors: Array
    ) -> Iterator[tuple[str, Setting, Array]]:
        """The name, weight and value of each term on one encoder."""
        encoder, x, a, h, kept = at
        if rho_hat is not None and kept is not None:
            b, bar = encoder.operands(x)[2], kept.rectified().values.min(1)
            gap = penalties.revival(batch, a, b, kept.values, bar, rho_hat, errors)
            yield "revival", self.revival, gap
        elif rho_hat is not None:
            rho = batch.now(self.sparsity)
            yield "sparsity", self.sparsity_weight, penalties.kl(batch, rho, rho_hat, h)
        if self.l1 is not None:
            yield "l1", self.l1, penalties.l1(batch, h, reader)
        if self.contraction is not None:
            yield "contraction", self.contraction, penalties.contraction(batch, encoder, a)
        if self.penalty is not None:
            yield "penalty", self.penalty_weight, penalties.own(batch, self.penalty, encoder, x, h)

    def for_output(self, activation: str | Activation) -> Self:
        """This objective for an upper layer: squared error, if ours needs another decoder."""
        suits = names.error(self.error).output in (None, names.activation(activation))
        return self if suits else self.replace(error="squared")

    def for_validation(self) -> Self:
        return self

    def prepared(self, model: Model, sample: Batch) -> Self:
        return self.replace(usual=outliers.usual(sample)) if models.is_dictionary(model) else self

    def code_mean(self, step: int | Array) -> Scalar:
        """The mean activation that the KL term asks for, or 0 without it."""
        if self.sparsity_weight is None:
            return 0.0
        return at_step(self.sparsity, step) * (at_step(self.sparsity_weight, step) > 0)

    def scales(self, model: Model, batch: Batch) -> Scales:
        z = models.output(model, self._corrupted(model, batch)[0])
        # The error of missing each column by its spread; for cross-entropy, of a coin's toss.
        error, (mean, spread) = names.error(self.error), moments(batch.target.astype(z.dtype))
        if self.usual is not None:
            mean, radius = self.usual.of_target.centre, self.usual.of_target.radius
            spread = jnp.where(radius > 0, radius, spread.max()) / len(mean) ** 0.5
        miss = jnp.abs(error(0 * mean, mean + spread, mean).sum())
        baseline = jnp.where((miss > 0) & (miss < math.inf), miss, 1)
        return Scales(baseline, (self.code_mean(batch.step),) * len(models.encoders(model)))

    def beats_a_constant(self, model: Model, batch: Batch) -> Array:
        batch = self.tempered(batch)
        x, entry_weight = self._corrupted(model, batch)
        output, _, a, z, _ = through(models.unrolled(model), x)[-1]
        target = batch.target.astype(z.dtype)

        def error_of(z: Array) -> Array:
            z = jnp.broadcast_to(jnp.nan_to_num(z), target.shape)
            a = activations.inverse(output.unit, z)
            return batch.mean(self._errors(batch, entry_weight, a, z))

        # The targets' mean is the best constant for our errors; for others, ours may be nearer.
        constant = jnp.fmin(error_of(jnp.nanmean(target, 0)), error_of(z.mean(0)))
        to_learn = jnp.fmax(constant - error_of(target), 0)
        gain = constant - batch.mean(self._errors(batch, entry_weight, a, z))
        varies = (jnp.nanmax(target, 0) > jnp.nanmin(target, 0)).any()
        return (gain > LEAST_GAIN * to_learn) | ~varies


def _sum(values: list[Array], like: Array) -> Array:
    return functools.reduce(operator.add, values) if values else like.dtype.type(0)
