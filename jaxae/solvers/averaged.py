"""Adam for runs that stop early, before they have fitted the noise in their data."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxae.core.pytrees import Scalar
from jaxae.data import settings
from jaxae.solvers.adam import EPSILON, MOMENTUM, SECOND_MOMENTUM, Adam, Descent
from jaxae.solvers.coordinates import Coordinates
from jaxae.solvers.protocol import Function, Metrics, Survey

RECENT = 4  # the average spans about the last quarter of the steps so far


class Averaging(NamedTuple):
    descent: Descent
    average: object
    taken: Array  # steps


class Averaged(Adam):
    """AdamW on the weights themselves, whose result is their running average.

    An input with a smaller spread is so learnt more slowly, and a stop at a high rate is no loss.
    `decay` shrinks the matrices. The other settings are `Adam`'s.
    """

    decay: Scalar = 0.0  # for each unit of rate

    longest_warm_up = 90  # steps, so that a long run shows early where it is going

    def checked(self) -> Self:
        return super().checked().replace(decay=settings.number("decay", self.decay))

    def transformation(self, steps: Array) -> optax.GradientTransformationExtraArgs:
        def matrices(params: optax.Params) -> object:
            return jax.tree.map(lambda leaf: leaf.ndim == 2, params)

        rate = self.schedule(steps)
        return optax.adamw(
            rate, MOMENTUM, SECOND_MOMENTUM, EPSILON, weight_decay=self.decay, mask=matrices
        )

    def init(self, model: object, survey: Survey) -> Averaging:  # type: ignore[override]
        descent = self._at_start(Coordinates(model), 1 / survey.scales.baseline, survey.steps)
        return Averaging(descent, descent.params, jnp.zeros_like(survey.metrics["loss"]))

    def trial(self, variables: Averaging) -> object:  # type: ignore[override]
        return super().trial(variables.descent)

    def solution(self, variables: Averaging) -> object:  # type: ignore[override]
        return variables.descent.coordinates.model(variables.average)

    def update(self, variables: Averaging, function: Function) -> tuple[Averaging, Metrics, Array]:  # type: ignore[override]
        descent, metrics, status = super().update(variables.descent, function)
        share = RECENT / (RECENT + variables.taken)
        average = optax.incremental_update(descent.params, variables.average, share)
        return Averaging(descent, average, variables.taken + 1), metrics, status


def overridden(usual: Averaged, given: Adam) -> Averaged:
    """A method's `usual` solver, with whichever settings were `given`."""
    chosen = {name: value for name, value in vars(given).items() if value is not None}
    return (usual if given.epochs is None else usual.replace(steps=None)).replace(**chosen)
