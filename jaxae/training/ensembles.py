"""Training the small members of an ensemble."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.data.compilation import threads_agree, tracing
from jaxae.data.tables import Table
from jaxae.training.history import History, Report, announce
from jaxae.training.run import Options, train
from jaxae.training.starting import Task

TOGETHER = 2  # the products of one such run are too small to keep two cores busy


def trained(tasks: Sequence[Task], options: Sequence[Options]) -> list[tuple[object, History]]:
    """`train` for each of these tasks, which differ only in their numbers and arrays."""
    if tracing(tasks):
        return _in_one_program(tasks, options[0])
    calls_user = options[0].callback or not all(isinstance(task.source, Table) for task in tasks)
    if calls_user or not threads_agree():
        return list(map(train, tasks, options))
    compiled, abandoned = threading.Event(), threading.Event()

    def stops(_: Report) -> bool:
        compiled.set()
        return abandoned.is_set()

    def run(task: Task, own: Options) -> tuple[object, History]:
        if task is not tasks[0]:
            compiled.wait()  # or both would compile the same programs
        try:
            return train(task, own._replace(callback=stops))
        finally:
            compiled.set()

    with ThreadPoolExecutor(TOGETHER) as pool:
        try:
            return list(pool.map(run, tasks, options))
        finally:
            abandoned.set()  # after Ctrl-C or an error


def _in_one_program(tasks: Sequence[Task], options: Options) -> list[tuple[object, History]]:
    first, structure = jax.tree.flatten(tasks[0])
    leaves = enumerate(zip(*map(jax.tree.leaves, tasks), strict=True))
    varying = {i: jnp.array(each) for i, each in leaves if any(a is not each[0] for a in each)}

    def run(own: dict[int, Array]) -> tuple[object, History]:
        task = jax.tree.unflatten(structure, [own.get(i, a) for i, a in enumerate(first)])
        return train(task, options)

    results = jax.lax.map(run, varying)
    announce(results[1].status, options.stage)
    return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(tasks))]
