"""A loss over all the rows of any data: checked, and in chunks."""

import jax.numpy as jnp
from jax import Array

from jaxae.core.batch import Loss
from jaxae.core.objective import Objective
from jaxae.core.pytrees import schedules
from jaxae.core.seeds import seed_of
from jaxae.data import chunks, provenance, settings
from jaxae.data.arrays import owned
from jaxae.data.compilation import marked, tracing
from jaxae.data.examples import Layout
from jaxae.data.sources import Rows
from jaxae.solvers.protocol import Metrics
from jaxae.training import objectives, starting, whole
from jaxae.training.step import Context


def _metrics[T](
    key: Array,
    model: T,
    x: Rows,
    objective: Objective | Loss[T],
    target: Rows | None,
    sample_weight: Rows | None,
    step: int | Array | None,
) -> Metrics:
    seed, (loss, needs) = seed_of(settings.key(key)), objectives.for_model(objective, model)
    if step is None and (scheduled := schedules(loss)):
        raise ValueError(
            f"{min(scheduled)} is a schedule; say at which step to read it, with step="
        )
    source = needs.opened(x, target, sample_weight).repeatable()
    provenance.check_names(model, source.head.names)
    head, model = source.head, marked(owned(model), source.head.value_range, loss)
    context = Context(owned(loss), seed, head.value_range, 0.0, 1.0, None, "highest")  # type: ignore[arg-type]
    context = starting.with_code(context, model, head)
    traced = tracing(context, model, source, step)
    reader = source.reader(Layout(chunks.widest(model), loss.ignores_padding, traced))
    return whole.metrics(context, model, 0 if step is None else step, reader)


def loss_terms[T](
    key: Array,
    model: T,
    x: Rows,
    objective: Objective | Loss[T] = Objective(),
    *,
    target: Rows | None = None,
    sample_weight: Rows | None = None,
    step: int | Array | None = None,
) -> dict[str, Array]:
    """Each weighted term of `loss`, and any metric of your own loss, by name."""
    metrics = _metrics(key, model, x, objective, target, sample_weight, step)
    return {name: value for name, value in metrics.items() if name != "loss"}


def loss[T](
    key: Array,
    model: T,
    x: Rows,
    objective: Objective | Loss[T] = Objective(),
    *,
    target: Rows | None = None,
    sample_weight: Rows | None = None,
    step: int | Array | None = None,
) -> Array:
    """The objective over all rows of `x`, under the noise of `corrupt(key, x, ...)`.

    `target` and `sample_weight` are as in `fit`. An objective with a schedule needs a `step`.
    """
    return jnp.asarray(_metrics(key, model, x, objective, target, sample_weight, step)["loss"])
