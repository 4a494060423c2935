"""What a trainer reports."""

import contextlib
import contextvars
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxae.data.compilation import is_tracer
from jaxae.solvers.protocol import Status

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
    Status.STOPPED_BY_CALLBACK: "stopped because the callback returned True",
    Status.STREAM_FAILED: "stopped because the stream ended early, or gave a bad array",
}


class History(struct.PyTreeNode):
    """The record of one run.

    - `loss`: the training loss at each step (for Adam, on its minibatch); NaN after a stop.
    - `steps`: how many steps were taken.
    - `status`: a `Status`, as an integer. `reason` says it in words.
    - `validation`: with validation data, its loss at the steps where it was measured, else NaN.
    - `terms`: like `loss`, for each of its terms and metrics, by name.
    """

    loss: Array
    steps: Array
    status: Array
    validation: Array | None = None
    terms: Mapping[str, Array] = struct.field(default_factory=dict)

    @property
    def reason(self) -> str | list[str]:
        """Why training stopped: a string, or a list of them for a vmapped run."""
        return np.array([REASONS[status] for status in Status])[np.asarray(self.status)].tolist()


class Report(NamedTuple):
    """What a `callback` is given: after every step of `LBFGS`, and every 64 or fewer of `Adam`.

    - `step`, `model`: the steps taken so far, and the model after them.
    - `metrics`: `"loss"` and each of its terms, as means since the last report; and `"validation"`
      if that was just measured.
    - `stage`: `"fit"`, `"layer 1"`, `"head"` and so on.
    """

    step: int
    model: object
    metrics: dict[str, float]
    stage: str


type Callback = Callable[[Report], object]

_overheard = contextvars.ContextVar[list[Array] | None]("statuses", default=None)


@contextlib.contextmanager
def overhearing() -> Iterator[list[Array]]:
    """Lists the traced status of each run in the block, whether or not its caller keeps it."""
    statuses: list[Array] = []
    token = _overheard.set(statuses)
    try:
        yield statuses
    finally:
        _overheard.reset(token)


def announce(status: Array | np.ndarray, name: str, warns: bool = True) -> None:
    """Raises if a run diverged, and warns if it learnt nothing. `status` may have a case axis."""
    if is_tracer(status):
        if (statuses := _overheard.get()) is not None:
            statuses.append(jnp.asarray(status))
        return
    for bad in (Status.DIVERGED, Status.LEARNT_NOTHING):
        if (cases := np.flatnonzero(np.asarray(status) == bad)).size:
            message = f"training {name}{cases.tolist() if np.ndim(status) else ''} {REASONS[bad]}"
            if bad == Status.DIVERGED:
                raise ValueError(message)
            if warns:
                warn(message)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_frames_to_the_caller())


def _frames_to_the_caller() -> int:
    """Python shows a warning once for each line, so the line must be the user's, not ours."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return len(list(itertools.takewhile(lambda name: name.startswith("jaxae."), modules)))
