"""Checking a loss against the model and the data that it is to be used with."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxae.core import activations, models, names
from jaxae.core.activations import Activation
from jaxae.core.batch import Loss, TrainingLoss
from jaxae.core.models import Autoencoder
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Scalar, is_off
from jaxae.core.starts import Design
from jaxae.core.supervision import Regression, Supervision
from jaxae.core.trimming import Trimmed
from jaxae.data import arrays, networks, settings, sources, values
from jaxae.data.arrays import Axes
from jaxae.data.compilation import is_tracer, marked, required
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.data.tables import Table

type Validation = Rows | tuple[Rows | None, ...]


class Output(NamedTuple):
    unit: Activation
    width: int


class Needs(NamedTuple):
    """What a loss and its model need of the data. None is no constraint."""

    features: int | None = None
    gaps: bool = False
    output: Output | None = None
    classes: int | None = None
    slack: float = 1e-5  # by which targets may pass the output's range
    axes: Axes = None
    supervised: bool = False  # so that there must be a target, which is called y

    def opened(
        self, x: Rows, target: Rows | None = None, weight: Rows | None = None, name: str = "x"
    ) -> Source:
        label = name.replace("x", "y" if self.supervised else "target")
        options = {"features": self.features, "gaps": self.gaps, "name": name, "target_name": label}
        source = sources.opened(x, target, weight, axes=self.axes, **options)  # type: ignore[arg-type]
        if self.classes is not None:
            return source.then(functools.partial(with_labels, self.classes, label))
        return source.then(functools.partial(self._with_targets, name, label))

    def validation(self, given: Validation | None, like: Source | None = None) -> Source | None:
        if given is None:
            return None
        several = isinstance(given, tuple) or (
            self.supervised and isinstance(given, list) and len(given) == 2
        )
        parts = tuple(given) if several else (given,)  # type: ignore[arg-type]
        if not 1 <= len(parts) <= 3 or (
            self.supervised and not several and not sources.is_stream(given)
        ):
            wanted = "a pair, (x, y)" if self.supervised else "x or (x, target)"
            raise ValueError(f"validation must be {wanted}, with any weights as a third entry")
        source = self._replace(output=None).opened(*parts, name="validation x")  # type: ignore[misc]
        if like and like.head.examples.target is not None and source.head.examples.target is None:
            raise ValueError("x has a target, so validation must be a tuple, (x, target)")
        # Held-out rows that were scaled by the training rows' range may fall somewhat outside it.
        return self._replace(slack=1.0).opened(source, name="validation x").repeatable()

    def _with_targets(self, name: str, label: str, table: Table) -> Table:
        target = table.examples.target
        if self.output is None:
            return table
        if target is None:
            if self.supervised:
                raise _no_target(label)
            if table.features != self.output.width:
                raise ValueError(
                    f"the model has {self.output.width} outputs but {name} has {table.features} "
                    "features; pass a target"
                )
            return table.replace(
                value_range=networks.covers(self.output.unit, table.value_range, name, self.slack)
            )
        target = target[:, None] if target.ndim == 1 else target
        if target.shape[1:] != (self.output.width,):
            raise ValueError(
                f"{label} has shape {target.shape} but the model has {self.output.width} outputs. "
                f"If a stream gives {name} with labels, drop them: (x for x, _ in stream)"
            )
        values.float32_holds(target, label)
        reach = networks.covers(
            self.output.unit, values.value_range(target, label, self.gaps), label, self.slack
        )
        table = table.replace(value_range=marked(table.value_range, reach))
        overflows = target.dtype.kind != "f" and target.dtype.itemsize == 8  # JAX's int32
        return table.with_target(arrays.floats(target) if overflows else target)


def with_labels(classes: int, name: str, table: Table) -> Table:
    return table.with_target(labels_of(table, classes, name)[0])


def labels_of(table: Table, classes: int | None, name: str = "y") -> tuple[arrays.Data, int]:
    if table.examples.target is None:
        raise _no_target(name)
    return values.labels(table.examples.target, table.rows, classes, name)


def targets_of(table: Table) -> arrays.Data:
    """A sample of a regressor's, [rows, targets]."""
    if table.examples.target is None:
        raise _no_target("y")
    return arrays.floats(table.sample(1024).target).reshape(1024, -1)  # type: ignore[arg-type]


def _no_target(name: str) -> ValueError:
    return ValueError(f"{name} is missing; pass it, or a stream of pairs (x, y)")


def for_model[T](objective: Loss[T] | Objective, model: T) -> tuple[TrainingLoss, Needs]:
    """The loss, with the checks of a built-in one. Of a user's own, nothing is assumed."""
    loss = names.loss(objective)
    networks.trainable(model)
    if isinstance(loss, Supervision):
        features = networks.features(model, classifier=True)
        return supervision(loss), for_head(loss, features, models.layers_in(model)[-1].w.shape[1])
    if isinstance(loss, Trimmed):
        inner, needs = for_model(_wrapped(loss), model)  # type: ignore[misc]
        return settings.numbers_of(loss).replace(objective=inner), needs
    if not isinstance(loss, Objective):
        return loss, Needs(gaps=getattr(objective, "gaps", False))
    encoders = networks.encoders(model)
    features, last = encoders[0].w.shape[0], models.decoders(model)[-1]
    output = Output(last.unit, last.w.shape[1])
    if loss.emphasis is not None and output.width != features:
        raise ValueError("emphasis weighs the inputs' entries, so it needs a target as wide as x")
    if loss.contraction is not None and not all(layer.is_affine for layer in encoders):
        raise ValueError(
            "contraction needs x W + b, but a subclass of Dense computes something else"
        )
    loss = for_units(loss, [(layer.unit, layer.w.shape[1]) for layer in encoders], last.unit)
    return loss, Needs(features, names.noise(loss.noise).leaves_gaps, output)


