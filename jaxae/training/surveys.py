"""Running a loss on a sample, to see what each layer of any model is fed."""

import contextlib

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core import models
from jaxae.core.batch import Batch, TrainingLoss
from jaxae.core.seeds import derive
from jaxae.solvers.protocol import Metrics, Survey

# To tell whether the loss changes from step to step: so many steps over the run, on so many rows.
PROBED_STEPS, PROBED_ROWS = 4, 256


def measured(
    objective: TrainingLoss, model: object, batch: Batch, pooled: object = None
) -> tuple[Array, Metrics]:
    value, aux = objective(model, batch, pooled)
    metrics = {**aux.metrics, **aux.terms, "loss": value}
    return value, {name: jnp.asarray(part, value.dtype) for name, part in metrics.items()}


def survey(objective: TrainingLoss, model: object, batch: Batch, steps: Array) -> Survey:
    watched, seen = models.tapped(model)
    scales, inputs = objective.scales(watched, batch), {}
    for i, x in seen.items():
        # A layer that ran under the loss's own vmap or scan left a tracer that is of no use here.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            inputs[i] = jax.lax.stop_gradient(x).reshape(-1, x.shape[-1])

    def varies() -> Array:
        few = jax.tree.map(lambda a: a[:PROBED_ROWS] if jnp.ndim(a) else a, batch)

        def value_at(step: Array, draw: Array) -> Array:
            return objective(model, few.replace(seeds=derive(few.seeds, draw), step=step))[0]

        draws = jnp.arange(PROBED_STEPS)
        values = jax.lax.map(lambda i: value_at(i * (steps - 1) // (PROBED_STEPS - 1), i), draws)
        return (values != values[0]).any()

    shapes = jax.eval_shape(lambda: measured(objective, model, batch)[1])
    metrics = {name: jnp.zeros((), shape.dtype) for name, shape in shapes.items()}
    return Survey(inputs, batch.target, scales, steps, metrics, varies)
