"""The trainers. Each returns `(model, history)`, and composes with `jax.jit` and `jax.vmap`.

All take these keywords:

- `mesh`: spread each batch's rows over the devices of a `jax.sharding.Mesh`. It defaults to the
  mesh that `x` is sharded over, if it is.
- `checkpoint`: a folder to save progress in, and to resume from when called again.
- `progress`: whether to show a bar; by default, in a terminal or a notebook.

A run that diverges raises `ValueError`. Under `jit` or `vmap`, where it cannot, its weights are
NaN and `history.status` says so. A run that ends no better than a constant output warns, and has
the status `LEARNT_NOTHING`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxae import checks, inference, initialisation, models, objectives, rows, tasks
from jaxae.adam import Adam
from jaxae.batches import mesh_of
from jaxae.history import History
from jaxae.initialisation import SAMPLE_ROWS, per_layer
from jaxae.models import Autoencoder, Classifier, Model, Stack
from jaxae.noise import derive, seed_of
from jaxae.objectives import Objective
from jaxae.supervision import Supervision
from jaxae.tasks import Options, Solver


def fit(
    key: Array,
    model: Model,
    x: Any,
    objective: Objective = Objective(),
    solver: Solver = Adam(),
    *,
    mesh: Any = None,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> tuple[Any, History]:
    """Trains one autoencoder on `x`, or a stack unrolled from end to end."""
    seed, solver = seed_of(checks.key(key)), tasks.checked_solver(solver)
    x, objective, ends = inference.autoencoder_inputs(model, x, objective)
    options = Options("fit", mesh or mesh_of(x), checkpoint, progress)
    return tasks.train(seed, model, objective, ends, solver, [(x,)], options)


def pretrain(
    key: Array,
    x: Any,
    hidden: int | Sequence[int],
    objective: Objective | Sequence[Objective] = Objective(),
    solver: Solver | Sequence[Solver] = Adam(),
    *,
    mesh: Any = None,
    checkpoint: Any = None,
    progress: bool | None = None,
    **init_options: Any,
) -> tuple[Stack, tuple[History, ...]]:
    """Trains a stack greedily: each layer on the clean codes of the finished one below.

    `objective` and `solver` are one value, or one a layer. `init_options` are those of `init`.
    Upper decoders are sigmoid over sigmoid codes, tanh over tanh and otherwise linear, unless
    `output` names one a layer. A shared cross-entropy becomes squared error where it must.
    """
    seed, sparsity = seed_of(checks.key(key)), init_options.pop("sparsity", None)
    shapes = initialisation.shapes(hidden, **init_options)
    solvers = [tasks.checked_solver(s) for s in per_layer("solver", solver, len(shapes))]
    goals = per_layer("objective", objective, len(shapes))
    for depth, shape in enumerate(shapes):  # every mistake is reported before any training
        if depth and isinstance(objective, Objective):
            goals[depth] = objective.for_output(shape.output)
        goals[depth] = objectives.checked(goals[depth], [shape.activation], shape.output)

    x, ends = rows.checked(x, gaps=goals[0].noise == "missing")
    mesh = mesh or mesh_of(x)
    x = rows.placed(x) if mesh is None else x
    stack: list[Autoencoder] = []
    histories = []
    for depth, (shape, goal, solver) in enumerate(zip(shapes, goals, solvers, strict=True)):
        if stack:
            x = rows.map_rows(_codes, stack[-1], x)
            ends = rows.value_range(x)
        checks.output_range(ends, shape.output)
        start = _resting(goal) if sparsity is None else checks.number("sparsity", sparsity)
        if goal.noise == "missing":
            sample = rows.sample_with_gaps(x, SAMPLE_ROWS, rows.column_means(x))
        else:
            sample = rows.sample(x, SAMPLE_ROWS)
        if shape.tied and not depth:
            checks.tied_scale(sample, ends, shape.activation, shape.output)
        layer = initialisation.layer(derive(seed, depth), sample, start, shape)
        options = Options(f"layer {depth + 1}", mesh, checkpoint, progress)
        layer_seed = derive(seed, len(shapes) + depth)
        layer, history = tasks.train(layer_seed, layer, goal, ends, solver, [(x,)], options)
        stack.append(layer)
        histories.append(history)
    return tuple(stack), tuple(histories)


def _codes(layer: Autoencoder, x: Array) -> Array:
    return layer.encoder(x if layer.fill is None else models.fill_gaps(layer, x))


def _resting(objective: Objective) -> Any:
    """The mean activation to start sigmoid units at: ρ if the KL term is on."""
    return 0.5 + (objective.sparsity - 0.5) * (objective.sparsity_weight > 0)


def fit_head(
    key: Array,
    stack: Model,
    x: Any,
    y: Any,
    solver: Solver = Adam(),
    *,
    num_classes: int | None = None,
    weight_decay: Any = 1e-4,
    bias: bool = True,
    mesh: Any = None,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> tuple[Classifier, History]:
    """Trains a softmax head on the frozen top codes; with the empty stack `()`, on `x` itself.

    Labels are whole numbers from 0, and `num_classes` defaults to the largest plus one.
    """
    seed, solver = seed_of(checks.key(key)), tasks.checked_solver(solver)
    dials = checks.settings(Supervision(weight_decay=weight_decay))
    encoders = () if isinstance(stack, tuple) and not stack else checks.model(stack)
    count = len(checks.table(x, len(encoders[0].w) if encoders else None))
    y, classes = checks.labels(y, count, num_classes)
    h = rows.checked(x)[0]
    h = inference.encode(stack, h) if encoders else h
    dtype = rows.floats(np.empty(0, h.dtype)).dtype
    head = initialisation.head(derive(seed, 0), h.shape[1], classes, dtype)
    model = Classifier((), head if bias else head.replace(b=None))
    options = Options("head", mesh or mesh_of(x), checkpoint, progress)
    model, history = tasks.train(derive(seed, 1), model, dials, None, solver, [(h, y)], options)
    return model.replace(encoders=encoders), history


def finetune(
    key: Array,
    classifier: Classifier,
    x: Any,
    y: Any,
    solver: Solver = Adam(),
    *,
    weight_decay: Any = 1e-4,
    corruption: Any = 0.0,
    noise: str = "mask",
    dropout: Any = 0.0,
    label_smoothing: Any = 0.0,
    radius: Any = None,
    consistency: Any = 1.0,
    unlabelled: Any = None,
    validation: tuple[Any, Any] | None = None,
    patience: int = 10,
    mesh: Any = None,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> tuple[Classifier, History]:
    """Trains the head and every encoder on the labels.

    - `weight_decay`: λ, on the head's matrix alone.
    - `corruption`, `noise`: input noise, as in `corrupt`. `dropout` acts on each layer's codes.
    - `label_smoothing`: the share of each target that is spread evenly over the classes.
    - `radius`, `consistency`: with a `radius`, in the units of `x`, the prediction is asked not to
      change within that distance of a row; `consistency` weighs this term. It needs no labels,
      and uses the rows of `unlabelled` if there are any, which then count the epochs.
    - `validation`: held-out `(x, y)`, checked up to 40 times. Training stops after `patience`
      checks without a lower loss, and returns the best weights.
    """
    seed, solver = seed_of(checks.key(key)), tasks.checked_solver(solver)
    dials = checks.settings(
        Supervision(weight_decay, corruption, noise, dropout, label_smoothing, consistency, radius)
    )
    checks.corruption(dials.corruption, noise)
    if noise == "missing":
        raise ValueError('a classifier has no fill for noise="missing"; use "mask"')
    checks.model(classifier, classifier=True)
    width, classes = len(models.unrolled(classifier)[0].w), classifier.head.w.shape[1]
    x, ends = rows.checked(x, width)
    data: list[tuple[Any, ...]] = [(x, checks.labels(y, len(x), classes)[0])]
    if unlabelled is not None:
        if radius is None or not isinstance(solver, Adam):
            raise ValueError("unlabelled rows need a radius, and a minibatch solver such as Adam")
        data.append((rows.checked(unlabelled, width, "unlabelled")[0],))
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise ValueError("validation must be a pair, (x, y)")
        held_out = rows.checked(validation[0], width, "validation x")[0]
        validation = (
            held_out,
            checks.labels(validation[1], len(held_out), classes, "validation y")[0],
        )
    options = Options("finetune", mesh or mesh_of(x), checkpoint, progress)
    patience = checks.count("patience", patience)
    return tasks.train(seed, classifier, dials, ends, solver, data, options, validation, patience)
