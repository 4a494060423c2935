"""Turning a model, its loss and its data into a problem for a solver, and running it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxae import coordinates, loop, models, noise, objectives, rows, supervision
from jaxae.adam import Adam, Optax, is_optimizer
from jaxae.batches import Batch, Table, auto_mesh, replicated, with_auto_axes
from jaxae.checkpoints import Checkpoint, program
from jaxae.compilation import ONCE, jit, tracing
from jaxae.history import History, Status, announce
from jaxae.initialisation import SAMPLE_ROWS
from jaxae.lbfgs import LBFGS
from jaxae.objectives import Objective
from jaxae.problem import Problem
from jaxae.supervision import Supervision

Solver: TypeAlias = Adam | LBFGS | optax.GradientTransformation


class Options(NamedTuple):
    """How a stage runs, as opposed to what it computes."""

    stage: str
    mesh: Any
    checkpoint: Any
    progress: bool | None


def checked_solver(solver: Any) -> Adam | LBFGS:
    if is_optimizer(solver):
        solver = Optax(optimizer=solver)
    if not isinstance(solver, Adam | LBFGS):
        raise ValueError(f"solver must be Adam(), LBFGS() or an optax optimizer, got {solver!r}")
    return solver.checked()


def _reconstruction_loss(model: Any, settings: Any, batches: list[Batch], pooled: Any) -> Any:
    dials, ends, fill = settings
    terms, activity = objectives.terms(_with_fill(model, fill), dials, ends, batches[0], pooled)
    return sum(terms.values()), activity


def _classification_loss(model: Any, settings: Any, batches: list[Batch], pooled: Any) -> Any:
    return supervision.loss(model, *settings[:2], *batches), None


def _with_fill(model: Any, fill: Array | None) -> Any:
    if isinstance(model, models.Classifier):
        return model
    if isinstance(model, models.Autoencoder):
        return model.replace(fill=fill)
    return (model[0].replace(fill=fill), *(layer.replace(fill=None) for layer in model[1:]))


def _own_weights(frames: None, params: Any) -> Any:
    return params


@jit(ONCE)
def _set_up(
    model: Any, dials: Any, ends: Any, solver: Any, x: Array, seed: Array, fill: Any
) -> Any:
    """The problem and the solver's first state, from a sample `x` of the rows."""
    dtype = models.stored(model)[0].w.dtype
    x = x.astype(dtype)
    seeds = noise.derive(seed, jnp.arange(len(x)))
    inputs, _ = noise.corrupted(seeds, x, dials.corruption, dials.noise, ends)
    noisy = jnp.asarray(dials.corruption > 0)
    loss: Callable
    activity: Any
    if isinstance(dials, Objective):
        mean, spread = coordinates.moments(x)
        if dials.noise == "missing":
            fill = fill.astype(dtype)
            inputs = models.fill_gaps(_with_fill(model, fill), inputs)
        loss, target = _reconstruction_loss, x
        baseline = (spread**2).sum() / 2 if dials.error == "squared" else len(mean) * np.log(2)
        activity = jnp.where(dials.sparsity_weight > 0, dials.sparsity, 0)
        statistics = [jnp.zeros_like(encoder.b) for encoder in models.encoders(model)]
    else:
        loss, target, activity, statistics = _classification_loss, None, 0, None
        baseline = np.log(model.head.w.shape[1] + 1)
        noisy |= (dials.dropout > 0) | (dials.radius is not None)
    params, frames = _with_fill(model, None), None
    build: Callable = _own_weights
    if solver.coordinates != "plain":
        whiten = solver.coordinates == "whitened"
        frames = coordinates.frames(model, inputs, target, activity, whiten)
        params, build = jax.tree.map(jnp.zeros_like, params), coordinates.model_at
    settings, baseline = (dials, ends, fill), jnp.asarray(baseline, dtype)
    problem = Problem(settings, frames, baseline, noisy, statistics, loss, build)
    return problem, solver.start(params)


@jit(ONCE)
def _finish(problem: Problem, params: Any, status: Any, sample: Any, seed: Array) -> Any:
    """The trained model, all NaN if it diverged, and the final status."""
    model = problem.model(params)
    model = model if problem.frames is None else coordinates.uncentred(model)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]).all()
    diverged = ~finite | (status == Status.DIVERGED)
    learnt = _beats_the_mean(model, *problem.settings, sample, seed)
    status = jnp.select([diverged, ~learnt], [Status.DIVERGED, Status.LEARNT_NOTHING], status)
    model = jax.tree.map(lambda leaf: jnp.where(status == Status.DIVERGED, jnp.nan, leaf), model)
    return _with_fill(model, problem.settings[2]), status


