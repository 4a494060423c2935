"""Choosing the consistency term's radius, by short runs that are scored on held-out labels."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core.models import Classifier
from jaxae.data import arrays, networks, settings, tables, values
from jaxae.inference import encode, predict
from jaxae.solvers.adam import Adam
from jaxae.training.classifiers import finetune, fit_head
from jaxae.training.history import History
from jaxae.training.trainers import AnySolver

SHARES = (1, 1 / 2, 1 / 4)  # of the largest radius; an eighth did next to nothing on six sets
FOLDS = 4
ENOUGH_HELD_OUT = 2000  # rows, after which no more folds are run
MAX_ROWS = 2**16  # pilots copy their rows, which may come from a memmap
MAX_SHORTENING = 20  # two pilots then cost a tenth of the run
MIN_STEPS = 150  # on those sets, enough to show the large harm that whole runs showed
# The term slows learning, so a pilot that is n times shorter than the run may lose n times this
# much accuracy. At n = 20 that is 2.5 points, where Fashion-MNIST's pilots lose 1 to 2.
TOLERANCE = 0.00125
LOST_ROWS = 10  # a class with fewer held-out rows can be missed altogether by chance


class _Fold(NamedTuple):
    start: Classifier
    training: np.ndarray
    held_out: np.ndarray


def largest_radius(x: np.ndarray) -> float:
    """A fifth of the rows' typical distance from their mean, which suits MNIST's images."""
    return float(x.var(0).sum() ** 0.5) / 5


def choose_radius(
    key: Array,
    classifier: Classifier,
    x: ArrayLike,
    y: ArrayLike,
    solver: AnySolver = Adam(),
    *,
    radius: float | None = None,
    unlabelled: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    **options: object,
) -> float | None:
    """The largest `radius` for `finetune` that does no harm on held-out labels, or None.

    Pass the classifier from `fit_head`, and the arguments that you will give `finetune`. It tries
    `radius` (by default, a fifth of the rows' typical distance from their mean), a half of it and
    a quarter, and takes the first that keeps up with no radius, both in accuracy and in the mean of
    the classes' accuracies. With None, leave `unlabelled` out of `finetune`.

    That takes 2 to 16 pilot runs. `Adam`'s have a twentieth of its `steps`, and at least 150; other
    solvers run in full. They write no checkpoint, and cannot run under `jit` or `vmap`.
    """
    checked = tables.checked(
        x, None, sample_weight, features=networks.features(classifier, classifier=True)
    )
    table, weight = (
        arrays.on_host(checked.examples.x, "x", "pilot runs are compared in Python"),
        checked.examples.weight,
    )
    classes = classifier.head.w.shape[1]
    labels = np.asarray(values.labels(y, len(table), classes)[0])
    largest = largest_radius(np.asarray(checked.sample(1024).x)) if radius is None else radius
    if len(table) < FOLDS or largest == 0:
        return None

    fold_key, pilot_key = jax.random.split(settings.key(key))
    folds = _folds(fold_key, classifier, table, labels)
    truth = np.concatenate([labels[fold.held_out] for fold in folds])
    solver, shortening = _shortened(solver)
    options = {"progress": False} | options | {"checkpoint": None, "callback": None}
    tune: Callable[..., tuple[Classifier, History]] = finetune

    def pilot(**term: object) -> np.ndarray:
        guesses = []
        for start, training, held_out in folds:
            known = table[training], labels[training]
            weights = None if weight is None else weight[training]
            with warnings.catch_warnings():  # a pilot that collapses is an answer, not a fault
                warnings.filterwarnings("ignore", ".*learnt nothing")
                model, _ = tune(
                    pilot_key, start, *known, solver, sample_weight=weights, **term, **options
                )
            guesses.append(predict(model, table[held_out]))
        return np.concatenate(guesses) == truth

    one_row = 1 / len(truth)  # with few labels, one more mistake is no evidence
    needed = _accuracies(pilot(), truth) - TOLERANCE * shortening - one_row
    for share in SHARES:
        correct = pilot(radius=share * largest, unlabelled=unlabelled)
        if (_accuracies(correct, truth) >= needed).all() and not _loses_a_class(correct, truth):
            return float(share * largest)
    return None


def _folds(key: Array, classifier: Classifier, x: np.ndarray, y: np.ndarray) -> list[_Fold]:
    """Splits that share out each class evenly, each with a head that has not seen its answers."""
    order_key, head_key = jax.random.split(key)
    order = np.asarray(jax.random.permutation(order_key, len(y)))[:MAX_ROWS]
    order = order[np.argsort(y[order], kind="stable")]
    classes, bias = classifier.head.w.shape[1], classifier.head.b is not None
    folds: list[_Fold] = []
    while len(folds) < FOLDS and sum(len(fold.held_out) for fold in folds) < ENOUGH_HELD_OUT:
        part = slice(len(folds), None, FOLDS)
        training = np.delete(order, part)
        codes = encode(classifier, x[training])
        fresh, _ = fit_head(
            head_key, (), codes, y[training], num_classes=classes, bias=bias, progress=False
        )
        folds.append(_Fold(classifier.replace(head=fresh.head), training, order[part]))
    return folds


def _shortened(solver: AnySolver) -> tuple[AnySolver, float]:
    """The pilots' solver, and how many times shorter it is."""
    if type(solver) is not Adam:  # an optax schedule cannot be squeezed
        return solver, 1
    steps = solver.steps or MIN_STEPS
    pilot_steps = min(steps, max(steps // MAX_SHORTENING, MIN_STEPS))
    return solver.replace(epochs=None, steps=pilot_steps), steps / pilot_steps


def _accuracies(correct: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Over rows, and over classes: only the second shows harm to a rare class."""
    return np.array([correct.mean(), np.mean([correct[y == c].mean() for c in np.unique(y)])])


def _loses_a_class(correct: np.ndarray, y: np.ndarray) -> bool:
    """A tie is no comfort if the pilot without a radius was too short to learn that class."""
    return any(not correct[y == c].any() for c in np.flatnonzero(np.bincount(y) >= LOST_ROWS))
