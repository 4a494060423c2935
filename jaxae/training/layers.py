"""Work on many layers at once. Layers of equal shape are stacked and vmapped; none is padded."""

import collections
import operator
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxae import inference
from jaxae.core import models, names
from jaxae.core.models import Autoencoder, Stack
from jaxae.core.objective import Objective
from jaxae.core.seeds import derive, seed_of
from jaxae.data import arrays, networks, settings, tables
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer, jit, on_cpu, tracing
from jaxae.solvers.adam import Adam
from jaxae.training import evaluation, greedy
from jaxae.training.greedy import Layer, LayerLoss
from jaxae.training.history import Callback, History, announce
from jaxae.training.initialisation import InitOptions
from jaxae.training.mapping import map_cases
from jaxae.training.run import Options
from jaxae.training.trainers import AnySolver

DEAD = 1e-3


def map_layers[T](
    fn: Callable[[Autoencoder, Array], T], stack: Autoencoder | Stack, x: ArrayLike
) -> list[T]:
    """`fn(layer, its clean input)` for each layer of a stack, from the bottom up.

    `fn` is traced, as by `jax.jit`.
    """
    inputs = [arrays.floats(tables.checked(x, features=networks.features(stack)).examples.x)]
    layers: Stack = models.as_stack(stack)
    for layer in layers[:-1]:
        inputs.append(inference.encode(layer, inputs[-1]))
    groups = collections.defaultdict(list)
    for depth, layer in enumerate(layers):
        groups[jax.tree.structure(layer), *map(jnp.shape, jax.tree.leaves(layer))].append(depth)
    results: dict[int, T] = {}
    for depths in groups.values():
        group = arrays.owned([(layers[depth], inputs[depth]) for depth in depths])
        results.update(zip(depths, _together(fn, group), strict=True))
    return [results[depth] for depth in range(len(layers))]


@jit({}, static=(0,))
def _together[T](
    fn: Callable[[Autoencoder, Array], T], group: list[tuple[Autoencoder, Data]]
) -> list[T]:
    layers, inputs = arrays.stacked(group)
    results = jax.vmap(fn)(layers, jnp.asarray(inputs))
    return [jax.tree.map(operator.itemgetter(i), results) for i in range(len(group))]


def layer_statistics(layer: Autoencoder, x: ArrayLike) -> dict[str, Array]:
    """A layer's reconstruction error (½‖z − x‖² a row), mean activation, and share of dead units.

    A unit is dead if its activation stays within 0.001 of zero on every row.
    """
    h = inference.encode(layer, x)
    h = h.reshape(-1, h.shape[-1])
    error = evaluation.loss_terms(jax.random.key(0), layer, x)["reconstruction"]
    dead = (h.max(0) < DEAD) & (h.min(0) > -DEAD)
    return {"reconstruction_error": error, "mean_activation": h.mean(), "dead_units": dead.mean()}


class _Case(NamedTuple):
    key: Array
    x: Data
    held_out: Data | None


def _fit_layer(
    case: _Case, shared: tuple[Layer, Data | None], options: Options
) -> tuple[Autoencoder, History]:
    (layer, weight), seed = shared, seed_of(case.key)
    source, held_out = layer.opened(case.x, weight, case.held_out)
    return layer.trained((derive(seed, 0), derive(seed, 1)), source, held_out, options)


def fit_layers(
    key: Array,
    xs: ArrayLike,
    hidden: int,
    objective: LayerLoss = Objective(),
    solver: AnySolver = Adam(),
    *,
    sample_weight: ArrayLike | None = None,
    validation: ArrayLike | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
    **init_options: Unpack[InitOptions],
) -> tuple[Autoencoder, History]:
    """One autoencoder for each of `xs`, [layers, rows, features], compiled once.

    The model and the history have a leading layer axis, and `model[i]` is what `pretrain` gives
    for `xs[i]` and `jax.random.split(key, layers)[i]`. `validation` has the same leading axis;
    `sample_weight` is shared. `output` defaults to `"linear"`, since a network's activations are
    seldom within [0, 1]. On an accelerator the layers are vmapped, and `mesh` spreads them over
    devices. On a CPU, where that gains nothing, or with a `callback`, they train in turn.
    """
    xs = arrays.array(xs, "xs")
    if xs.ndim != 3 or not len(xs):
        raise ValueError(f"xs must be [layers, rows, features], got shape {xs.shape}")
    held_out = None if validation is None else arrays.array(validation, "validation")
    if held_out is not None and (held_out.ndim != 3 or len(held_out) != len(xs)):
        raise ValueError(f"validation must be [{len(xs)}, rows, features], got {held_out.shape}")
    init_options.setdefault(
        "output", names.error(getattr(objective, "error", "squared")).output or "linear"
    )
    (layer,) = greedy.planned(settings.count("hidden", hidden), objective, solver, init_options)
    weight = None if sample_weight is None else arrays.array(sample_weight, "sample_weight")
    cases = _Case(jax.random.split(settings.key(key), len(xs)), xs, held_out)
    each = [
        jax.tree.map(operator.itemgetter(i), cases) for i in range(0 if is_tracer(xs) else len(xs))
    ]
    for i, case in enumerate(each):  # every mistake is reported before any training
        source = layer.opened(case.x, weight, case.held_out, f"xs[{i}]")[0]
        if layer.gaps:
            source.head.sample_with_gaps(1)
    options = Options("xs", patience, callback, progress=False)
    if each and (callback or (mesh is None and on_cpu() and not tracing(cases, layer, weight))):
        runs = [
            _fit_layer(c, (layer, weight), options._replace(stage=f"xs[{i}]"))
            for i, c in enumerate(each)
        ]
        return arrays.stacked(runs)
    cases = cases._replace(x=arrays.floats(xs))
    model, history = map_cases(_fit_layer, cases, (layer, weight), options, mesh)
    announce(history.status, "on xs")
    return model, history
