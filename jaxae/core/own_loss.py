"""A user's loss, with defaults for the rest of what the trainers ask."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import models
from jaxae.core.batch import LEAST_GAIN, Aux, Batch, Scales, TrainingLoss
from jaxae.core.moments import aimed_at
from jaxae.core.pytrees import as_node, static


class OwnLoss(struct.PyTreeNode):
    function: Callable[..., Array | tuple[Array, Aux | dict[str, Array]]]
    pairs: bool = static(False)  # whether it is trained with unlabelled rows

    ignores_padding = False  # it may take a plain mean

    def __call__(self, model: object, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        if self.pairs and batch.unlabelled is None:  # held-out rows play both parts
            batch = batch.replace(unlabelled=batch)
        later = list(inspect.signature(self.function).parameters.values())[2:]
        wanted = [p.name for p in later if p.name == "pooled" or _is_required(p)]
        result = self.function(model, batch, **dict.fromkeys(wanted[:1], pooled))
        value, aux = result if isinstance(result, tuple) else (result, None)
        aux = aux if isinstance(aux, Aux) else Aux(aux or {})
        terms, metrics = (
            {name: _scalar(name, part, batch) for name, part in named.items()}
            for named in (aux.terms, aux.metrics)
        )
        return _scalar("value", value, batch), Aux(terms, metrics, aux.pooled)

    def scales(self, model: object, batch: Batch) -> Scales:
        start = jnp.abs(self(model, batch)[0])
        return Scales(jnp.where(start > 0, start, 1))

    @property
    def finished(self) -> Callable[..., object] | None:
        return getattr(inspect.unwrap(self.function), "finished", None)

    def for_validation(self) -> TrainingLoss:
        other = getattr(inspect.unwrap(self.function), "for_validation", None)
        if other is None:
            return self
        return loss if isinstance(loss := other(), TrainingLoss) else OwnLoss(as_node(loss))

    def beats_a_constant(self, model: object, batch: Batch) -> Array:
        """Known only where the last layer's outputs are shaped as the target: then try its mean."""
        if not isinstance(judge := self.for_validation(), OwnLoss):
            return judge.beats_a_constant(model, batch)
        watched, ran = models.tapped(model)
        ours, layers = judge(watched, batch)[0], models.layers_in(model)
        if not ran:
            return jnp.asarray(True)
        last = list(ran)[-1]
        target = models.as_outputs(batch.target, models.matrix_of(layers, last).shape[1])
        if target is None:
            return jnp.asarray(True)
        aim = aimed_at(layers[last].unit, target.astype(batch.x.dtype))[0]
        layers[last] = layers[last].computed_by(lambda x, w: (x, jnp.zeros_like(w), aim))
        constant = judge(models.with_layers(model, layers), batch)[0]
        # A tie proves nothing: that layer may not bear on the loss.
        return ~(constant < ours - LEAST_GAIN * jnp.abs(ours))


def _is_required(parameter: inspect.Parameter) -> bool:
    named = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    return named and parameter.default is parameter.empty


def _scalar(name: str, value: Array, batch: Batch) -> Array:
    value = jnp.asarray(value, batch.x.dtype)
    if value.shape not in ((), (len(batch.x),)):
        raise ValueError(f"the loss's {name} must be one number, or one a row; got {value.shape}")
    return batch.mean(value) if value.ndim else value