def _beats_the_mean(model: Any, dials: Any, ends: Any, fill: Any, sample: Any, seed: Array) -> Any:
    x = sample[0]
    if isinstance(dials, Objective):
        seeds = noise.derive(seed, jnp.arange(len(x)))
        inputs, _ = noise.corrupted(seeds, x, dials.corruption, dials.noise, ends)
        z = models.forward(
            models.unrolled(model), models.fill_gaps(_with_fill(model, fill), inputs)
        )
        ours, mean = (jnp.nansum((guess - x) ** 2) for guess in (z, jnp.nanmean(x, 0)))
        return (ours < 0.998 * mean) | (jnp.nanmax(x, 0) == jnp.nanmin(x, 0)).all()
    hot = (sample[1][:, None] == jnp.arange(model.head.w.shape[1])).astype(x.dtype)
    targets = optax.smooth_labels(hot, dials.label_smoothing)
    ours = optax.softmax_cross_entropy(models.forward(models.unrolled(model), x), targets).mean()
    return (ours < 0.998 * jax.scipy.special.entr(targets.mean(0)).sum()) | (hot.mean(0).max() == 1)


def _held_out_loss(args: Any, batch: Batch) -> Array:
    """The plain negative log-likelihood, without noise or penalties."""
    problem, params = args
    return supervision.loss(problem.model(params), Supervision(), None, batch)


def train(
    seed: Array,
    model: Any,
    dials: Objective | Supervision,
    ends: Any,
    solver: Adam | LBFGS,
    data: list[tuple[Any, ...]],
    options: Options,
    validation: tuple[Any, Any] | None = None,
    patience: int = 0,
) -> tuple[Any, History]:
    """Trains on checked `data`: the columns of one table, or also those of unlabelled rows."""
    fill = rows.column_means(data[0][0]) if dials.noise == "missing" else None
    arrays = seed, rows.owned(model), dials, ends, solver, data, validation, fill
    if tracing(arrays):
        run = functools.partial(_train, options, patience, True)
        model, history = with_auto_axes(run, *rows.owned(arrays))
    else:
        model, history = _train(options, patience, False, *arrays)
    announce(history.status, f"({options.stage})")
    return model, history


def _train(options: Options, patience: int, traced: bool, *arrays: Any) -> tuple[Any, History]:
    seed, model, dials, ends, solver, data, validation, fill = arrays
    x, mesh = data[0][0], auto_mesh(options.mesh)
    table = functools.partial(Table, width=models.widest(model), traced=traced, mesh=mesh)
    tables = [table(columns) for columns in data]
    weights = sum(layer.w.size for layer in models.unrolled(model))
    plan = solver.plan(max(t.rows for t in tables), x.shape[1], weights)

    size = SAMPLE_ROWS * (4 if solver.coordinates == "whitened" else 1)
    inputs = data[-1][0]
    sample = rows.sample(inputs, size) if fill is None else rows.sample_with_gaps(x, size, fill)
    with jax.default_matmul_precision("highest"):
        problem, state = _set_up(model, dials, ends, solver.unscheduled(), sample, seed, fill)
    judged = tuple(rows.sample(column, SAMPLE_ROWS) for column in data[0])

    checkpoint = None
    if options.checkpoint is not None:
        if traced:
            raise ValueError("a checkpoint cannot be written under jit or vmap; drop one of them")
        run: dict[str, Any] = {"data": data, "settings": dials, "solver": solver, "key": seed}
        run |= {"validation": validation, "patience": patience, "model": model, "plan": plan}
        batches = [tuple(rows.sample(column, 4) for column in columns) for columns in data]
        run["the code of the loss or optimizer"] = program(_trial, solver, problem, state, batches)
        checkpoint = Checkpoint(options.checkpoint, options.stage, run)

    label = options.stage if loop.shows_progress(options.progress) else None
    with contextlib.ExitStack() as context:
        if solver.precision is not None:
            context.enter_context(jax.default_matmul_precision(solver.precision))
        shared: tuple[Problem, Any, Array] = problem, state, seed
        if mesh is not None and not traced:
            shared = replicated(shared, mesh)
            context.enter_context(jax.set_mesh(mesh))
        watch = validation and loop.Validation(table(validation), _held_out_loss, patience)
        params, history = loop.minimise(*shared, solver, plan, tables, watch, checkpoint, label)
    if mesh is not None and not traced:  # hand back an ordinary model, tied to no mesh
        params = jax.device_get(params)
    with jax.default_matmul_precision("highest"):
        model, status = _finish(problem, params, history.status, judged, seed)
    return model, jax.device_put(history).replace(status=status)


def _trial(solver: Any, problem: Problem, state: Any, samples: Any) -> Any:
    """Runs each function that a user may have supplied, as a step would."""
    batches = [Batch(c, jnp.ones(4, c[0].dtype), jnp.arange(4, dtype=jnp.uint32)) for c in samples]
    value, gradient = problem.value_and_grad(problem.model(state.params), batches)
    if not isinstance(solver, Optax):
        return value, gradient
    extras = {"value": value, "grad": state.params, "value_fn": lambda _: value}
    optimizer = solver.transformation(1)
    step = optimizer.update(state.params, state.optimizer, state.params, **extras)
    return value, gradient, step, optimizer.init(state.params)
