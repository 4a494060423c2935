"""What the runs on a table share: their samples, their length and their early stopping."""

import math

import jax
import numpy as np
from jax import Array

from jaxae.data.examples import Examples
from jaxae.data.tables import Table
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged
from jaxae.training.history import History
from jaxae.training.run import Options, train
from jaxae.training.starting import Task

SAMPLE_ROWS = 8192
BATCH_SIZES = {2**15: 512, 2**13: 256, 0: 0}  # at least these, from so many rows up
FEWEST_STEPS, MOST_STEPS, FEWEST_EPOCHS = 1024, 2048, 3
CHECK_STEPS, PATIENCE = 32, 8  # a small table may be overfitted within 64 steps


def sample(cells: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    return np.asarray(Table(Examples(cells, None, weight), (0, 0)).at_most(SAMPLE_ROWS))


def planned(given: Adam, rows: int, batch_size: int, rate: float, decay: float) -> Averaged:
    """With these settings for a table of a few thousand rows, unless others were `given`."""
    size = next(max(size, batch_size) for least, size in BATCH_SIZES.items() if rows >= least)
    given = given.replace(
        batch_size=size if given.batch_size is None else given.batch_size,
        learning_rate=rate if given.learning_rate is None else given.learning_rate,
    ).checked()
    if given.epochs is None and given.steps is None:
        epochs = math.ceil(FEWEST_EPOCHS * rows / (given.batch_size or size))
        given = given.replace(steps=max(FEWEST_STEPS, min(rows // 16, MOST_STEPS), epochs))
    return Averaged(**vars(given), decay=decay)


def key_from(rng: np.random.Generator) -> Array:
    return jax.random.key(rng.integers(2**31))


def seed_from(rng: np.random.Generator) -> Array:
    return jax.device_put(rng.integers(2**32, dtype=np.uint32))


def trained(task: Task, stage: str) -> tuple[object, History]:
    return train(task, Options(stage, PATIENCE, progress=False, warns=False, block=CHECK_STEPS))
