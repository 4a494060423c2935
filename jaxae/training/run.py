"""One run from end to end: start, loop, and judge the result."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxae.core.models import is_dictionary
from jaxae.core.own_loss import OwnLoss
from jaxae.core.pytrees import learnt, schedules
from jaxae.data import chunks, provenance, settings, sharding
from jaxae.data.arrays import Data, namespace
from jaxae.data.compilation import on_cpu, set_up, spoilt, tracing
from jaxae.data.examples import Examples, Layout
from jaxae.data.protocols import Batching
from jaxae.data.streams import StreamError
from jaxae.data.tables import Table
from jaxae.solvers.protocol import Plan, Status
from jaxae.training import fingerprints, loop, starting
from jaxae.training.blocks import Progress, Runner
from jaxae.training.checkpoints import Checkpoint
from jaxae.training.history import Callback, History, announce
from jaxae.training.loop import Outcome, Watchers
from jaxae.training.starting import Start, Task

# A block is short enough to answer Ctrl-C, and its rows are a small part of memory.
BLOCK_STEPS, BLOCK_ENTRIES, BLOCK_WORK = 64, 2**22, 2**33
STREAM_BLOCK_STEPS = 16  # a slow stream should keep the first block waiting only briefly
ACCELERATOR_ROOM = 16  # times as much as a CPU
DICTIONARY_ROOM = 8  # most of its products are sparse, and each block pays for its large workspace
# A saturated model has a finite loss, but its last steps are far worse than its first, or a guess.
WORSE, LAST_STEPS = 1.5, 10


class Options(NamedTuple):
    """How a stage runs, as opposed to what it computes."""

    stage: str
    patience: int = 10
    callback: Callback | None = None
    mesh: Mesh | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool | None = None
    last: bool = True  # whether the trainer has no stage after this
    model_from_data: bool = False  # so that another stream would have started it elsewhere
    warns: bool = True  # if nothing was learnt; an ensemble is judged as a whole
    block: int = BLOCK_STEPS  # the most steps between two checks


def train(task: Task, options: Options) -> tuple[object, History]:
    settings.count("patience", options.patience)
    if options.callback is not None and not callable(options.callback):
        raise ValueError(f"callback must be a function of a report, got {options.callback!r}")
    _check_names(task)
    mesh = options.mesh or sharding.mesh_of(task.source.head.examples.x)
    options = options._replace(mesh=sharding.auto_mesh(mesh))
    if task.solver.counts_epochs:
        unlabelled = task.unlabelled and task.unlabelled.repeatable()
        task = task._replace(source=task.source.repeatable(), unlabelled=unlabelled)
    if not tracing(task):
        model, history = _train(task, options, traced=False)
        if not isinstance(task.objective, OwnLoss):  # which may feed the model anything
            provenance.record(task.model, model, task.source.head)
    elif options.checkpoint is not None or options.callback is not None:
        what = "a callback cannot be run" if options.callback else "a checkpoint cannot be written"
        raise ValueError(f"{what} under jit, vmap or sweep; drop one of them")
    else:
        model, history = sharding.with_auto_axes(
            lambda arrays: _train(arrays._replace(gaps=task.gaps), options, traced=True),
            task._replace(gaps=None),  # type: ignore[arg-type]
        )
    announce(history.status, f"({options.stage})", options.warns)
    return model, history


def _check_names(task: Task) -> None:
    names = task.source.head.names
    provenance.check_names(task.model, names)
    if task.validation is not None:
        provenance.same_names(names, task.validation.head.names, "validation x")
    if task.unlabelled is not None:
        provenance.same_kind(task.source.head, task.unlabelled.head, "unlabelled")


def _train(task: Task, options: Options, traced: bool) -> tuple[object, History]:
    plan, mesh = task.plan(), options.mesh
    if plan.batch_size is None and not task.source.is_steady():
        raise ValueError(
            "a full-batch solver needs the same rows in the same order on each pass; turn off the "
            "loader's shuffling and augmentation, or use Adam"
        )
    start = starting.start(task, plan, task.source.rows)
    layout = Layout(chunks.widest(task.model), task.objective.ignores_padding, traced, mesh)
    training = task.source.reader(layout)
    validation = None if task.validation is None else task.validation.reader(layout)
    batching = _batching(task, plan, options.block)
    runner = Runner(batching, training, validation, options.patience, start.metrics)
    readers = [] if plan.batch_size is None else [training]
    readers += [] if task.unlabelled is None else [task.unlabelled.reader(layout)]
    if traced:
        outcome = loop.scanned(runner, runner.first(start.state), task.seed, readers)
    else:
        checkpoint = _checkpoint(task, options, start, runner.batching)
        watchers = Watchers(
            options.stage, checkpoint, options.callback, options.progress, options.last
        )
        with sharding.using(mesh):
            progress = runner.first(sharding.replicated(start.state, mesh))
        if mesh is None:
            _finished.expect(progress, np.int32(0), start.judged, plan.steps - 1)
        read = task.unlabelled if task.unlabelled and task.unlabelled.single_use else task.source
        outcome = loop.driven(runner, progress, task.seed, readers, read, watchers)
        outcome = outcome._replace(progress=sharding.released(outcome.progress, mesh))
    model, history = _result(task, plan, start, outcome)
    if outcome.failure is not None:
        raise _stream_error(outcome.failure, model, history, options) from outcome.failure
    return model, history


def _step_work(task: Task, batch_size: int) -> int:
    """Rows times weights."""
    rows = chunks.power_of_two(max(source.rows or batch_size for source in task.sources()))
    return min(batch_size, rows) * task.weights()


def _batching(task: Task, plan: Plan, most: int) -> Batching:
    if plan.batch_size is None:
        return Batching(plan.steps, 1, 0)
    most = most if all(isinstance(s, Table) for s in task.sources()) else STREAM_BLOCK_STEPS
    room = 1 if on_cpu() else ACCELERATOR_ROOM
    room *= DICTIONARY_ROOM if is_dictionary(task.model) else 1
    by_memory = room * BLOCK_ENTRIES // (plan.batch_size * task.source.head.features)
    block = min(most, by_memory, room * BLOCK_WORK // _step_work(task, plan.batch_size))
    return Batching(plan.steps, max(1, block), plan.batch_size)


def _checkpoint(
    task: Task, options: Options, start: Start, batching: Batching
) -> Checkpoint | None:
    if options.checkpoint is None:
        return None
    unrepeatable = options.model_from_data and not isinstance(task.source, Table)
    run = {
        "data": task.source.identity,
        "settings": task.objective,
        "solver": task.solver,
        "key": task.seed,
        "unlabelled": task.unlabelled and task.unlabelled.identity,
        "validation": task.validation and task.validation.identity,
        "patience": options.patience,
        "model": fingerprints.fingerprint(task.model, arrays=not unrepeatable),
        "plan": batching._asdict(),
        "the checksum of your functions": start.state.context.code,
    }
    return Checkpoint(options.checkpoint, options.stage, run)


def _result(task: Task, plan: Plan, start: Start, outcome: Outcome) -> tuple[object, History]:
    # NumPy on concrete records, since JAX would compile this anew for each length of run.
    xp = namespace(outcome.metrics)
    steps, step = xp.asarray(outcome.progress.state.step), np.arange(plan.steps)

    def curve(values: Data) -> Data:
        values = xp.pad(values, (0, plan.steps - len(values)))
        return xp.where(step < steps, values, np.nan)

    terms = {name: curve(outcome.metrics[:, i]) for i, name in enumerate(sorted(start.metrics))}
    loss, status = terms.pop("loss"), outcome.status
    if task.validation is None and not schedules(task.objective):
        recent = (step < steps) & (step >= steps - min(LAST_STEPS, plan.steps // 4 + 1))
        limit = WORSE * xp.maximum(loss[0], xp.asarray(start.baseline))
        worse = xp.where(recent, loss, np.inf).min() > limit
        status = xp.where(worse, np.int32(Status.DIVERGED), status)
    model, status = _finished(outcome.progress, status, start.judged, plan.steps - 1)
    validation = None if task.validation is None else curve(outcome.validation)
    return model, jax.device_put(History(loss, steps, status, validation, terms))  # type: ignore[arg-type]


@set_up()
@jax.default_matmul_precision("highest")
def _finished(
    progress: Progress, status: Data | np.int32, sample: Examples, step: int
) -> tuple[object, Array]:
    """The trained model, all NaN if it diverged, and the final status."""
    state, best = progress
    model = state.model if best is None else best.model
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(learnt(model))]).all()
    diverged = ~finite | (status == Status.DIVERGED)
    batch = state.context.batch(sample, model, step)
    interrupted = (status == Status.STOPPED_BY_CALLBACK) | (status == Status.STREAM_FAILED)
    idle = ~state.context.objective.beats_a_constant(model, batch) & ~interrupted
    status = jnp.select([diverged, idle], [Status.DIVERGED, Status.LEARNT_NOTHING], status)
    return spoilt(model, diverged), status.astype(jnp.int32)


def _stream_error(
    cause: Exception, model: object, history: History, options: Options
) -> StreamError:
    onward = "call again with more rows to go on from the checkpoint"
    error = StreamError(
        f"the stream failed after {history.steps} steps ({options.stage}): {cause}. This error's "
        f".model and .history hold the work so far{f'; {onward}' if options.checkpoint else ''}"
    )
    error.model, error.history = model, history
    return error
