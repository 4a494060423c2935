"""Minibatch solvers: Adam with its settings chosen from the data, or any optax optimizer."""

import functools
import math
from typing import Any, ClassVar, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxae import checks, rows
from jaxae.batches import Block, Table
from jaxae.compilation import HOT, jit, on_cpu
from jaxae.history import Status
from jaxae.models import static
from jaxae.problem import Plan, Problem

LEARNING_RATE = 0.018
WARM_UP = 0.02  # of the steps


class State(NamedTuple):
    params: Any
    optimizer: Any
    status: Array


class Adam(struct.PyTreeNode):
    """The default solver: Adam in centred, scaled coordinates. None means chosen from the data.

    A run lasts `epochs` or `steps`; by default 520 to 2,000 steps, and at least one epoch.
    The rate warms up to `learning_rate` (0.018, in those coordinates), then falls linearly to zero.
    """

    epochs: int | None = static(None)
    batch_size: int | None = static(None)
    learning_rate: Any = None
    steps: int | None = static(None)

    coordinates: ClassVar[str] = "scaled"
    precision: ClassVar[str | None] = None  # the device's fast default, or the caller's choice

    def checked(self) -> Self:
        for name in ("epochs", "batch_size", "steps"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both set the length of the run; give one of them")
        rate = LEARNING_RATE if self.learning_rate is None else self.learning_rate
        return self.replace(learning_rate=checks.number("learning_rate", rate))

    def unscheduled(self) -> Self:
        """Without the settings that only `plan` reads, so that they cause no compilation."""
        return self.replace(epochs=None, batch_size=None, steps=None)

    def plan(self, count: int, features: int, weights: int) -> Plan:
        """The schedule for `count` rows of `features`, and a model with so many `weights`."""
        batch_size = self.batch_size or (512 if count >= 2**14 else 256 if count >= 2**12 else 128)
        work = min(batch_size, rows.power_of_two(count)) * weights
        if self.steps is not None:
            steps = self.steps
        elif self.epochs is None:  # a small model can afford more steps
            steps = max(math.ceil(count / batch_size), min(max(2**35 // work, 520), 2000))
        else:
            steps = math.ceil(self.epochs * count / min(batch_size, count))
        # A block is short enough to answer Ctrl-C, and its rows are a small part of memory.
        room = 1 if on_cpu() else 16
        block = min(64, room * 2**22 // (batch_size * features), room * 2**33 // work)
        return Plan(steps, max(1, block), batch_size)

    def transformation(self, steps: Any) -> optax.GradientTransformation:
        def rate(step: Any) -> Any:
            warmth = jnp.minimum((step + 1) / (WARM_UP * steps + 4), 1)
            return self.learning_rate * warmth * (1 - step / steps)

        return optax.adam(rate, b1=0.8, b2=0.985, eps=1e-10)

    def start(self, params: Any) -> State:
        return State(params, self.transformation(1).init(params), jnp.int32(Status.FINISHED))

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
        blocks = [table.block(seed, step, plan.block, plan.batch_size) for table in tables]
        return _run_block(self.unscheduled(), problem, state, blocks, plan.steps)


class Optax(Adam):
    """Your own optax `optimizer`, on the model's own weights, with Adam's batching.

    Passing the optimizer itself as a solver is short for `Optax(optimizer=optimizer)`.
    """

    optimizer: Any = static(None)

    coordinates: ClassVar[str] = "plain"

    def checked(self) -> Self:
        if not is_optimizer(self.optimizer):
            raise ValueError("Optax needs an optimizer, as in Optax(optimizer=optax.sgd(0.1))")
        if self.learning_rate is not None:
            raise ValueError("Optax takes no learning_rate; give it to the optimizer")
        return super().checked().replace(learning_rate=None)

    def transformation(self, steps: Any) -> optax.GradientTransformation:
        if isinstance(self.optimizer, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(self.optimizer.init, self.optimizer.update)
        return optax.with_extra_args_support(self.optimizer)

    def start(self, params: Any) -> State:
        """Refuses an optimizer that needs more than the loss and its gradient."""
        try:
            state, zero = super().start(params), jnp.zeros((), jax.tree.leaves(params)[0].dtype)
            extras = {"value": zero, "grad": params, "value_fn": lambda _: zero}
            update = functools.partial(self.transformation(1).update, **extras)
            updates = jax.eval_shape(update, params, state.optimizer, params)[0]
            chex.assert_trees_all_equal_shapes(updates, params)
        except (TypeError, ValueError, AttributeError, AssertionError) as error:
            name = self.optimizer.update.__qualname__.split(".")[0]
            raise ValueError(
                f"this optax optimizer ({name}) needs more than the weights, the loss and its "
                f"gradient, as lookahead and dpsgd do ({error}); choose another"
            ) from error
        return state

    def solution(self, state: State) -> Any:
        """A schedule-free optimizer takes its gradients at one point, and answers with another."""
        parts = jax.tree.leaves(state.optimizer, _is_schedule_free)
        for part in filter(_is_schedule_free, parts):
            return optax.contrib.schedule_free_eval_params(part, state.params)
        return state.params


def is_optimizer(value: Any) -> bool:
    return isinstance(value, optax.GradientTransformation | optax.MultiSteps)


def _is_schedule_free(state: Any) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)


@jit(HOT, donate_argnums=2)
def _run_block(
    solver: Adam, problem: Problem, state: State, blocks: list[Block], steps: Any
) -> tuple[State, Array]:
    optimizer = solver.transformation(steps)
    unit = 1 if solver.coordinates == "plain" else 1 / problem.baseline

    def step(i: Array, carry: Any) -> Any:
        params, moments, losses = carry
        batches = [block.batch(i) for block in blocks]

        def loss(params: Any) -> Array:
            return problem.loss(problem.model(params), problem.settings, batches, None)[0]

        value, gradient = jax.value_and_grad(loss)(params)
        gradient = jax.tree.map(lambda g: g * unit, gradient)
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        updates, moments = optimizer.update(gradient, moments, params, **extras)
        return optax.apply_updates(params, updates), moments, losses.at[i].set(value)

    length = len(blocks[0].index)
    carry = state.params, state.optimizer, jnp.zeros(length, problem.baseline.dtype)
    count = jnp.minimum(length, steps - blocks[0].first_step)
    params, moments, losses = jax.lax.fori_loop(0, count, step, carry)
    status = jnp.where(jnp.isfinite(losses).all(), state.status, jnp.int32(Status.DIVERGED))
    return State(params, moments, status), losses
