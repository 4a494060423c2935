"""The trainers. Each returns `(model, history)`, and composes with `jax.jit` and `jax.vmap`.

`x` is an array, whose leading axes are all rows, or any iterable of arrays; see `Stream`.
All take these keywords:

- `sample_weight`: a weight for each row. A weight of 2 counts as the row given twice.
- `validation`, `patience`: held-out data, as `x`, `(x, target)` or `(x, target, weight)`, checked
  up to 40 times. Training stops after `patience` checks without a lower loss, and returns the best
  weights. For a classifier that loss is the plain cross-entropy; otherwise it is the objective.
- `callback`: called with a `Report` as training goes. Returning True ends the stage.
- `mesh`: spread each batch's rows over the devices of a `jax.sharding.Mesh`. It defaults to the
  mesh that `x` is sharded over, if it is.
- `checkpoint`: a folder to save progress in, and to resume from when called again.
- `progress`: whether to show a bar; by default, in a terminal or a notebook.

A run that diverges raises `ValueError`. Under `jit` or `vmap`, where it cannot, its weights are
NaN and `history.status` says so. A run that ends no better than a constant output warns, and has
the status `LEARNT_NOTHING`.
"""

import os
from collections.abc import Sequence
from typing import TypedDict, Unpack

from jax import Array
from jax.sharding import Mesh

from jaxae.core.batch import Loss
from jaxae.core.models import Autoencoder, Stack
from jaxae.core.objective import Objective
from jaxae.core.seeds import derive, seed_of
from jaxae.data import settings, sharding
from jaxae.data.sources import Rows
from jaxae.data.streams import StreamError
from jaxae.data.tables import Table
from jaxae.solvers.adam import Adam
from jaxae.solvers.optax import Optimizer, as_solver
from jaxae.solvers.protocol import Solver
from jaxae.training import greedy, objectives
from jaxae.training.greedy import LayerLoss
from jaxae.training.history import Callback, History
from jaxae.training.initialisation import InitOptions
from jaxae.training.objectives import Validation
from jaxae.training.run import Options, train
from jaxae.training.starting import Task

type AnySolver = Solver | Optimizer
type Devices = Mesh | None
type Folder = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    """Those above, for a method that hands them on to `fit`."""

    sample_weight: Rows | None
    validation: Validation | None
    patience: int
    callback: Callback | None
    mesh: Devices
    checkpoint: Folder | None
    progress: bool | None


def fit[T](
    key: Array,
    model: T,
    x: Rows,
    objective: Objective | Loss[T] = Objective(),
    solver: AnySolver = Adam(),
    *,
    target: Rows | None = None,
    unlabelled: Rows | None = None,
    sample_weight: Rows | None = None,
    validation: Validation | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
    checkpoint: Folder | None = None,
    progress: bool | None = None,
) -> tuple[T, History]:
    """Trains one autoencoder, a stack unrolled from end to end, or any pytree under your own loss.

    The output is compared with `target`, which by default is `x`. Your own loss is described by
    `core.Loss`; it finds the target, of any shape and type, in its batch. Rows that have no
    target, `unlabelled`, reach it as `batch.unlabelled`.
    """
    seed, solver = seed_of(settings.key(key)), as_solver(solver)
    loss, needs = objectives.for_model(objective, model)
    objectives.require_use_of(unlabelled, loss)
    source = needs.opened(x, target, sample_weight)
    held_out = needs.validation(validation, like=source)
    task = Task(seed, model, loss, solver, source, held_out, gaps=needs.gaps).with_unlabelled(
        unlabelled
    )
    return train(task, Options("fit", patience, callback, mesh, checkpoint, progress))  # type: ignore[return-value]


def pretrain(
    key: Array,
    x: Rows,
    hidden: int | Sequence[int],
    objective: LayerLoss | Sequence[LayerLoss] = Objective(),
    solver: AnySolver | Sequence[AnySolver] = Adam(),
    *,
    sample_weight: Rows | None = None,
    validation: Validation | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
    checkpoint: Folder | None = None,
    progress: bool | None = None,
    **init_options: Unpack[InitOptions],
) -> tuple[Stack, tuple[History, ...]]:
    """Trains a stack greedily: each layer on the clean codes of the finished one below.

    `objective` and `solver` are one value, or one a layer. `init_options` are those of `init`.
    Upper decoders are sigmoid over sigmoid codes, tanh over tanh and otherwise linear, unless
    `output` names one a layer. A shared cross-entropy becomes squared error where it must.
    Any labels in a stream are ignored, and each layer takes the next rows of a generator.
    """
    seed, layers = (
        seed_of(settings.key(key)),
        greedy.planned(hidden, objective, solver, init_options),
    )
    source, held_out = layers[0].opened(x, sample_weight, validation)
    mesh = mesh or sharding.mesh_of(source.head.examples.x)
    source = source if mesh or not isinstance(source, Table) else source.placed()
    stack: tuple[Autoencoder, ...] = ()
    histories: tuple[History, ...] = ()
    for depth, layer in enumerate(layers):
        options = Options(f"layer {depth + 1}", patience, callback, mesh, checkpoint, progress)
        seeds = derive(seed, depth), derive(seed, len(layers) + depth)
        source = source.repeatable() if layer.solver.counts_epochs else source
        if stack:
            source = greedy.through(greedy.codes, stack[-1], source)
            held_out = held_out and greedy.through(greedy.codes, stack[-1], held_out)
        try:
            model, history = layer.trained(
                seeds, source, held_out, options._replace(last=layer is layers[-1])
            )
        except StreamError as error:
            if error.model is not None:
                stack, histories = (*stack, error.model), (*histories, error.history)
            error.model, error.history = stack, histories
            raise
        stack, histories = (*stack, model), (*histories, history)
    return stack, histories