def for_design(
    objective: Loss[Autoencoder] | Objective, design: Design, adapts: bool
) -> tuple[TrainingLoss, Scalar, bool]:
    """The loss of a layer to come, where to start its sigmoid units, and whether it takes gaps."""
    loss, (unit, output) = names.loss(objective), design.units
    if isinstance(loss, Trimmed):
        inner, code_mean, gaps = for_design(_wrapped(loss), design, adapts)
        return settings.numbers_of(loss).replace(objective=inner), code_mean, gaps
    if not isinstance(loss, Objective):
        return loss, 0.5, getattr(objective, "gaps", False)
    loss = for_units(loss.for_output(output) if adapts else loss, [(unit, design.hidden)], output)
    code_mean = loss.code_mean(0)
    return loss, code_mean + 0.5 * (code_mean == 0), names.noise(loss.noise).leaves_gaps


def _wrapped(loss: Trimmed) -> Objective:
    if not isinstance(loss.objective, Objective):
        raise ValueError("Trimmed takes an Objective first, as in Trimmed(Objective(0.3), 0.1)")
    return loss.objective


def require_use_of(unlabelled: Rows | None, loss: TrainingLoss) -> None:
    """A loss of the user's own is checked when it is traced."""
    if unlabelled is not None and isinstance(loss, Supervision) and loss.radius is None:
        raise ValueError("unlabelled rows need a radius, and a minibatch solver such as Adam")
    if unlabelled is not None and isinstance(loss, Objective | Trimmed):
        raise ValueError("an Objective needs no labels, so put the unlabelled rows in x")


def for_head(loss: Supervision, features: int, outputs: int) -> Needs:
    if isinstance(loss, Regression):
        return Needs(features, output=Output(activations.LINEAR, outputs), supervised=True)
    return Needs(features, classes=outputs, supervised=True)


def supervision(loss: Supervision) -> Supervision:
    if names.noise(loss.noise).leaves_gaps:
        raise ValueError('a classifier has no fill for noise="missing"; use "mask"')
    if isinstance(loss, Regression) and not is_off(loss.label_smoothing):
        raise ValueError("a regressor has no labels to smooth; leave out label_smoothing")
    return _without_zeros(settings.numbers_of(loss), "dropout")


def for_units(
    objective: Objective, layers: Sequence[tuple[Activation, int]], output: Activation
) -> Objective:
    """The objective with its settings checked, by themselves and against each layer's units."""
    noise, needed = names.noise(objective.noise), names.error(objective.error).output
    objective = settings.numbers_of(objective)
    if needed not in (None, output):
        raise ValueError(
            f'{objective.error} needs output="{names.title(needed)}", '
            f'got {names.title(output)!r}; or use "squared"'
        )
    if objective.emphasis is not None and noise.touches_all:
        raise ValueError("Gaussian noise touches every entry, so none has emphasis; leave it out")
    for unit, width in layers:
        if objective.contraction is not None and not _is_elementwise(unit, width):
            raise ValueError("contraction needs an activation that treats each unit by itself")
        if not activations.is_probability(unit):
            objective = _without_kl(objective, names.title(unit))
    return _without_zeros(objective, "weight_decay", "l1", "contraction", "sparsity_weight")


def _without_zeros[BuiltIn: (Objective, Supervision)](loss: BuiltIn, *weights: str) -> BuiltIn:
    """Under `jit`, a term or a noise of weight 0 would still be compiled and computed."""
    noise = names.noise(loss.noise)
    weights += ("corruption",) if noise.is_probability and not noise.leaves_gaps else ()
    return loss.replace(**{name: None for name in weights if is_off(getattr(loss, name))})


def _without_kl(objective: Objective, title: str) -> Objective:
    weight = objective.sparsity_weight
    return objective.replace(
        sparsity_weight=required(
            weight is None or (not callable(weight) and weight == 0),
            weight,
            lambda: (
                f"KL sparsity (sparsity_weight) needs sigmoid units, got {title}; use an L1 "
                'penalty, Objective(l1=...), or activation="top-k"; or if yours stay within '
                "(0, 1), say so with jaxae.core.Elementwise(function, (0, 1))"
            ),
        )
    )


def _is_elementwise(unit: Activation, width: int) -> bool:
    """Whether moving the first unit leaves the others still. A traced answer cannot refuse."""
    if names.title(unit) != "custom":
        return True
    a, first = np.linspace(1, -1, width, dtype="f")[None], np.eye(1, width, dtype="f")
    moved = jax.jvp(unit, (a,), (first,))[1][0, 1:]
    return is_tracer(moved) or not moved.any()
