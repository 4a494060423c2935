"""The loss, and a solver's step, on all the rows at once. They are exact, yet work in chunks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core.batch import Batch
from jaxae.core.pytrees import completed, learnt
from jaxae.data import averages
from jaxae.data.arrays import Data
from jaxae.data.compilation import HOT, jit
from jaxae.data.examples import Examples
from jaxae.data.protocols import Reader
from jaxae.solvers.protocol import Metrics
from jaxae.training.step import Context, State, as_row, updated
from jaxae.training.surveys import measured


class _Query(NamedTuple):
    context: Context
    model: object
    step: int | Array
    pooled: object = None

    def batch(self, chunk: Examples) -> Batch:
        return self.context.batch(chunk, self.model, self.step)


def _pooled(query: _Query, chunk: Examples) -> object:
    with query.context.precisely():
        return query.context.objective(query.model, query.batch(chunk))[1].pooled


def _metrics(query: _Query, chunk: Examples) -> Metrics:
    with query.context.precisely():
        return measured(query.context.objective, query.model, query.batch(chunk), query.pooled)[1]


def _gradient(query: _Query, chunk: Examples) -> tuple[object, Metrics]:
    def loss(params: object) -> tuple[Array, Metrics]:
        metrics = _metrics(query._replace(model=completed(params, query.model)), chunk)
        return metrics["loss"], metrics

    with query.context.precisely():
        return jax.grad(loss, has_aux=True)(learnt(query.model))


def _with_pooled(query: _Query, reader: Reader) -> _Query:
    if averages.only_chunk(reader) is not None:
        return query
    return query._replace(pooled=averages.mean(_pooled, query, reader))


def metrics(context: Context, model: object, step: int | Array, reader: Reader) -> Metrics:
    return averages.mean(_metrics, _with_pooled(_Query(context, model, step), reader), reader)


def step[T](state: State[T], reader: Reader) -> tuple[State[T], Data]:
    """The next state, and its metrics as a row."""
    if (chunk := averages.only_chunk(reader)) is not None:
        return _step_at_once(state, chunk)
    query = _with_pooled(_Query(state.context, _trial(state), state.step), reader)
    return _update(state, *averages.mean(_gradient, query, reader))


@jit(HOT, donated=(0,))
def _step_at_once[T](state: State[T], examples: Examples) -> tuple[State[T], Array]:
    context = state.context
    state, metrics = updated(
        state,
        lambda model: measured(
            context.objective, model, context.batch(examples, model, state.step)
        ),
    )
    return state, as_row(metrics)


@jit({})
def _trial[T](state: State[T]) -> object:
    with state.context.precisely():
        return state.solver.trial(state.variables)


@jit(HOT, donated=(0,))
def _update[T](state: State[T], gradient: object, metrics: Metrics) -> tuple[State[T], Array]:
    """Hands the solver a function whose value and gradient, at its trial, are those just found."""

    @jax.custom_vjp
    def known(params: object, value: Array, gradient: object) -> Array:
        return value

    known.defvjp(
        lambda _, value, gradient: (value, gradient),
        lambda gradient, seed: (
            jax.tree.map(lambda g: jnp.asarray(seed * g, g.dtype), gradient),
            None,
            None,
        ),
    )
    state, reported = updated(
        state, lambda model: (known(learnt(model), metrics["loss"], gradient), metrics)
    )
    return state, as_row(reported)
