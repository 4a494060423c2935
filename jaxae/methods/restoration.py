"""Filling gaps."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxae import inference
from jaxae.core import models
from jaxae.core.models import Model
from jaxae.data import arrays, chunks, frames, networks, provenance
from jaxae.data.arrays import Data


def denoised(model: Model, x: Array) -> Array:
    return models.output(model, models.fill_gaps(model, x))


def _restored(model: Model, x: Array) -> Array:
    return jnp.where(jnp.isnan(x), denoised(model, x), x)


def restore(model: Model, x: ArrayLike) -> Data:
    """`x` with its NaN entries filled by the model, and the others exactly as they were.

    Train the model with `noise="missing"`, or else `"mask"`, at about the share that is missing.
    """
    provenance.check_names(model, frames.names(x))
    filled = inference.run(_restored, model, x, networks.features(model), gaps=True)
    return chunks.observed_from(arrays.array(x), filled)
