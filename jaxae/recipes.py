"""Named, complete configurations, and the pipeline that runs one."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxae import inference
from jaxae.core import names, seeds
from jaxae.core.models import Classifier, Stack
from jaxae.core.objective import Objective
from jaxae.core.pytrees import static
from jaxae.data import arrays, chunks, provenance, settings, tables, values
from jaxae.data.columns import read_table
from jaxae.datasets import Dataset
from jaxae.methods.ladder.fitting import fit_ladder
from jaxae.methods.radius import choose_radius, largest_radius
from jaxae.solvers.adam import FEWEST_STEPS, Adam
from jaxae.solvers.lbfgs import LBFGS
from jaxae.training.classifiers import finetune, fit_head
from jaxae.training.evaluation import loss
from jaxae.training.history import History
from jaxae.training.trainers import pretrain

type Scale = float | np.ndarray  # for all columns, or for each


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Layer sizes, the pretraining objective, and the keyword arguments of each trainer."""

    hidden: tuple[int, ...]
    objective: Objective
    pretrain: dict[str, Any]
    fit_head: dict[str, Any]
    finetune: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class LadderRecipe:
    """Layer sizes, or None to choose them from the data; and other arguments of `fit_ladder`."""

    hidden: tuple[int, ...] | None = None
    fit_ladder: dict[str, Any] = dataclasses.field(default_factory=dict)


type AnyRecipe = Recipe | LadderRecipe


class AtMost(float):
    """A recipe's radius that `train` may lower or drop, by `choose_radius`.

    The mark is on the number, so that any radius that is put in its place is used as given.
    """


