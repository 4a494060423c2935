"""What a loss is given, and what it gives back."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxae.core import seeds
from jaxae.core.pytrees import Range, Scalar, Setting, at_step


class Batch(struct.PyTreeNode):
    """Rows, and what goes with them.

    - `x`: [rows, features]. `target`: what each row should give; by default, `x` itself.
    - `weight`: each row's share, summing to 1. Average over rows with `mean`.
    - `seeds`: one a row, new at each step. `keys` holds them as keys for `jax.random`.
    - `step`: the step of training, at which `now` reads a schedule.
    - `value_range`: the lowest and highest value in all the data.
    - `sampling`: for a minibatch, the share of all the rows that it leaves out.
    - `unlabelled`: a second batch, of rows that have no target. It may differ in length.
    """

    x: Array
    target: Array
    weight: Array
    seeds: Array
    step: int | Array = 0
    value_range: Range | None = None
    sampling: Scalar | None = None
    unlabelled: "Batch | None" = None

    @property
    def keys(self) -> Array:
        return seeds.keys(self.seeds)

    @property
    def observed(self) -> Array:
        """Which entries of the target are not NaN."""
        return ~jnp.isnan(self.target)

    def noise(self, width: int, draw: int = 0) -> Array:
        """[rows, width] numbers of mean 0 and variance 1, independent for each `draw`.

        They are bell-shaped, within ±3.5. On a CPU that is far quicker than `jax.random.normal`.
        """
        return seeds.bell(seeds.derive(self.seeds, draw), width).astype(self.x.dtype)

    def now(self, setting: Setting) -> Scalar:
        """A number as it is, and a schedule's value at this step."""
        return at_step(setting, self.step)

    def mean(self, values: Array) -> Array:
        """The weighted mean over rows, [rows, ...] -> [...]."""
        mean = jnp.tensordot(self.weight, values, 1, precision="highest")
        return mean.astype(jnp.result_type(values, self.x))

    def pooled_mean(self, values: Array, pooled: Array | None) -> Array:
        """`mean`, or for one chunk of the data the `pooled` mean, with this chunk's gradient.

        The mean over chunks of any function of it, and of its gradient, is then that of the whole.
        """
        mean = self.mean(values)
        return mean if pooled is None else stop_gradient(pooled) + (mean - stop_gradient(mean))


class Aux(NamedTuple):
    """What a loss reports beside its value.

    - `terms`, `metrics`: named numbers for the history; the terms are those that add up to it.
    - `pooled`: means over rows on which the loss depends nonlinearly. Where the data is taken in
      chunks, a first pass averages them, and a second gives them back to the loss.
    """

    terms: Mapping[str, Array] = {}
    metrics: Mapping[str, Array] = {}
    pooled: object = None


class Loss[Model](Protocol):
    """Any function, or callable pytree, `loss(model, batch, pooled) -> (value, Aux)`.

    It may leave out the `pooled` argument, and may return the value alone, or a dict of terms in
    place of `Aux`. Each number may instead be one a row, of which the weighted mean is taken.

    For a running statistic, report it as a metric and give the loss a method
    `finished(model, means)`. What that returns, from the recent means of the metrics, is the model
    that callbacks, validation and the caller get. If that model is to be judged by another loss,
    return it from a method `for_validation()`.
    """

    def __call__(self, model: Model, batch: Batch, pooled: object = None) -> tuple[Array, Aux]: ...


class Scales(NamedTuple):
    """What a solver can use to choose its units."""

    baseline: Scalar  # about the loss of a model that has learnt nothing
    code_means: tuple[Scalar, ...] = ()  # where the loss will take each layer's outputs, unless 0


@runtime_checkable
class TrainingLoss[Model](Protocol):
    """A loss with all that the trainers ask of one. `names.loss` gives any other the defaults."""

    def __call__(self, model: Model, batch: Batch, pooled: object = None) -> tuple[Array, Aux]: ...

    @property
    def ignores_padding(self) -> bool:
        """Whether rows of zero weight are sure to have no effect, so that shapes can be reused."""

    def scales(self, model: Model, batch: Batch) -> Scales:
        """Must call each layer of the model on inputs like those that it will train on."""

    def for_validation(self) -> "TrainingLoss[Model]": ...

    def beats_a_constant(self, model: Model, batch: Batch) -> Array:
        """Whether the model does better than the best output that ignores its input."""


LEAST_GAIN = 0.002  # of what there is to learn: a margin for rounding and a solver's noise
