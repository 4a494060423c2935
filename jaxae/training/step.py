"""The state of a run, and the one step that moves it."""

import contextlib
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core.batch import Batch, TrainingLoss
from jaxae.core.pytrees import Range, Scalar, float_type, static
from jaxae.core.seeds import GOLDEN
from jaxae.data import arrays, tables
from jaxae.data.compilation import jit
from jaxae.data.examples import Examples
from jaxae.solvers.protocol import Function, Metrics, Solver
from jaxae.training.surveys import measured

T = TypeVar("T")

# A running mean spans about so many rows, but at most the last eighth of the steps so far.
MEAN_ROWS, RECENT = 4096, 8


class Context(struct.PyTreeNode):
    """What turns examples into a loss. It stays the same through a run."""

    objective: TrainingLoss
    seed: Array
    value_range: Range
    rows: Array  # in all the data; infinite if unknown
    mean_weight: Array
    hold: int | None = static(1)  # steps on one draw of the noise; None keeps the first for ever
    precision: str | None = static(None)
    code: str | None = static(None)  # a checksum of what the user's functions compute

    def batch(self, examples: Examples, model: object, step: int | Array) -> Batch:
        seed = self.seed
        if self.hold is not None:
            step = step // self.hold * self.hold
            seed += jnp.asarray(step, jnp.uint32) * GOLDEN
        return examples.batch(seed, float_type(model), step, self.value_range)

    def precisely(self) -> contextlib.AbstractContextManager[object]:
        if self.precision is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.precision)


class State(Generic[T], struct.PyTreeNode):  # noqa: UP046 (flax 0.11 needs this order)
    """Everything that `step` needs, from `init_state`. It is a pytree.

    `model` is the model so far, and `step` counts the steps taken. `status` is a `Status`; once it
    is not 0, the run has converged or diverged, and the count stands still.
    """

    variables: object
    solver: Solver
    context: Context
    step: Array
    status: Array
    means: Metrics | None = None  # over the last few steps, for a loss that has `finished`
    features: int = static(0)
    needs_target: bool = static(False)
    needs_unlabelled: bool = static(False)

    @property
    def model(self) -> T:
        return _solution(self)


@jit({})
@jax.default_matmul_precision("highest")
def _solution(state: State[object]) -> object:
    model = state.solver.solution(state.variables)
    if state.means is None:
        return model
    return state.context.objective.finished(model, state.means)  # type: ignore[attr-defined]


def as_row(metrics: Metrics) -> Array:
    """[1, metrics], in the order of their names."""
    return jnp.stack([metrics[name] for name in sorted(metrics)])[None]


def updated[T](
    state: State[T], function: Function, share: Scalar = 1.0
) -> tuple[State[T], Metrics]:
    """The solver's step on any function of the model. It has at least a `share` in the means."""
    with state.context.precisely():
        variables, metrics, status = state.solver.update(state.variables, function)
    if state.means is not None:
        share = jnp.maximum(share, RECENT / (RECENT + state.step)).astype(metrics["loss"].dtype)
        state = state.replace(means=optax.incremental_update(metrics, state.means, share))
    running = state.status == 0
    status = jnp.where(running, status, state.status).astype(state.status.dtype)
    return state.replace(variables=variables, step=state.step + running, status=status), metrics


def step[T](
    state: State[T],
    x: ArrayLike | tuple[ArrayLike | None, ...] | Examples,
    unlabelled: ArrayLike | None = None,
) -> tuple[State[T], Metrics]:
    """One step of the solver on the rows `x`, or on `(x, target)` or `(x, target, weight)`.

    The metrics are `"loss"` and each of its terms, before the step. This is pure, and checks only
    shapes, so `jax.lax.scan(jaxae.step, state, batches)` works; it compiles once for each shape.
    """
    if not isinstance(state, State):
        raise ValueError(f"step takes the state from init_state first; got {type(state).__name__}")
    if not isinstance(x, Examples):
        several = isinstance(x, tuple | list) and hasattr(x[0], "shape") and len(x[0].shape) > 1  # type: ignore[union-attr]
        x = tables.as_examples(*(x if several else (x,)), features=state.features).for_device()  # type: ignore[misc]
        if state.needs_target and x.target is None:
            raise ValueError("init_state was given a target, so each step needs (x, target)")
        if state.needs_unlabelled != (unlabelled is not None):
            raise ValueError("give unlabelled rows to both init_state and each step, or to neither")
    if unlabelled is not None:
        others = tables.as_examples(unlabelled, features=state.features, name="unlabelled")
        x = x.replace(unlabelled=others.for_device())
    return _step(state, arrays.owned(x))


@jax.jit
def _step[T](state: State[T], examples: Examples) -> tuple[State[T], Metrics]:
    context = state.context

    def function(model: object) -> tuple[Array, Metrics]:
        batch = context.batch(examples, model, state.step)
        sampling = jnp.maximum(1 - examples.rows / context.rows, 0).astype(batch.weight.dtype)
        value, metrics = measured(context.objective, model, batch.replace(sampling=sampling))
        if examples.weight is None:
            return value, metrics
        # A batch counts for as much as it weighs, so that the gradient is right on average.
        heft = examples.weights(value.dtype)[1] / (examples.rows * context.mean_weight)
        return value * heft.astype(value.dtype), metrics

    return updated(state, function, len(examples.x) / (len(examples.x) + MEAN_ROWS))
