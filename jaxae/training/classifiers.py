"""The trainers of a classifier or regressor. They take the keywords that `trainers` describes."""

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxae.core import models
from jaxae.core.models import Classifier, Model, Regressor
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.pytrees import Setting
from jaxae.core.seeds import derive, seed_of
from jaxae.core.supervision import Regression, Supervision
from jaxae.data import arrays, networks, settings, sharding, sources
from jaxae.data.sources import Rows
from jaxae.data.streams import StreamError
from jaxae.solvers.adam import Adam
from jaxae.solvers.optax import as_solver
from jaxae.training import greedy, initialisation, objectives
from jaxae.training.history import Callback, History, Report
from jaxae.training.objectives import Validation
from jaxae.training.run import Options, train
from jaxae.training.starting import Task
from jaxae.training.trainers import AnySolver, Folder


def fit_head(
    key: Array,
    stack: Model,
    x: Rows,
    y: Rows | None = None,
    solver: AnySolver = Adam(),
    *,
    num_classes: int | None = None,
    regression: bool = False,
    weight_decay: Setting = 1e-4,
    bias: bool = True,
    sample_weight: Rows | None = None,
    validation: Validation | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
    checkpoint: Folder | None = None,
    progress: bool | None = None,
) -> tuple[Classifier, History]:
    """Trains a softmax head on the frozen top codes; with the empty stack `()`, on `x` itself.

    Labels are whole numbers from 0, and `num_classes` defaults to the largest plus one; for a
    stream, among its first 4,096 rows. Leave out `y` if `x` is a stream of pairs.

    With `regression`, `y` is [rows] or [rows, targets], and the result a `Regressor`. Its squared
    error is in the units of `y`, so give several targets like scales.
    """
    seed, solver = seed_of(settings.key(key)), as_solver(solver)
    loss = objectives.supervision((Regression if regression else Supervision)(weight_decay))
    encoders = () if isinstance(stack, tuple) and not stack else networks.encoders(stack)
    features = len(encoders[0].w) if encoders else None
    source = sources.opened(x, y, sample_weight, features=features, target_name="y")
    source = source.repeatable() if solver.counts_epochs else source
    targets = objectives.targets_of(source.head) if regression else None
    outputs = (
        objectives.labels_of(source.head, num_classes)[1] if targets is None else targets.shape[1]
    )
    needs = objectives.for_head(loss, source.head.features, outputs)
    source, held_out = needs.opened(source), needs.validation(validation)
    mesh = mesh or sharding.mesh_of(source.head.examples.x)
    if encoders:
        source = greedy.through(models.encode, stack, source)
        held_out = held_out and greedy.through(models.encode, stack, held_out)
    dtype = arrays.floats(np.empty(0, source.head.examples.x.dtype)).dtype
    head = initialisation.head(
        derive(seed, 0), source.head.features, outputs, dtype, source.head.value_range
    )
    if targets is not None:
        head = head.replace(w=head.w * targets.std(0), b=head.b + targets.mean(0))
    model = (Regressor if regression else Classifier)((), head if bias else head.replace(b=None))

    def whole(top: object) -> Classifier:
        assert isinstance(top, Classifier)
        return top.replace(encoders=arrays.owned(encoders))

    def relay(report: Report) -> object:
        return callback and callback(report._replace(model=whole(report.model)))

    options = Options(
        "head", patience, relay if callable(callback) else callback, mesh, checkpoint, progress
    )
    try:
        top, history = train(Task(derive(seed, 1), model, loss, solver, source, held_out), options)
    except StreamError as error:
        error.model = error.model and whole(error.model)
        raise
    return whole(top), history


def finetune(
    key: Array,
    classifier: Classifier,
    x: Rows,
    y: Rows | None = None,
    solver: AnySolver = Adam(),
    *,
    weight_decay: Setting = 1e-4,
    corruption: Setting = 0.0,
    noise: str | Noise | RowNoise = "mask",
    dropout: Setting = 0.0,
    label_smoothing: Setting = 0.0,
    radius: Setting | None = None,
    consistency: Setting = 1.0,
    unlabelled: Rows | None = None,
    sample_weight: Rows | None = None,
    validation: Validation | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Mesh | None = None,
    checkpoint: Folder | None = None,
    progress: bool | None = None,
) -> tuple[Classifier, History]:
    """Trains the head and every encoder on the labels, or on a `Regressor`'s targets.

    Any of these numbers may be a schedule.

    - `weight_decay`: λ, on the head's matrix alone.
    - `corruption`, `noise`: input noise, as in `corrupt`. `dropout` acts on each layer's codes.
    - `label_smoothing`: the share of each target that is spread evenly over the classes.
    - `radius`, `consistency`: with a `radius`, in the units of `x`, the prediction is asked not to
      change within that distance of a row; `consistency` weighs this term. It needs no labels,
      and uses the rows of `unlabelled` if there are any, which then count the epochs. Too large
      a radius collapses the predictions: see `choose_radius`.
    """
    seed, solver = seed_of(settings.key(key)), as_solver(solver)
    given = (Regression if isinstance(classifier, Regressor) else Supervision)(
        weight_decay, corruption, noise, dropout, label_smoothing, consistency, radius
    )
    loss, needs = objectives.for_model(given, classifier)
    objectives.require_use_of(unlabelled, loss)
    source, held_out = needs.opened(x, y, sample_weight), needs.validation(validation)
    task = Task(seed, classifier, loss, solver, source, held_out).with_unlabelled(unlabelled)
    return train(task, Options("finetune", patience, callback, mesh, checkpoint, progress))  # type: ignore[return-value]
