"""What the loop repeats: a block of steps, then perhaps a look at the validation rows."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.data.arrays import Data
from jaxae.data.compilation import STEPS, jit, set_up, when
from jaxae.data.examples import Block
from jaxae.data.protocols import Batching, Reader
from jaxae.solvers.protocol import Metrics, Status
from jaxae.training import whole
from jaxae.training.step import State, as_row, step

VALIDATIONS = 40  # at most, evenly spaced over a run


class Best(NamedTuple):
    model: object
    loss: Array
    misses: Array


class Progress(NamedTuple):
    state: State[object]
    best: Best | None


class Record(NamedTuple):
    """What a block leaves behind, with one row a step."""

    metrics: Data  # [steps, metrics], in the order of their names
    validation: Array  # NaN unless it was measured at the block's end


@jit(STEPS, donated=(0,))
def _run_block(state: State[object], block: Block, blank: Data) -> tuple[State[object], Array]:
    def one(i: Array, carry: tuple[State[object], Array]) -> tuple[State[object], Array]:
        state, metrics = step(carry[0], block.at(i))
        return state, carry[1].at[i].set(as_row(metrics)[0])

    return jax.lax.fori_loop(0, block.steps, one, (state, jnp.asarray(blank)))


@set_up()
def _judged(
    best: Best, status: Array, model: object, loss: Array, patience: int
) -> tuple[Best, Array]:
    better = (loss < best.loss) & (best.misses < patience)
    challenger, holder = Best(model, loss, 0), best._replace(misses=best.misses + 1)  # type: ignore[arg-type]
    best = jax.tree.map(lambda new, old: jnp.where(better, new, old), challenger, holder)
    stops = (status == 0) & (best.misses >= patience)
    return best, jnp.where(stops, jnp.int32(Status.STOPPED_EARLY), status)


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs the blocks of one run. With no `Block` of minibatches, a step is on all the rows."""

    batching: Batching
    training: Reader
    validation: Reader | None
    patience: int
    metrics: Metrics  # zeros

    @property
    def blocks(self) -> int:
        return math.ceil(self.batching.steps / self.batching.block)

    def blank(self, steps: int) -> np.ndarray:
        return np.full((steps, len(self.metrics)), np.nan, self.metrics["loss"].dtype)

    def first(self, state: State[object]) -> Progress:
        if self.validation is None:
            return Progress(state, None)
        return Progress(state, Best(state.model, self.blank(1)[0, 0], np.int32(0)))  # type: ignore[arg-type]

    def begun(self, progress: Progress, block: Block | None = None) -> Progress:
        """With the start's validation loss, which is found while the first block compiles."""
        state, best = progress
        if best is None:
            return progress
        if block is not None and self.training.layout.mesh is None:
            _run_block.expect(state, block, self.blank(self.batching.block))
        return Progress(state, best._replace(loss=self._held_out_loss(state, best.model)))

    def _held_out_loss(self, state: State[object], model: object) -> Array:
        """Always under the same noise, and with any schedule at its end, so that checks compare."""
        assert self.validation is not None
        objective = state.context.objective.for_validation()
        context = state.context.replace(objective=objective, precision="highest", hold=None)
        return whole.metrics(context, model, self.batching.steps - 1, self.validation)["loss"]

    def advance(
        self, progress: Progress, block: Block | None, end: int | Array
    ) -> tuple[Progress, Record]:
        """`end` is the step at which the block ends."""
        state, best = progress
        rows: Data
        if block is None:
            # Python stops calling when the run stops, but a scan does not.
            running = not self.training.layout.traced or state.status == 0
            stopped: tuple[State[object], Data] = state, self.blank(1)
            state, rows = when(running, lambda: whole.step(state, self.training), stopped)
        else:
            state, rows = _run_block(state, block, self.blank(self.batching.block))
        unmeasured = self.blank(1)[0, 0]
        if best is None:
            return Progress(state, None), Record(rows, unmeasured)

        def validate() -> tuple[Best, Array, Array]:
            assert best is not None
            loss = self._held_out_loss(state, model := state.model)
            kept, status = _judged(best, state.status, model, loss, self.patience)
            return kept, status, loss

        to_come = (self.batching.steps - end + self.batching.block - 1) // self.batching.block
        due = (to_come % math.ceil(self.blocks / VALIDATIONS) == 0) | (
            state.status != 0 if block is None else False
        )
        best, status, loss = when(due, validate, (best, state.status, unmeasured))
        return Progress(state.replace(status=status), best), Record(rows, loss)