class _Brief(Adam):
    """Stops sooner than the default, which must allow for models that are slower to converge."""

    fewest: int = static(400)

    def _usual_steps(self, work: int) -> int:
        return max(2**32 // work, self.fewest)


_TEXTBOOK_DECAY = 3e-3
_TEXTBOOK = Objective(sparsity=0.1, sparsity_weight=3.0, weight_decay=_TEXTBOOK_DECAY)


def sparse(data: Dataset) -> Recipe:
    """The textbook's model and pretraining objective, on the tuned path."""
    # The error sums over features. With fewer than MNIST's, the same decay would erase the weights.
    weight_decay = _TEXTBOOK_DECAY * min(1, data.x.shape[1] / 784)
    return Recipe(
        (200, 200),
        _TEXTBOOK.replace(weight_decay=weight_decay),
        pretrain={"solver": _Brief()},
        fit_head={"solver": Adam(steps=400)},
        finetune={"solver": _Brief(fewest=FEWEST_STEPS), "label_smoothing": 0.1},
    )


def ufldl(data: Dataset) -> Recipe:
    """Stanford's UFLDL tutorial, faithfully."""
    long, short = (LBFGS(steps, memory=100, precondition=False) for steps in (400, 100))
    return Recipe(
        (200, 200),
        _TEXTBOOK,
        pretrain={"solver": long, "start": "textbook"},
        fit_head={"solver": short, "weight_decay": 3e-3, "bias": False},
        finetune={"solver": short, "weight_decay": 3e-3},
    )


def denoising(data: Dataset) -> Recipe:
    """Tied ReLU layers under masking noise, then a long fine-tuning with a consistency term."""
    shift, scale = _scaling(data)
    sample = np.asarray(tables.checked(data.x).sample(1024).x)
    radius = AtMost(largest_radius(_scaled(sample, shift, scale)))
    steps = min(max(len(data.x) // 3, 500), 10_000)
    return Recipe(
        (1000, 500),
        Objective(corruption=0.5, error="cross_entropy"),
        pretrain={"tied": True, "activation": "relu", "solver": Adam(steps=min(steps, 1000))},
        fit_head={},
        finetune={"solver": Adam(None, 256, 0.005, steps), "dropout": 0.1, "radius": radius},
    )


def ladder(data: Dataset) -> LadderRecipe:
    """A ladder network, which takes its settings from the data."""
    return LadderRecipe()


RECIPES: dict[str, Callable[[Dataset], AnyRecipe]] = {
    recipe.__name__: recipe for recipe in (sparse, ufldl, denoising, ladder)
}


class Result(NamedTuple):
    """`model` takes rows in the data's units; `stack` takes `(x - shift) / scale`.

    A ladder's stack is empty.
    """

    model: Classifier
    stack: Stack
    histories: dict[str, History]
    metrics: dict[str, Any]
    shift: Scale
    scale: Scale


def _scaling(data: Dataset) -> tuple[Scale, Scale]:
    """What maps the training rows, but for wild values, into [0, 1]. Pixels share one scale."""
    low, high = values.value_range(data.x)
    if low >= 0 and 0.5 < high <= 1:
        return 0.0, 1.0
    columns, _ = read_table(data.x.reshape(-1, 1) if data.image_shape else data.x)
    low, high = columns.values(np.stack([columns.low, columns.high])).astype(np.float32)
    scale = np.where(high > low, high - low, 1)
    return (float(low[0]), float(scale[0])) if data.image_shape else (low, scale)


def _scaled(x: np.ndarray, shift: Scale, scale: Scale) -> np.ndarray:
    return ((x - shift) / scale).clip(0, 1) if np.any(shift) or np.any(scale != 1) else x


def _unscaled(model: Classifier, shift: Scale, scale: Scale) -> Classifier:
    """The model with the scaling folded into its first layer."""
    first = jax.device_get(model.encoders[0])
    w = first.w / np.reshape(scale, (-1, 1))
    b = first.b - (np.reshape(shift, (-1, 1)) * w).sum(0)
    first = jax.device_put(first.replace(w=w.astype(first.w.dtype), b=b.astype(first.b.dtype)))
    return model.replace(encoders=(first, *model.encoders[1:]))


def train(
    key: Array,
    data: Dataset,
    recipe: str | AnyRecipe = "sparse",
    labels: int | None = None,
    **options: Any,
) -> Result:
    """Pretrains, fits a head and fine-tunes; or trains a ladder.

    With `labels`, only so many rows keep theirs, drawn by `key` from each class in proportion to
    its size; the others are unlabelled. `options`, such as `mesh`, go to each trainer.

    `validation` is `(x, y)` in the data's units. The metrics' `seconds` is the time spent in the
    trainers, compilation included. If the recipe has a radius, their `radius` is the one that was
    used, in the units of `stack`, or None.
    """
    if not isinstance(recipe, Recipe | LadderRecipe):
        names.choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe](data)
    y, _ = values.labels(data.y, len(data.x), None)
    known = None if labels is None else _drawn(settings.key(key), np.asarray(y), labels)
    if isinstance(recipe, LadderRecipe):
        return _as_ladder(key, data, recipe, known, options)
    return _in_stages(key, data, recipe, known, options)


def _drawn(key: Array, y: np.ndarray, labels: int) -> np.ndarray | None:
    """The rows that keep their labels, with one at least from each class. None is all of them."""
    _, classes, sizes = np.unique(y, return_inverse=True, return_counts=True)
    if not len(sizes) <= settings.count("labels", labels) <= len(y):
        raise ValueError(
            f"labels must be from {len(sizes)}, one for each class, to {len(y)}, one for each "
            f"training row; got {labels}"
        )
    order = np.random.default_rng(int(seeds.seed_of(key))).permutation(len(y))
    order = order[np.argsort(classes[order], kind="stable")]
    rank = np.arange(len(y)) - (sizes.cumsum() - sizes).repeat(sizes)  # within its class
    turn = np.where(rank, (rank + 0.5) / sizes.repeat(sizes), 0)
    return None if labels == len(y) else np.sort(order[np.argsort(turn, kind="stable")[:labels]])


def _accuracies(model: Classifier, data: Dataset, suffix: str = "") -> dict[str, float]:
    splits = {"train": (data.x, data.y), "test": (data.x_test, data.y_test)}
    return {
        f"{split}_accuracy{suffix}": float((np.asarray(inference.predict(model, x)) == y).mean())
        for split, (x, y) in splits.items()
    }


def _as_ladder(
    key: Array,
    data: Dataset,
    recipe: LadderRecipe,
    known: np.ndarray | None,
    options: dict[str, Any],
) -> Result:
    start = time.perf_counter()
    x, y, rest = (data.x, data.y, None) if known is None else (data.x[known], data.y[known], data.x)
    model, history = fit_ladder(
        key, x, y, rest, hidden=recipe.hidden, **recipe.fit_ladder, **options
    )
    metrics = {"seconds": time.perf_counter() - start} | _accuracies(model, data)
    return Result(model, (), {"ladder": history}, metrics, 0.0, 1.0)


def _in_stages(
    key: Array, data: Dataset, recipe: Recipe, known: np.ndarray | None, options: dict[str, Any]
) -> Result:
    start = time.perf_counter()
    shift, scale = _scaling(data)
    x: arrays.Data = _scaled(data.x, shift, scale)
    x = x if options.get("mesh") else chunks.placed(x)
    keys, greedy = jax.random.split(settings.key(key), 4), options
    if options.get("validation") is not None:
        held_out, *rest = options["validation"]
        held_out = (np.asarray(arrays.matrix(held_out, x.shape[1], "validation x")) - shift) / scale
        options = options | {"validation": (held_out, *rest)}
        greedy = options | {"validation": (held_out.clip(0, 1), *rest)}  # all that can be decoded
    stack, layers = pretrain(
        keys[0], x, recipe.hidden, recipe.objective, **recipe.pretrain, **greedy
    )
    rows, y = (x, data.y) if known is None else (chunks.gather(x, known), data.y[known])
    frozen, head = fit_head(keys[1], stack, rows, y, **recipe.fit_head, **options)
    tuning = dict(recipe.finetune)
    if known is not None and tuning.get("radius") is not None:
        tuning.setdefault("unlabelled", x)
    if isinstance(tuning.get("radius"), AtMost):
        pilot_key = jax.random.fold_in(keys[2], 1)
        tuning["radius"] = choose_radius(pilot_key, frozen, rows, y, **tuning, **options)
        if tuning["radius"] is None:
            tuning.pop("unlabelled", None)
    tuned, last = finetune(keys[2], frozen, rows, y, **tuning, **options)
    metrics: dict[str, Any] = {"seconds": time.perf_counter() - start}
    if "radius" in tuning:
        metrics["radius"] = None if tuning["radius"] is None else float(tuning["radius"])

    frozen, tuned = _unscaled(frozen, shift, scale), _unscaled(tuned, shift, scale)
    metrics |= _accuracies(frozen, data, "_before_finetuning") | _accuracies(tuned, data)
    provenance.record(None, tuned, tables.checked(data.x))
    metrics["layer_losses"] = []
    for depth, layer in enumerate(stack):
        x = inference.encode(stack[depth - 1], x) if depth else x
        objective = recipe.objective.for_output(layer.decoder.activation)
        metrics["layer_losses"].append(
            float(loss(keys[3], layer, x, objective, step=layers[depth].steps - 1))
        )
    histories = {f"layer {depth + 1}": history for depth, history in enumerate(layers)}
    return Result(tuned, stack, histories | {"head": head, "finetune": last}, metrics, shift, scale)
