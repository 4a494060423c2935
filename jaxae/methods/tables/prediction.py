"""A classifier or regressor for a table: members that each stop early on a fold of the rows."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
import scipy.linalg

from jaxae.core import models
from jaxae.core.activations import Activation
from jaxae.core.models import Classifier, Dense, Model, Regressor
from jaxae.core.objective import Objective
from jaxae.core.supervision import Regression, Supervision
from jaxae.data import tables
from jaxae.data.columns import Columns
from jaxae.data.tables import Table
from jaxae.methods.radius import largest_radius
from jaxae.methods.tables import inputs, runs
from jaxae.methods.tables.calibration import calibration
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged
from jaxae.solvers.protocol import Status
from jaxae.training import objectives
from jaxae.training.history import History, warn
from jaxae.training.initialisation import init
from jaxae.training.starting import Task

FOLDS, MOST_HELD_OUT = 5, 4096
WORK = 2**36  # rows times weights in all the members' runs, but there is at least one
BATCH_SIZE, RATE, DECAY = 128, 0.01, 0.4
FULL_RATE_ROWS, LEAST_PACE = 3000, 0.2  # below so many rows, the rate falls with their square root
PRETRAINING_STEPS, PRETRAINING_PACE = 150, 1 / 3
RADIUS = 0.5  # of the largest
SLOWER, CLEARLY = 1 / 8, 0.99  # a second try's rate, and the share of the loss that it must beat

type Results = Sequence[tuple[object, History]]


class Design(NamedTuple):
    hidden: int | Sequence[int]
    activation: str | Activation
    pretraining: Objective
    finetuning: Supervision
    solver: Adam  # what is None is chosen from the data
    members: int | None


def fit_predictor(
    rng: np.random.Generator,
    design: Design,
    columns: Columns,
    cells: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None,
) -> Classifier:
    """A model of `columns.features`. `y` is for the first rows: labels, or [rows, targets]."""
    front, x = inputs.prepared(columns, cells)
    every = tables.checked(x, None, weight)
    labelled = tables.checked(x[: len(y)], y, None if weight is None else weight[: len(y)])
    loss, classifies = design.finetuning, not isinstance(design.finetuning, Regression)
    unlabelled = every if classifies and len(y) < len(x) else None
    if unlabelled is not None:
        loss = loss.replace(radius=RADIUS * largest_radius(runs.sample(x, weight)))
    loss, given = objectives.supervision(loss), design.solver
    given.checked()  # before any time is spent
    encoders = _pretrained(rng, design, every)
    weights = sum(layer.w.size for layer in encoders)
    solver = _solver(given, unlabelled or labelled, most_rows=WORK / weights)
    start = (Classifier if classifies else Regressor)(encoders, _head(encoders[-1], labelled))
    plan = solver.plan((unlabelled or labelled).rows, 1)
    work = weights * plan.steps * (plan.batch_size or 1)
    count = design.members or min(max(WORK // work, 1), FOLDS)

    fold, tasks = folds(rng, y), []
    for i in range(count):
        training, validation = (_part(labelled, (fold == i % FOLDS) == held) for held in (0, 1))
        seed = runs.seed_from(rng)
        tasks.append(Task(seed, start, loss, solver, training or labelled, validation, unlabelled))
    results: Results = runs.trained(tasks, "finetune")
    if unlabelled is not None:  # where classes overlap, the consistency term can stop all learning
        loss, solver = loss.replace(radius=None), _solver(given, labelled, most_rows=WORK / weights)
        tasks = [task._replace(objective=loss, solver=solver, unlabelled=None) for task in tasks]
        results = min(results, runs.trained(tasks, "finetune"), key=_held_out_loss)
    if _learnt_nothing(results) and len(y) < FULL_RATE_ROWS:  # perhaps overfitted before any check
        slower = solver.replace(learning_rate=SLOWER * cast(float, solver.learning_rate))
        retried = runs.trained([task._replace(solver=slower) for task in tasks], "finetune")
        results = (
            retried if _held_out_loss(retried) < CLEARLY * _held_out_loss(results) else results
        )
    members = [cast(Classifier, member) for member, _ in results]
    if _learnt_nothing(results):
        warn("the model learnt nothing: on held-out rows, no column of X helps to predict y")
    model, pairs = merged(members), zip(tasks, members, strict=True)
    held_out = [t.validation.head.mapped(models.output, m) for t, m in pairs if t.validation]
    if held_out and classifies:
        model = model.replace(head=calibration(model.head, held_out))
    return front.before(model)


def _learnt_nothing(results: Results) -> bool:
    return {int(history.status) for _, history in results} == {Status.LEARNT_NOTHING}


def _held_out_loss(results: Results) -> float:
    return sum(np.nanmin(run.validation) for _, run in results if run.validation is not None)


def _solver(given: Adam, table: Table, pace: float = 1.0, most_rows: float = np.inf) -> Adam:
    pace *= min(max((table.rows / FULL_RATE_ROWS) ** 0.5, LEAST_PACE), 1)
    return runs.planned(
        given, table.rows, Averaged(None, BATCH_SIZE, pace * RATE, decay=DECAY), most_rows
    )


def _pretrained(rng: np.random.Generator, design: Design, table: Table) -> tuple[Dense, ...]:
    """The encoders of one brief run of the whole stack."""
    key = runs.key_from(rng)
    stack = init(key, table, design.hidden, activation=design.activation, output="linear")
    brief = Adam(steps=max(PRETRAINING_STEPS, table.rows // 512))
    loss, needs = objectives.for_model(design.pretraining, stack)  # type: ignore[misc]
    solver = _solver(brief, table, PRETRAINING_PACE)
    task = Task(runs.seed_from(rng), stack, loss, solver, table, gaps=needs.gaps)
    return models.encoders(cast(Model, runs.trained([task], "pretrain")[0][0]))


def _head(below: Dense, labelled: Table) -> Dense:
    """It starts at the classes' shares, or at the targets' mean, which is zero."""
    y = np.asarray(labelled.examples.target)
    if y.ndim == 1:
        counts = np.bincount(y, labelled.examples.weight)
        b = np.log(counts / counts.sum() + 1e-12).astype("f")
    else:
        b = np.zeros(y.shape[1], "f")
    return Dense(np.zeros((len(below.b), len(b)), "f"), b, "linear")  # type: ignore[arg-type]


def _part(table: Table, chosen: np.ndarray) -> Table | None:
    examples = table.examples.take(np.flatnonzero(chosen))
    counts = chosen.any() and (examples.weight is None or examples.weight.any())
    return table.replace(examples=examples) if counts else None


def folds(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    """Each row's fold, with the classes or a target's sizes spread evenly; −1 is never held out."""
    order = rng.permutation(len(y))
    order = order[np.argsort(y.reshape(len(y), -1)[order, 0], kind="stable")]
    fold = np.empty(len(y), int)
    fold[order] = np.arange(len(y)) % max(FOLDS, len(y) // MOST_HELD_OUT)
    is_alone = np.bincount(y)[y] == 1 if y.ndim == 1 else len(y) < FOLDS
    return np.where(is_alone, -1, fold)


def merged(members: Sequence[Classifier]) -> Classifier:
    """One wide network, whose output is the mean of the members'."""
    first, *upper, heads = zip(*map(models.unrolled, jax.device_get(members)), strict=True)

    def joined(layers: tuple[Dense, ...], w: np.ndarray) -> Dense:
        return layers[0].replace(w=w, b=np.concatenate([layer.b for layer in layers]))

    encoders = [joined(first, np.hstack([layer.w for layer in first]))]
    encoders += [joined(each, scipy.linalg.block_diag(*(d.w for d in each))) for each in upper]
    w, b = np.vstack([head.w for head in heads]), np.mean([head.b for head in heads], 0)
    return type(members[0])(tuple(encoders), heads[0].replace(w=w / len(heads), b=b))
