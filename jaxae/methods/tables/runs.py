"""What the runs on a table share: their samples, their length and their early stopping."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxae.data.examples import Examples
from jaxae.data.tables import Table
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged, overridden
from jaxae.training import ensembles
from jaxae.training.history import History
from jaxae.training.run import Options
from jaxae.training.starting import Task

SAMPLE_ROWS = 8192
BATCH_SIZES = {2**15: 512, 2**13: 256, 0: 0}  # at least these, from so many rows up
FEWEST_STEPS, MOST_STEPS, FEWEST_EPOCHS = 1024, 2048, 3
CHECK_STEPS, PATIENCE = 32, 8  # a small table may be overfitted within 64 steps


def sample(cells: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    return np.asarray(Table(Examples(cells, None, weight), (0, 0)).at_most(SAMPLE_ROWS))


def planned(given: Adam, rows: int, usual: Averaged, most_rows: float = math.inf) -> Averaged:
    """With the `usual` settings for a few thousand rows, unless others were `given`.

    A run goes past its fewest steps and epochs only while it has seen fewer than `most_rows`.
    """
    size = next(
        max(size, usual.batch_size or 0) for least, size in BATCH_SIZES.items() if rows >= least
    )
    solver = overridden(usual.replace(batch_size=size), given).checked()
    if solver.epochs is None and solver.steps is None:
        epochs = math.ceil(FEWEST_EPOCHS * rows / (solver.batch_size or size))
        wanted = int(min(rows / 16, MOST_STEPS, most_rows / size))
        solver = solver.replace(steps=max(FEWEST_STEPS, wanted, epochs))
    return solver


def key_from(rng: np.random.Generator) -> Array:
    return jax.random.key(rng.integers(2**31))


def seed_from(rng: np.random.Generator) -> Array:
    return jax.device_put(rng.integers(2**32, dtype=np.uint32))


def trained(tasks: Sequence[Task], stage: str) -> list[tuple[object, History]]:
    options = Options(stage, PATIENCE, progress=False, warns=False, block=CHECK_STEPS)
    return ensembles.trained(tasks, [options] * len(tasks))
