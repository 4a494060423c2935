"""What a trainer reports."""

import contextlib
import contextvars
import enum
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import struct


class Status(enum.IntEnum):
    """Why training stopped."""

    FINISHED = 0
    CONVERGED = 1
    STOPPED_EARLY = 2
    LINE_SEARCH_FAILED = 3
    DIVERGED = 4
    LEARNT_NOTHING = 5


REASONS = {
    Status.FINISHED: "finished all its steps",
    Status.CONVERGED: "converged: the loss no longer falls at this floating-point precision",
    Status.STOPPED_EARLY: "stopped early: the validation loss no longer falls",
    Status.LINE_SEARCH_FAILED: "found no step downhill, and kept the last good weights; try Adam",
    Status.DIVERGED: (
        "diverged: the loss blew up; lower the learning rate, or rescale the data. "
        "Under jit, vmap or sweep, a plain call will name any mistake in the inputs"
    ),
    Status.LEARNT_NOTHING: (
        "learnt nothing: it does no better than the mean of its targets; lower weight_decay and "
        "the other penalties, scale the data, or train for longer"
    ),
}


class History(struct.PyTreeNode):
    """The record of one run.

    - `loss`: the training loss at each step (for Adam, on its minibatch); NaN after a stop.
    - `steps`: how many steps were taken.
    - `status`: a `Status`, as an integer. `reason` says it in words.
    - `validation`: with validation data, its loss at the steps where it was measured, else NaN.
    """

    loss: Any
    steps: Any
    status: Any
    validation: Any = None

    @property
    def reason(self) -> Any:
        """Why training stopped: a string, or a list of them for a vmapped run."""
        return np.array([REASONS[status] for status in Status])[np.asarray(self.status)].tolist()


_overheard: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def overhearing() -> Iterator[list[Any]]:
    """Lists the traced status of each run in the block, whether or not its caller keeps it."""
    token = _overheard.set(statuses := [])
    try:
        yield statuses
    finally:
        _overheard.reset(token)


def announce(status: Any, name: str) -> None:
    """Raises if a run diverged, and warns if it learnt nothing. `status` may have a case axis."""
    if isinstance(status, jax.core.Tracer):
        if (statuses := _overheard.get()) is not None:
            statuses.append(status)
        return
    for bad in (Status.DIVERGED, Status.LEARNT_NOTHING):
        if (cases := np.flatnonzero(np.asarray(status) == bad)).size:
            message = f"training {name}{cases.tolist() if np.ndim(status) else ''} {REASONS[bad]}"
            if bad == Status.DIVERGED:
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)
