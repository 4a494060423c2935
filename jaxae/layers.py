"""Work on many layers at once. Layers of equal shape are stacked and vmapped; none is padded."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxae import checks, inference, initialisation, models, objectives, rows, tasks
from jaxae.adam import Adam
from jaxae.cases import map_cases
from jaxae.compilation import jit
from jaxae.history import History, announce
from jaxae.models import Autoencoder, Model
from jaxae.objectives import Objective
from jaxae.tasks import Solver
from jaxae.training import pretrain


def map_layers(fn: Callable[[Autoencoder, Array], Any], stack: Model, x: Any) -> list[Any]:
    """`fn(layer, its clean input)` for each layer of a stack, from the bottom up.

    `fn` is traced, as by `jax.jit`.
    """
    checks.model(stack)
    layers = models.as_stack(stack)
    inputs = [rows.floats(rows.checked(x, len(layers[0].encoder.w))[0])]
    for layer in layers[:-1]:
        inputs.append(inference.encode(layer, inputs[-1]))
    groups = collections.defaultdict(list)
    for depth, layer in enumerate(layers):
        groups[jax.tree.structure(layer), layer.encoder.w.shape].append(depth)
    results: dict[int, Any] = {}
    for depths in groups.values():
        group = rows.owned([(layers[depth], inputs[depth]) for depth in depths])
        results.update(zip(depths, _together(fn, group), strict=True))
    return [results[depth] for depth in range(len(layers))]


@jit({}, static_argnums=0)
def _together(fn: Callable, group: list[Any]) -> list[Any]:
    results = jax.vmap(fn)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *group))
    return [jax.tree.map(operator.itemgetter(i), results) for i in range(len(group))]


def layer_statistics(layer: Autoencoder, x: Any) -> dict[str, Array]:
    """A layer's reconstruction error (½‖z − x‖² a row), mean activation, and share of dead units.

    A unit is dead if its activation stays within 0.001 of zero on every row.
    """
    h = inference.encode(layer, x)
    error = inference.loss_terms(jax.random.key(0), layer, x)["reconstruction"]
    dead = (h.max(0) < 1e-3) & (h.min(0) > -1e-3)
    return {"reconstruction_error": error, "mean_activation": h.mean(), "dead_units": dead.mean()}


def _fit_layer(case: Any, settings: Any, options: Any) -> tuple[Autoencoder, History]:
    (key, x), (hidden, init_options) = case, options
    objective, solver, sparsity = settings
    stack, histories = pretrain(
        key, x, hidden, objective, solver, sparsity=sparsity, **dict(init_options)
    )
    return stack[0], histories[0]


def fit_layers(
    key: Array,
    xs: Any,
    hidden: int,
    objective: Objective = Objective(),
    solver: Solver = Adam(),
    *,
    mesh: Any = None,
    **init_options: Any,
) -> tuple[Autoencoder, History]:
    """One autoencoder for each of `xs`, [layers, rows, features], in one compiled call.

    The model and the history have a leading layer axis, and `model[i]` is what `pretrain` gives
    for `xs[i]` and `jax.random.split(key, layers)[i]`. `mesh` spreads the layers over devices.
    `output` defaults to `"linear"`, since a network's activations are seldom within [0, 1].
    """
    xs, solver = checks.array(xs, "xs"), tasks.checked_solver(solver)
    if xs.ndim != 3 or not len(xs):
        raise ValueError(f"xs must be [layers, rows, features], got shape {xs.shape}")
    if getattr(objective, "error", None) != "cross_entropy":
        init_options.setdefault("output", "linear")
    sparsity = init_options.pop("sparsity", None)
    (shape,) = initialisation.shapes(checks.count("hidden", hidden), **init_options)
    objective = objectives.checked(objective, [shape.activation], shape.output)
    for i in range(0 if checks.is_tracer(xs) else len(xs)):
        ends = rows.checked(xs[i], name=f"xs[{i}]", gaps=objective.noise == "missing")[1]
        checks.output_range(ends, shape.output)
        if objective.noise == "missing":
            rows.column_means(xs[i])
        if shape.tied:
            checks.tied_scale(rows.sample(xs[i], 1024), ends, shape.activation, shape.output)
    cases = jax.random.split(checks.key(key), len(xs)), rows.floats(xs)
    options = hidden, tuple(sorted(init_options.items()))
    model, history = map_cases(_fit_layer, cases, (objective, solver, sparsity), options, mesh)
    announce(history.status, "on xs")
    return model, history
