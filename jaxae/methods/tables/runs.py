"""What the runs on a table share: their samples, their length and their early stopping."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from jaxae.data.examples import Examples
from jaxae.data.tables import Table
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged
from jaxae.training.history import History, Report
from jaxae.training.run import Options, train
from jaxae.training.starting import Task

SAMPLE_ROWS = 8192
BATCH_SIZES = {2**15: 512, 2**13: 256, 0: 0}  # at least these, from so many rows up
FEWEST_STEPS, MOST_STEPS, FEWEST_EPOCHS = 1024, 2048, 3
TOGETHER = 2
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
    given = given.replace(
        batch_size=size if given.batch_size is None else given.batch_size,
        learning_rate=usual.learning_rate if given.learning_rate is None else given.learning_rate,
    ).checked()
    if given.epochs is None and given.steps is None:
        epochs = math.ceil(FEWEST_EPOCHS * rows / (given.batch_size or size))
        wanted = int(min(rows / 16, MOST_STEPS, most_rows / size))
        given = given.replace(steps=max(FEWEST_STEPS, wanted, epochs))
    return Averaged(**vars(given), decay=usual.decay)


def key_from(rng: np.random.Generator) -> Array:
    return jax.random.key(rng.integers(2**31))


def seed_from(rng: np.random.Generator) -> Array:
    return jax.device_put(rng.integers(2**32, dtype=np.uint32))


def trained(tasks: Sequence[Task], stage: str) -> list[tuple[object, History]]:
    """Two at a time, since the products of one such run are too small to keep two cores busy."""
    compiled, abandoned = threading.Event(), threading.Event()
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def stops(_: Report) -> bool:
        compiled.set()
        return abandoned.is_set()

    def run(task: Task) -> tuple[object, History]:
        if task is not tasks[0]:
            compiled.wait()  # or both would compile the same programs
        options = Options(stage, PATIENCE, stops, progress=False, warns=False, block=CHECK_STEPS)
        try:
            with jax.default_device(device):  # which is set for one thread
                return train(task, options)
        finally:
            compiled.set()

    with ThreadPoolExecutor(TOGETHER) as pool:
        try:
            return list(pool.map(run, tasks))
        finally:
            abandoned.set()  # after Ctrl-C or an error
