"""Choosing among a few keys by how their runs begin, with no labels to judge them."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxae.data.compilation import tracing

PILOTS = 3


def typical_key(key: Array, guesses: Callable[[Array], Array], inputs: object) -> Array:
    """The key whose `guesses` differ least from the others'. It shares any majority's mistake.

    If the key or the runs' other `inputs` are traced, no run can stop early, and it is `key`.
    """
    if tracing(key, inputs):
        return key
    keys = [key, *(jax.random.fold_in(key, i) for i in range(1, PILOTS))]
    found = np.array([guesses(own) for own in keys])
    return keys[(found[:, None] != found).sum((1, 2)).argmin()]
