"""Full-batch L-BFGS: optax's two-loop recursion, with a guarded line search around it.

A step is one evaluation of the loss, accepted or not. So the data can be streamed, the loss is
compiled once, and a vmapped run costs no extra evaluations.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxae import checks
from jaxae.batches import Batch, Table
from jaxae.compilation import HOT, jit
from jaxae.history import Status
from jaxae.models import static
from jaxae.noise import derive
from jaxae.problem import Plan, Problem, when

HOLD_NOISE = 20  # steps on one draw of the noise, since a line search needs a fixed function
PATIENCE = 12  # steps without progress before the memory is cleared; as many again, and we stop


class State(NamedTuple):
    params: Any  # the last good point
    value: Array  # there; infinite when it must be evaluated afresh
    gradient: Array
    direction: Array
    length: Array  # the next trial is params + length * direction
    memory: Any
    idle: Array
    status: Array


class LBFGS(struct.PyTreeNode):
    """Full-batch L-BFGS for at most `steps` evaluations, keeping `memory` curvature pairs.

    `precondition` whitens each layer's inputs, as a change of variables; without it this is the
    textbook's plain L-BFGS. The loss never rises, except when the noise is drawn again.
    """

    steps: int = static(400)
    memory: int = static(20)
    precondition: bool = static(True)

    precision: ClassVar[str | None] = "highest"  # a line search needs all of float32

    @property
    def coordinates(self) -> str:
        return "whitened" if self.precondition else "plain"

    def checked(self) -> Self:
        return self.replace(
            steps=checks.count("steps", self.steps), memory=checks.count("memory", self.memory)
        )

    def unscheduled(self) -> Self:
        return self.replace(steps=0)

    def plan(self, count: int, features: int, weights: int) -> Plan:
        return Plan(self.steps, 1, count)

    def start(self, params: Any) -> State:
        zeros = jnp.zeros_like(ravel_pytree(params)[0])
        value, length = (jnp.array(v, zeros.dtype) for v in (jnp.inf, 1))
        memory = optax.scale_by_lbfgs(self.memory).init(zeros)
        return State(params, value, zeros, zeros, length, memory, *jnp.zeros(2, jnp.int32))

    def solution(self, state: State) -> Any:
        return state.params

    def advance(
        self,
        problem: Problem,
        state: State,
        tables: list[Table],
        seed: Array,
        step: Any,
        plan: Plan,
    ) -> tuple[State, Array]:
        (table,) = tables
        seed = derive(seed, step // HOLD_NOISE)
        model, blank = _trial(problem, state)

        def evaluate() -> Any:
            pooled = blank[2] and table.mean(_statistics, (problem, model), seed, blank[2])
            return table.mean(_value_and_grad, (problem, model, pooled), seed, blank[:2])

        evaluation = when(state.status == 0, evaluate, blank[:2])
        return _update(problem, state, *evaluation, (step + 1) % HOLD_NOISE == 0)


def _moved(state: State) -> Any:
    flat, unflatten = ravel_pytree(state.params)
    return unflatten(flat + state.length * state.direction)


@jit({})
def _trial(problem: Problem, state: State) -> tuple[Any, Any]:
    """The model to evaluate next, and zeros shaped as its value, gradient and statistics."""
    model = problem.model(_moved(state))
    return model, jax.tree.map(jnp.zeros_like, (state.value, model, problem.statistics))


def _statistics(args: Any, batch: Batch) -> Any:
    problem, model = args
    return problem.loss(model, problem.settings, [batch], None)[1]


def _value_and_grad(args: Any, batch: Batch) -> Any:
    problem, model, pooled = args
    return problem.value_and_grad(model, [batch], pooled)


@jit(HOT, donate_argnums=1)
def _update(
    problem: Problem, old: State, value: Array, model_gradient: Any, redraw: Any
) -> tuple[State, Array]:
    trial = _moved(old)
    gradient = ravel_pytree(jax.vjp(problem.model, trial)[1](model_gradient))[0] / problem.baseline
    value = value / problem.baseline
    slope = old.length * old.gradient @ old.direction
    fresh, running = jnp.isinf(old.value), old.status == 0
    finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()

    def accept() -> State:
        direction, memory = _direction(old, ravel_pytree(trial)[0], gradient, slope, fresh)
        return State(trial, value, gradient, direction, jnp.ones_like(value), memory, *old[-2:])

    def backtrack() -> State:  # to the minimum of a parabola, within safe limits
        shrink = jnp.nan_to_num(-slope / (2 * (value - old.value - slope)))
        return old._replace(length=old.length * jnp.clip(shrink, 0.1, 0.5))

    downhill = running & finite & (value <= old.value + 1e-4 * jnp.minimum(slope, 0))
    new = jax.lax.cond(downhill, accept, backtrack)

    resolution = 4 * jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(new.value), 1e-3)
    progressed = ~fresh & (old.value - new.value > resolution)
    redraw &= problem.noisy
    idle = jnp.where(progressed | redraw, 0, old.idle + 1)
    level = finite & (value - new.value <= 100 * resolution)
    stalled = jnp.where(level, Status.CONVERGED, Status.LINE_SEARCH_FAILED)
    status = jnp.select(
        [~running, fresh & ~finite, idle >= 2 * PATIENCE], [old.status, Status.DIVERGED, stalled]
    )
    restart = redraw | (idle == PATIENCE)
    return new._replace(
        value=jnp.where(restart, jnp.inf, new.value),
        length=jnp.where(restart, 0, new.length),
        idle=idle,
        status=status.astype(jnp.int32),
    ), new.value[None] * problem.baseline


def _direction(old: State, point: Array, gradient: Array, slope: Array, fresh: Array) -> Any:
    """Adds the last step to the memory (or clears it, if `fresh`), and finds the next."""
    # Powell's damping: blend the change in gradient with what the model predicted, −t g,
    # until the pair's curvature is safely positive.
    change, predicted = gradient - old.gradient, -old.length * old.gradient
    curvature, expected = old.length * change @ old.direction, -old.length * slope
    share = jnp.where(curvature < 0.1 * expected, 0.9 * expected / (expected - curvature), 1)
    memory = old.memory._replace(
        updates=gradient - (share * change + (1 - share) * predicted),
        count=jnp.where(fresh, 0, old.memory.count),
        weights_memory=jnp.where(fresh, 0, old.memory.weights_memory),
    )
    ascent, memory = optax.scale_by_lbfgs(len(memory.weights_memory)).update(
        gradient, memory, point
    )
    return -ascent, memory
