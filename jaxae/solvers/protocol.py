"""What a solver is given, and what the training step asks of it."""

import enum
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

from jax import Array

from jaxae.core.batch import Scales

type Metrics = dict[str, Array]  # "loss", and whatever else the loss reports
type Function = Callable[[object], tuple[Array, Metrics]]  # of the model


class Status(enum.IntEnum):
    """Why training stopped."""

    FINISHED = 0
    CONVERGED = 1
    STOPPED_EARLY = 2
    LINE_SEARCH_FAILED = 3
    DIVERGED = 4
    LEARNT_NOTHING = 5
    STOPPED_BY_CALLBACK = 6
    STREAM_FAILED = 7


class Plan(NamedTuple):
    """How a solver wants to be run."""

    steps: int
    batch_size: int | None  # None: every step is on all the rows
    sample_rows: int = 1024  # for the survey
    hold: int = 1  # steps for which the noise and the schedules stand still
    precision: Literal["highest"] | None = None  # of the loss's products; None is the caller's


class Survey(NamedTuple):
    """What was learnt of the problem by running the model on a sample of the data."""

    inputs: Mapping[int, Array]  # of each layer that ran, in that order, by its `layers_in` index
    target: Array
    scales: Scales
    steps: Array
    metrics: Metrics  # zeros
    varies: Callable[[], Array]  # whether the function changes from step to step


@runtime_checkable
class Solver[Variables](Protocol):
    """A pytree of settings. `init` and `update` are pure, and are compiled by the caller."""

    @property
    def counts_epochs(self) -> bool:
        """Whether it expects to see the rows again, rather than to take what comes."""

    def checked(self) -> Self: ...

    def plan(self, rows: int | None, weights: int) -> Plan:
        """For so many `rows`, if that is known, and a model with so many `weights`."""

    def unscheduled(self) -> Self:
        """Without the settings that only `plan` reads, so that they cause no compilation."""

    def init(self, model: object, survey: Survey) -> Variables: ...

    def trial(self, variables: Variables) -> object:
        """The model at which `update` will next evaluate the function."""

    def update(self, variables: Variables, function: Function) -> tuple[Variables, Metrics, Array]:
        """One step. Also gives the metrics to report, and a `Status` that is 0 to go on."""

    def solution(self, variables: Variables) -> object:
        """The model so far."""
