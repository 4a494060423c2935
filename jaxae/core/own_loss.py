"""A user's loss, with defaults for the rest of what the trainers ask."""

import inspect
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core.batch import Aux, Batch, Scales


class OwnLoss(struct.PyTreeNode):
    function: Callable[..., Array | tuple[Array, Aux | dict[str, Array]]]

    ignores_padding = False  # it may take a plain mean

    def __call__(self, model: object, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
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

    def for_validation(self) -> Self:
        return self

    def beats_a_constant(self, model: object, batch: Batch) -> Array:
        return jnp.asarray(True)  # there is no telling what a constant output would score


def _is_required(parameter: inspect.Parameter) -> bool:
    named = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    return named and parameter.default is parameter.empty


def _scalar(name: str, value: Array, batch: Batch) -> Array:
    value = jnp.asarray(value, batch.x.dtype)
    if value.shape not in ((), (len(batch.x),)):
        raise ValueError(f"the loss's {name} must be one number, or one a row; got {value.shape}")
    return batch.mean(value) if value.ndim else value
