"""Checks of models."""

import jax
import numpy as np

from jaxae.core import activations, models, names
from jaxae.core.activations import Activation
from jaxae.core.models import Classifier, Dense
from jaxae.core.pytrees import Range, learnt
from jaxae.core.starts import Design
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer, required

# Tied sigmoid units explain 0.86 of the digits' variance at a spread of 1.1, and 0.61 at 4.3;
# 0.97 at a range of 0.3, and 0.73 at 0.03.
TIED_MOST_SPREAD, TIED_LEAST_RANGE = 2.0, 0.2

_HINTS = {
    "AutoencoderDetector": "use the estimator's own methods, or pass its detector_",
    "SignalModel": "use restore_signal, reconstruct_signal or anomaly_score",
}


def encoders(model: object, *, classifier: bool | None = False) -> tuple[Dense, ...]:
    """Checks an autoencoder or stack, a Classifier, or (None) either; returns its encoders."""
    parts, is_classifier = models.as_stack(model), isinstance(model, Classifier)
    if is_classifier:
        fits = classifier is not False
    else:
        layered = [hasattr(p, "encoders") and not isinstance(p, Classifier) for p in parts]
        fits = bool(parts) and all(layered) and not classifier
    if not fits:
        wanted = "a Classifier, from fit_head" if classifier else "an Autoencoder or a stack"
        got = ", ".join(type(part).__name__ for part in parts)
        hint = _HINTS.get(got, "trainers return (model, history)")
        raise ValueError(f"expected {wanted}, got ({got}); {hint}")
    layers = models.encoders(model)  # type: ignore[arg-type]
    units = None
    for depth, layer in enumerate(layers):
        if len(shape := layer.w.shape) != 2:
            raise ValueError("this model has a leading axis; take model[i], or use jax.vmap")
        if units not in (None, shape[0]):
            raise ValueError(
                f"layer {depth + 1} takes {shape[0]} features, but the layer below has "
                f"{units} units; stack layers from the input upwards"
            )
        units = shape[1]
    return layers


def features(model: object, *, classifier: bool | None = False) -> int:
    """Checks the model, and gives the width of its input."""
    layers = encoders(model, classifier=classifier) or models.layers_in(model)
    return layers[0].w.shape[0]


def trainable(model: object) -> None:
    """Checks a model of any kind."""
    for path, leaf in jax.tree.leaves_with_path(model):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float | int):
            raise ValueError(
                f"a model must be a pytree of arrays, but model{jax.tree_util.keystr(path)} is a "
                f"{type(leaf).__name__}; subclass flax.struct.PyTreeNode, and mark other fields "
                "with jaxae.core.static"
            )
    if not jax.tree.leaves(learnt(model)):
        raise ValueError("the model has no floating-point array to train")


def covers(output: Activation, value_range: Range, name: str = "x", slack: float = 1e-5) -> Range:
    """The range of some targets, which an output unit must be able to reach."""
    (low, high), (least, most) = activations.value_range(output), value_range
    return required(
        (least >= low - slack) & (most <= high + slack),
        value_range,
        lambda: (
            f"{name} ranges from {least:.6g} to {most:.6g}, but a {names.title(output)} output "
            f"covers only [{low}, {high}]; scale {name} into that range "
            f'(8-bit images: {name} / 255), or use output="linear" with error="squared" '
            "and tied=False"
        ),
    )


def suits_a_tie(design: Design, sample: Data, value_range: Range) -> None:
    """One matrix cannot both keep bounded units in their range and undo the data's units."""
    bounded = design.tied and any(map(activations.saturates, design.units))
    if not bounded or is_tracer(sample) or is_tracer(value_range[0]):
        return
    spread, (low, high) = np.sqrt(np.nanvar(np.asarray(sample, float), 0).mean()), value_range
    if spread > TIED_MOST_SPREAD or 0 < high - low < TIED_LEAST_RANGE:
        raise ValueError(
            f"x ranges from {low:.6g} to {high:.6g}, but tied weights with bounded units only "
            "train at a scale near 1; scale x into [0, 1] or to unit variance, or use tied=False"
        )
