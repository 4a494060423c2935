"""Any optax optimizer as a solver."""

from typing import Self

import chex
import jax
import optax
from jax import Array

from jaxae.core.pytrees import static
from jaxae.solvers.adam import Adam, Descent
from jaxae.solvers.coordinates import Coordinates
from jaxae.solvers.protocol import Solver, Survey

type Optimizer = optax.GradientTransformation | optax.MultiSteps
_KINDS = optax.GradientTransformation, optax.MultiSteps


class Optax(Adam):
    """Your own optax `optimizer`, on the model's own weights, with Adam's batching.

    Passing the optimizer itself as a solver is short for `Optax(optimizer=optimizer)`. It is given
    `value`, `grad` and `value_fn` on the minibatch. A schedule-free one returns its average.
    """

    optimizer: Optimizer | None = static(None)

    narrows = False

    def checked(self) -> Self:
        if not isinstance(self.optimizer, _KINDS):
            raise ValueError("Optax needs an optimizer, as in Optax(optimizer=optax.sgd(0.1))")
        if self.learning_rate is not None:
            raise ValueError("Optax takes no learning_rate; give it to the optimizer")
        return super().checked().replace(learning_rate=None)

    def transformation(self, steps: Array) -> optax.GradientTransformationExtraArgs:
        if isinstance(self.optimizer, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(self.optimizer.init, self.optimizer.update)
        return optax.with_extra_args_support(self.optimizer)

    def init(self, model: object, survey: Survey) -> Descent:
        """Refuses an optimizer that needs more than the loss and its gradient."""
        zero = survey.metrics["loss"]
        try:
            start = self._at_start(Coordinates(model), 1.0, survey.steps)
            moved = jax.eval_shape(lambda: self.update(start, lambda _: (zero, {}))[0].params)
            chex.assert_trees_all_equal_shapes(moved, start.params)
        except (TypeError, ValueError, AttributeError, AssertionError) as error:
            name = self.transformation(survey.steps).init.__qualname__.split(".")[0]
            raise ValueError(
                f"this optax optimizer ({name}) needs more than the weights, the loss and its "
                f"gradient, as lookahead and dpsgd do ({error}); choose another"
            ) from error
        return start

    def solution(self, variables: Descent) -> object:
        """A schedule-free optimizer takes its gradients at one point, and answers with another."""
        params = variables.params
        for part in filter(
            _is_schedule_free, jax.tree.leaves(variables.optimizer, _is_schedule_free)
        ):
            average = optax.contrib.schedule_free_eval_params(part, params)
            params = variables.coordinates.moved(average, optax.tree.zeros_like(average))
        return variables.coordinates.model(params)


def _is_schedule_free(state: object) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)


def as_solver(given: Solver | Optimizer) -> Solver:
    solver = Optax(optimizer=given) if isinstance(given, _KINDS) else given
    if not isinstance(solver, Solver) or isinstance(solver, type):
        raise ValueError(f"solver must be Adam(), LBFGS() or an optax optimizer, got {solver!r}")
    return solver.checked()
