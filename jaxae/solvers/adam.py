"""The default solver: Adam, with its settings chosen from the data."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxae.core.pytrees import Scalar, static
from jaxae.data import products, settings
from jaxae.data.chunks import power_of_two
from jaxae.solvers import coordinates
from jaxae.solvers.coordinates import Chart, Coordinates
from jaxae.solvers.protocol import Function, Metrics, Plan, Status, Survey

# These were tuned together with the coordinates' constants.
LEARNING_RATE = 0.018
MOMENTUM, SECOND_MOMENTUM = 0.8, 0.985
WARM_UP, LEAST_WARM_UP = 0.02, 4  # a share of the steps, and so many more
FEWEST_STEPS, MOST_STEPS = 520, 2000  # the first is what fine-tuning needs on MNIST
BATCH_SIZES = {2**14: 512, 2**12: 256, 0: 128}  # from so many rows up
WORK = 2**35  # rows times weights in a run: about a second on a CPU, which small models may use
EPSILON = 1e-10  # below any gradient of a loss that is divided by its baseline


class Descent(NamedTuple):
    params: object
    optimizer: optax.OptState
    coordinates: Chart
    unit: Scalar  # the loss is multiplied by this
    steps: Array


class Adam(struct.PyTreeNode):
    """The default solver: Adam in centred, scaled coordinates. None means chosen from the data.

    A run lasts `epochs` or `steps`; by default 520 to 2,000 steps, and at least one epoch.
    The rate warms up to `learning_rate` (0.018, in those coordinates), then falls linearly to zero.
    """

    epochs: int | None = static(None)
    batch_size: int | None = static(None)
    learning_rate: Scalar | None = None
    steps: int | None = static(None)

    narrows = True  # its layers' inputs are centred, and so safe in bfloat16
    longest_warm_up = math.inf  # steps

    @property
    def counts_epochs(self) -> bool:
        return self.steps is None

    def checked(self) -> Self:
        for name in ("epochs", "batch_size", "steps"):
            if getattr(self, name) is not None:
                settings.count(name, getattr(self, name))
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both set the length of the run; give one of them")
        rate = LEARNING_RATE if self.learning_rate is None else self.learning_rate
        return self.replace(learning_rate=settings.number("learning_rate", rate))

    def unscheduled(self) -> Self:
        return self.replace(epochs=None, batch_size=None, steps=None)

    def plan(self, rows: int | None, weights: int) -> Plan:
        if rows is None and self.epochs:
            raise ValueError("the stream's length is unknown, so it has no epochs; give steps")
        rows = rows or max(BATCH_SIZES)
        size = self.batch_size or next(b for least, b in BATCH_SIZES.items() if rows >= least)
        if self.epochs:
            return Plan(math.ceil(self.epochs * rows / min(size, rows)), size)
        usual = min(self._usual_steps(min(size, power_of_two(rows)) * weights), MOST_STEPS)
        return Plan(self.steps or max(math.ceil(rows / size), usual), size)

    def _usual_steps(self, work: int) -> int:
        return max(WORK // work, FEWEST_STEPS)

    def schedule(self, steps: Array) -> optax.Schedule:
        peak = LEARNING_RATE if self.learning_rate is None else self.learning_rate
        warm_up = jnp.minimum(WARM_UP * steps, self.longest_warm_up) + LEAST_WARM_UP

        def rate(step: Array) -> Array:
            warmth = jnp.minimum((step + 1) / warm_up, 1)
            # Your own loop may run on: it keeps the last step's rate.
            return peak * warmth * (1 - jnp.minimum(step, steps - 1) / steps)

        return rate

    def transformation(self, steps: Array) -> optax.GradientTransformationExtraArgs:
        return optax.adam(self.schedule(steps), MOMENTUM, SECOND_MOMENTUM, EPSILON)

    def init(self, model: object, survey: Survey) -> Descent:
        frame = coordinates.centred(model, survey, whiten=False)
        return self._at_start(frame, 1 / survey.scales.baseline, survey.steps)

    def _at_start(self, frame: Coordinates[object], unit: Scalar, steps: Array) -> Descent:
        params = frame.start()
        return Descent(params, self.transformation(steps).init(params), frame, unit, steps)

    def trial(self, variables: Descent) -> object:
        return variables.coordinates.model(variables.params)

    def solution(self, variables: Descent) -> object:
        return self.trial(variables)

    def update(self, variables: Descent, function: Function) -> tuple[Descent, Metrics, Array]:
        def evaluate(params: object) -> tuple[Array, Metrics]:
            value, metrics = function(variables.coordinates.model(params))
            return value * variables.unit, metrics

        both, params = jax.value_and_grad(evaluate, has_aux=True), variables.params
        (value, metrics), gradient = (
            products.narrowed(both, params) if self.narrows else both(params)
        )
        updates, optimizer = self.transformation(variables.steps).update(
            gradient,
            variables.optimizer,
            variables.params,
            value=value,
            grad=gradient,
            value_fn=lambda params: evaluate(params)[0],
        )
        params = variables.coordinates.moved(variables.params, updates)
        status = jnp.where(jnp.isfinite(value), 0, Status.DIVERGED)
        return variables._replace(params=params, optimizer=optimizer), metrics, status
