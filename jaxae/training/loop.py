"""The one training loop: blocks of steps, under `lax.scan` when traced, else from Python."""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxae.data import sharding
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer
from jaxae.data.examples import Block
from jaxae.data.protocols import Reader, Source
from jaxae.data.streams import StreamError
from jaxae.data.tables import TableReader
from jaxae.solvers.protocol import Status
from jaxae.training.blocks import Progress, Record, Runner
from jaxae.training.checkpoints import Checkpoint
from jaxae.training.history import Callback, Report
from jaxae.training.step import State


class Outcome(NamedTuple):
    progress: Progress
    metrics: Data  # [steps, metrics]
    validation: Data  # [steps]
    status: Data
    failure: Exception | None = None  # of a stream


class Watchers(NamedTuple):
    """What happens in Python between blocks."""

    stage: str
    checkpoint: Checkpoint | None
    callback: Callback | None
    progress: bool | None
    last: bool  # whether the trainer has no stage after this


class Saved(NamedTuple):
    progress: Progress
    metrics: np.ndarray
    validation: np.ndarray
    opening: np.ndarray  # a checksum of the source's first rows
    origin: np.ndarray  # the step at which the run began to read them


def scanned(runner: Runner, progress: Progress, seed: Array, readers: list[Reader]) -> Outcome:
    """`readers` give minibatches: none for a full-batch solver, a second for unlabelled rows."""
    batching = runner.batching

    def advance(progress: Progress, start: Array) -> tuple[Progress, Record]:
        blocks = [r.block(seed, batching, start) for r in readers if isinstance(r, TableReader)]
        end = jnp.minimum(start + batching.block, batching.steps)
        return runner.advance(progress, _joined(*blocks), end)

    starts = batching.block * np.arange(runner.blocks)
    progress, records = jax.lax.scan(advance, runner.begun(progress), jnp.asarray(starts))
    ends = np.minimum(starts + batching.block, batching.steps) - 1
    validation = (
        jnp.full(batching.steps, np.nan, records.validation.dtype).at[ends].set(records.validation)
    )
    metrics = records.metrics.reshape(-1, len(runner.metrics))[: batching.steps]
    return Outcome(progress, metrics, validation, progress.state.status)


def _joined(labelled: Block | None = None, unlabelled: Block | None = None) -> Block | None:
    if labelled is None or unlabelled is None:
        return labelled
    # Only a stream can fall short, and none is traced.
    steps = (
        unlabelled.steps
        if is_tracer(labelled.steps)
        else min(int(labelled.steps), int(unlabelled.steps))
    )
    return labelled.replace(unlabelled=unlabelled, steps=steps)


def driven(
    runner: Runner,
    progress: Progress,
    seed: Array,
    readers: list[Reader],
    source: Source,
    watchers: Watchers,
) -> Outcome:
    """The scan, from Python: with a progress bar, checkpoints, a callback and streams."""
    from tqdm.auto import tqdm

    batching, mesh, checkpoint = runner.batching, runner.training.layout.mesh, watchers.checkpoint
    saved = _resumed(runner, progress, source, watchers)
    progress, done = sharding.replicated(saved.progress, mesh), len(saved.metrics)
    metrics, validation = [saved.metrics], [saved.validation]
    status = int(saved.progress.state.status)

    def so_far() -> Saved:
        return Saved(progress, np.concatenate(metrics), np.concatenate(validation), *saved[-2:])

    blocks = _blocks(readers, seed, runner, int(saved.origin), done)
    running = not status and done < batching.steps
    block = next(blocks) if running else None
    hidden = not _shows_progress(watchers.progress)
    with tqdm(desc=watchers.stage, total=batching.steps, initial=done, disable=hidden) as bar:
        while running and not isinstance(block, Exception):
            steps = 1 if block is None else int(block.steps)
            try:
                with sharding.using(mesh):
                    progress = progress if done else runner.begun(progress, block)
                    progress, record = runner.advance(progress, block, done + steps)
            except StreamError as error:
                if progress.state.step.is_deleted():  # it was the validation rows, after the step
                    raise
                block = error
                break
            done += steps
            # The device works on this block while we read the next one's rows.
            block = next(blocks) if done < batching.steps else None
            rows, held_out, status = jax.device_get((*record, progress.state.status))
            metrics.append(rows[:steps])
            validation.append(np.append(runner.blank(steps - 1)[:, 0], held_out))
            means = dict(zip(sorted(runner.metrics), rows[:steps].mean(0).tolist(), strict=True))
            bar.set_postfix_str(f"loss={means['loss']:.4g}", refresh=False)
            bar.update(steps)
            if checkpoint is not None and checkpoint.is_due():
                checkpoint.save(so_far())
            means |= {} if np.isnan(held_out) else {"validation": float(held_out)}
            stop = _asks_to_stop(watchers, progress.state, done, means, mesh)
            if stop and not status and done < batching.steps:
                status = Status.STOPPED_BY_CALLBACK
            running = not status and done < batching.steps
    final = so_far()
    if checkpoint is not None and done > len(saved.metrics):
        checkpoint.save(final)
    failure = block if running and isinstance(block, Exception) else None
    status = Status.STREAM_FAILED if failure else status
    return Outcome(progress, final.metrics, final.validation, np.asarray(status, np.int32), failure)


def _blocks(
    readers: list[Reader], seed: Array, runner: Runner, origin: int, step: int
) -> Iterator[Block | Exception | None]:
    """A stream's error is handed on as a value, so that the work before it can be kept."""
    each = [reader.blocks(seed, runner.batching, origin, step) for reader in readers]
    try:
        yield from (
            itertools.starmap(_joined, zip(*each, strict=True)) if each else itertools.repeat(None)
        )
    except Exception as error:
        yield error


def _resumed(runner: Runner, progress: Progress, source: Source, watchers: Watchers) -> Saved:
    """The checkpoint's state, or else the first. Another stream is taken to go on from it."""
    checkpoint, opening = watchers.checkpoint, np.asarray(source.opening(), np.uint32)
    fresh = Saved(progress, runner.blank(0), runner.blank(0)[:, 0], opening, np.asarray(0))
    if checkpoint is None:
        return fresh
    if (saved := checkpoint.restore(fresh)) is None:
        checkpoint.save(fresh)  # an unwritable folder should fail before any work is done
        return fresh
    done = len(saved.metrics)
    finished = done == runner.batching.steps or bool(saved.progress.state.status)
    if saved.opening == opening:
        source.pass_over(finished * (done - int(saved.origin)) * runner.batching.batch_size)
        return saved
    if finished and source.single_use and watchers.last:
        raise checkpoint.refusal("it was finished on a stream that began with other rows")
    return saved._replace(opening=opening, origin=np.asarray(done))


def _asks_to_stop(
    watchers: Watchers, state: State[object], step: int, means: dict[str, float], mesh: Mesh | None
) -> bool:
    if watchers.callback is None:
        return False
    with sharding.using(mesh):
        model = state.model
    answer = watchers.callback(Report(step, sharding.released(model, mesh), means, watchers.stage))
    # Only a boolean counts: a logger may well return the number of bytes that it wrote.
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))


def _shows_progress(progress: bool | None) -> bool:
    """By default, in a terminal or a notebook."""
    interactive = "ipykernel" in sys.modules or sys.stderr.isatty()
    return interactive if progress is None else progress
