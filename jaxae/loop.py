"""The one training loop: blocks of steps, under `lax.scan` when traced, else from Python."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.batches import Table, replicated
from jaxae.checkpoints import Checkpoint
from jaxae.compilation import ONCE, jit
from jaxae.history import History, Status
from jaxae.problem import Plan, Problem, when

VALIDATIONS = 40  # at most, evenly spaced over a run


class Validation(NamedTuple):
    table: Table
    loss: Callable  # of (problem, params) and a batch
    patience: int


class Best(NamedTuple):
    params: Any
    loss: Any
    misses: Any


class Record(NamedTuple):
    """What one block leaves behind."""

    losses: Any
    validation: Any
    status: Any


@jax.jit
def _keep_best(best: Best, params: Any, loss: Array, patience: Any) -> Best:
    better = (loss < best.loss) & (best.misses < patience)
    challenger, holder = Best(params, loss, 0), best._replace(misses=best.misses + 1)
    return jax.tree.map(lambda new, old: jnp.where(better, new, old), challenger, holder)


@jit(ONCE)
def _status(status: Array, misses: Any, patience: Any) -> Array:
    return jnp.where(misses >= patience, jnp.int32(Status.STOPPED_EARLY), status)


def minimise(
    problem: Problem,
    state: Any,
    seed: Array,
    solver: Any,
    plan: Plan,
    tables: list[Table],
    validation: Validation | None,
    checkpoint: Checkpoint | None,
    label: str | None,
) -> tuple[Any, History]:
    """Runs the solver from `state`; returns its variables, the best ones under validation."""
    blocks = math.ceil(plan.steps / plan.block)
    period = math.ceil(blocks / VALIDATIONS)
    unmeasured = np.full((), np.nan, problem.baseline.dtype)

    def held_out_loss(params: Any) -> Array:
        assert validation is not None
        return validation.table.mean(validation.loss, (problem, params), seed, problem.baseline)

    def run_block(carry: Any, block: Any) -> tuple[Any, Record]:
        state, best = carry
        state, losses = solver.advance(problem, state, tables, seed, block * plan.block, plan)
        if validation is None:
            return (state, best), Record(losses, unmeasured, _status(state.status, 0, 1))

        def validate() -> tuple[Best, Array]:
            loss = held_out_loss(params := solver.solution(state))
            return _keep_best(best, params, loss, validation.patience), loss

        best, loss = when((blocks - 1 - block) % period == 0, validate, (best, unmeasured))
        status = _status(state.status, best.misses, validation.patience)
        return (state, best), Record(losses, loss, status)

    best = None
    if validation is not None:
        start = jax.tree.map(jnp.copy, state.params)  # the solver reuses its own buffers
        best = Best(start, held_out_loss(start), np.int32(0))
    if tables[0].traced:
        (state, best), records = jax.lax.scan(run_block, (state, best), np.arange(blocks))
    else:
        records = Record(
            np.full((blocks, plan.block), unmeasured),
            np.full(blocks, unmeasured),
            np.zeros(blocks, np.int32),
        )
        carry = (state, best)
        state, best = _drive(run_block, carry, records, plan, tables[0].mesh, checkpoint, label)
    history = _history(records, plan.steps, problem.baseline, validation is not None)
    return solver.solution(state) if best is None else best.params, history


def _drive(
    run_block: Callable,
    carry: Any,
    records: Record,
    plan: Plan,
    mesh: Any,
    checkpoint: Checkpoint | None,
    label: str | None,
) -> Any:
    """The scan, from Python, with a progress bar and checkpoints. Fills `records` in place."""
    from tqdm.auto import tqdm

    first = 0
    if checkpoint is not None:
        carry, saved, first = checkpoint.restore((carry, records, np.int32(0)))
        for column, values in zip(records, saved, strict=True):
            column[:] = values
        if not first:  # an unwritable folder should fail before any work is done
            checkpoint.save((carry, records, first))
    carry = replicated(carry, mesh)
    pending: list[tuple[int, Record]] = []
    done = first = int(first)

    def collect(leave: int) -> None:
        while len(pending) > leave:
            block, record = pending.pop(0)
            for column, value in zip(records, record, strict=True):
                column[block] = value
            bar.set_postfix(loss=f"{records.losses[block, 0]:.4g}", refresh=False)
            bar.update(min(plan.block, plan.steps - block * plan.block))

    initial = min(first * plan.block, plan.steps)
    with tqdm(desc=label, total=plan.steps, initial=initial, disable=label is None) as bar:
        # A stop is always seen one block late, so that all processes agree on when it came.
        while done < len(records.status) and not records.status[: max(done - 1, 0)].any():
            carry, record = run_block(carry, done)
            pending.append((done, record))
            done += 1
            collect(leave=1)  # the device works on this block while we read the next one's rows
            if checkpoint is not None and checkpoint.is_due():
                collect(leave=0)
                checkpoint.save((carry, records, np.int32(done)))
        collect(leave=0)
    if checkpoint is not None and done > first:
        checkpoint.save((carry, records, np.int32(done)))
    return carry


def _history(records: Record, planned: int, baseline: Any, validated: bool) -> History:
    # NumPy on concrete records, since JAX would compile this anew for each length of run.
    xp: Any = np if isinstance(records.status, np.ndarray) else jnp
    blocks, length = records.losses.shape
    stop = xp.where(records.status.any(), (records.status != 0).argmax(), blocks - 1)
    steps = xp.minimum((stop + 1) * length, planned)
    step = np.arange(planned)
    loss = xp.where(step < steps, records.losses.ravel()[:planned], np.nan)
    # A saturated model has a finite loss, but one far worse than at the start, or than a guess.
    recent = (step < steps) & (step >= steps - min(10, planned // 4 + 1))
    worse = xp.where(recent, loss, np.inf).min() > 1.5 * xp.maximum(loss[0], xp.asarray(baseline))
    status = xp.where(worse & (not validated), int(Status.DIVERGED), records.status[stop])
    measured = ((step + 1) % length == 0) | (step == planned - 1)
    validation = xp.where(measured & (step < steps), records.validation[step // length], np.nan)
    return History(loss, steps.astype("i"), status.astype("i"), validation if validated else None)


def shows_progress(progress: bool | None) -> bool:
    """By default, in a terminal or a notebook."""
    interactive = "ipykernel" in sys.modules or sys.stderr.isatty()
    return interactive if progress is None else progress
