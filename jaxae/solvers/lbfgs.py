"""Full-batch L-BFGS: optax's two-loop recursion, with a guarded line search around it.

A step is one evaluation of the loss, accepted or not. So the data can be streamed, the loss is
compiled once, and a vmapped run costs no extra evaluations.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxae.core.pytrees import static
from jaxae.data import settings
from jaxae.solvers import coordinates
from jaxae.solvers.coordinates import Coordinates
from jaxae.solvers.protocol import Function, Metrics, Plan, Status, Survey

HOLD = 20  # steps on one draw of the noise, since a line search needs a fixed function
PATIENCE = 12  # steps without progress before the memory is cleared; as many again, and we stop
WHITENING_ROWS = 4096  # twice the widest layer that is whitened
# The usual safeguards of a line search.
ARMIJO = 1e-4  # the share of the predicted fall that a step must reach
SHRINKAGE = 0.1, 0.5  # the limits on how a rejected step is shortened
LEAST_CURVATURE = 0.1  # of that predicted, below which Powell's damping sets in
# A fall within a few roundings of the loss, or of this least size of it, is no progress; and a
# trial within LEVEL times that has converged, not failed.
ROUNDINGS, SMALLEST_LOSS, LEVEL = 4, 1e-3, 100


class Point(NamedTuple):
    params: object
    value: Array  # over the baseline; infinite when it must be evaluated afresh
    gradient: Array
    metrics: Metrics


class Line(NamedTuple):
    point: Point  # the last good one
    direction: Array
    length: Array  # the next trial is params + length * direction
    memory: optax.ScaleByLBFGSState


class Search(NamedTuple):
    line: Line
    coordinates: Coordinates[object]
    baseline: Array
    varies: Array
    step: Array
    idle: Array


class LBFGS(struct.PyTreeNode):
    """Full-batch L-BFGS for at most `steps` evaluations, keeping `memory` curvature pairs.

    `precondition` whitens each layer's inputs, as a change of variables; without it this is the
    textbook's plain L-BFGS. The loss never rises, except every 20 steps, when the noise is drawn
    again and any schedule moves on.
    """

    steps: int = static(400)
    memory: int = static(20)
    precondition: bool = static(True)

    counts_epochs = True

    def checked(self) -> Self:
        steps, memory = (settings.count(name, getattr(self, name)) for name in ("steps", "memory"))
        return self.replace(steps=steps, memory=memory)

    def unscheduled(self) -> Self:
        return self.replace(steps=0)

    def plan(self, rows: int | None, weights: int) -> Plan:
        # A line search needs all of float32.
        return Plan(self.steps, None, WHITENING_ROWS, HOLD, "highest")

    def init(self, model: object, survey: Survey) -> Search:
        frame = (
            coordinates.centred(model, survey, True) if self.precondition else Coordinates(model)
        )
        params = frame.start()
        zeros = jnp.zeros_like(ravel_pytree(params)[0])
        value, length, baseline = jnp.array([jnp.inf, 1, survey.scales.baseline], zeros.dtype)
        memory = optax.scale_by_lbfgs(self.memory).init(zeros)
        line = Line(Point(params, value, zeros, survey.metrics), zeros, length, memory)
        return Search(line, frame, baseline, survey.varies(), *jnp.zeros(2, jnp.int32))

    def trial(self, variables: Search) -> object:
        return variables.coordinates.model(_moved(variables.line))

    def solution(self, variables: Search) -> object:
        return variables.coordinates.model(variables.line.point.params)

    def update(self, variables: Search, function: Function) -> tuple[Search, Metrics, Array]:
        old, params = variables.line, _moved(variables.line)
        evaluate = jax.value_and_grad(
            lambda p: function(variables.coordinates.model(p)), has_aux=True
        )
        (value, metrics), gradient = evaluate(params)
        value, gradient = value / variables.baseline, ravel_pytree(gradient)[0] / variables.baseline
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        new = _searched(old, Point(params, value, gradient, metrics), finite)

        fresh, best = jnp.isinf(old.point.value), new.point.value
        resolution = (
            ROUNDINGS * jnp.finfo(best.dtype).eps * jnp.maximum(jnp.abs(best), SMALLEST_LOSS)
        )
        progressed = ~fresh & (old.point.value - best > resolution)
        redraw = variables.varies & ((variables.step + 1) % HOLD == 0)
        idle = jnp.where(progressed | redraw, 0, variables.idle + 1)
        level = finite & (value - best <= LEVEL * resolution)
        stalled = jnp.where(level, Status.CONVERGED, Status.LINE_SEARCH_FAILED)
        status = jnp.select([fresh & ~finite, idle >= 2 * PATIENCE], [Status.DIVERGED, stalled])
        restart = redraw | (idle == PATIENCE)
        line = new._replace(
            point=new.point._replace(value=jnp.where(restart, jnp.inf, best)),
            length=jnp.where(restart, 0, new.length),
        )
        reported = jax.tree.map(lambda a, b: jnp.where(fresh, a, b), metrics, new.point.metrics)
        return variables._replace(line=line, step=variables.step + 1, idle=idle), reported, status


def _moved(line: Line) -> object:
    flat, unflatten = ravel_pytree(line.point.params)
    return unflatten(flat + line.length * line.direction)


def _searched(old: Line, trial: Point, finite: Array) -> Line:
    """A new line from the trial point if that is far enough downhill; else a shorter step."""
    slope = old.length * old.point.gradient @ old.direction

    def accept() -> Line:
        direction, memory = _direction(old, trial, slope)
        return Line(trial, direction, jnp.ones_like(old.length), memory)

    def backtrack() -> Line:  # to the minimum of a parabola
        shrink = jnp.nan_to_num(-slope / (2 * (trial.value - old.point.value - slope)))
        return old._replace(length=old.length * jnp.clip(shrink, *SHRINKAGE))

    downhill = finite & (trial.value <= old.point.value + ARMIJO * jnp.minimum(slope, 0))
    return jax.lax.cond(downhill, accept, backtrack)


def _direction(old: Line, new: Point, slope: Array) -> tuple[Array, optax.ScaleByLBFGSState]:
    """Adds the last step to the memory, or clears it after a restart, and finds the next."""
    # Powell's damping: blend the change in gradient with what the model predicted, −t g,
    # until the pair's curvature is safely positive.
    change, predicted = new.gradient - old.point.gradient, -old.length * old.point.gradient
    curvature, expected = old.length * change @ old.direction, -old.length * slope
    damped = (1 - LEAST_CURVATURE) * expected / (expected - curvature)
    share = jnp.where(curvature < LEAST_CURVATURE * expected, damped, 1)
    fresh = jnp.isinf(old.point.value)
    memory = old.memory._replace(
        updates=new.gradient - (share * change + (1 - share) * predicted),
        count=jnp.where(fresh, 0, old.memory.count),
        weights_memory=jnp.where(fresh, 0, old.memory.weights_memory),
    )
    recursion = optax.scale_by_lbfgs(len(memory.weights_memory))
    ascent, memory = recursion.update(new.gradient, memory, ravel_pytree(new.params)[0])
    return -ascent, memory
