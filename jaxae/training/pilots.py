"""Choosing among a few keys by how their runs begin."""

import os
from collections.abc import Callable

import jax
from jax import Array

from jaxae.core.seeds import seed_of
from jaxae.data.compilation import tracing
from jaxae.training.checkpoints import Checkpoint

PILOTS = 3


def best_key(
    key: Array,
    cost: Callable[[Array], float],
    inputs: object,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Array:
    """Of `key` and a few more, that of least `cost`; or that of the `fit` in `checkpoint`.

    If the key or the runs' other `inputs` are traced, no run can stop early, and it is `key`.
    """
    if tracing(key, inputs):
        return key
    keys = [key, *(jax.random.fold_in(key, i) for i in range(1, PILOTS))]
    if checkpoint is not None:
        saved = [Checkpoint(checkpoint, "fit", {"key": seed_of(own)}) for own in keys]
        if saved[0].path.exists():  # `fit` will refuse another run's
            return next((own for own, s in zip(keys, saved, strict=True) if s.agrees()), key)
    return min(keys, key=cost)
