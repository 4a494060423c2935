"""Pictures of models and training. Each function returns a matplotlib figure."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jaxae import inference
from jaxae.core import models
from jaxae.core.models import Model
from jaxae.data import arrays, networks, settings
from jaxae.methods.anomalies.detector import Detector
from jaxae.methods.anomalies.scores import anomaly_score, expected_values
from jaxae.training.history import History


class _Figure(Figure):
    """Made without pyplot, so it needs no display and is freed; a notebook still shows it."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def _images(x: np.ndarray, image_shape: Sequence[int] | None) -> np.ndarray:
    """Rows as [count, height, width, 1 or 3]; a row that is no image becomes a strip."""
    features, side = x.shape[1], math.isqrt(x.shape[1])
    shape = tuple(image_shape or ((side, side) if side**2 == features else (1, features)))
    if math.prod(shape) != features:
        raise ValueError(f"image_shape {shape} does not hold {features} features; correct it")
    images = np.asarray(x, float).reshape(-1, *shape)
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
        return np.moveaxis(images, 1, -1)
    if len(shape) == 3 and shape[2] in (1, 3):
        return images
    return images.reshape(len(x), shape[0] if len(shape) > 1 else 1, -1, 1)


def _show(axes: Axes, images: np.ndarray, columns: int) -> None:
    """Tiles images whose values are in [0, 1], with white lines between them."""
    spare = -len(images) % columns
    tiles = np.pad(images.clip(0, 1), [(0, spare), (0, 1), (0, 1), (0, 0)], constant_values=1)
    _, height, width, colours = tiles.shape
    sheet = tiles.reshape(-1, columns, height, width, colours).swapaxes(1, 2)
    sheet = sheet.reshape(-1, columns * width, colours)[:-1, :-1]
    aspect: Literal["auto", "equal"] = "auto" if images.shape[1] == 1 else "equal"
    axes.imshow(sheet, cmap="gray", vmin=0, vmax=1, interpolation="nearest", aspect=aspect)
    axes.set(xticks=[], yticks=[], frame_on=False)


def filters(model: Model, image_shape: Sequence[int] | None = None, count: int = 100) -> Figure:
    """The first layer's `count` strongest filters, each scaled to its own range; grey is zero."""
    networks.encoders(model, classifier=None)
    w = np.asarray(models.unrolled(model)[0].w).T
    w = w[np.argsort(-np.linalg.norm(w, axis=1))[: settings.count("count", count)]]
    images = _images(0.5 + w / (2 * np.abs(w).max(1, keepdims=True) + 1e-30), image_shape)
    figure = _Figure(figsize=(6, 6), layout="constrained")
    _show(figure.subplots(), images, 1 if images.shape[1] == 1 else math.ceil(len(w) ** 0.5))
    return figure


def comparison(
    rows: Mapping[str, ArrayLike], image_shape: Sequence[int] | None = None, count: int = 10
) -> Figure:
    """The first `count` rows of each named array, one line each, on the first array's scale."""
    lines = {name: np.asarray(arrays.matrix(x)[:count]) for name, x in rows.items()}
    first = next(iter(lines.values())).astype(float)
    low, high = np.nanmin(first), np.nanmax(first)
    figure = _Figure(figsize=(0.9 * len(first), 1.15 * len(lines)), layout="constrained")
    for axes, (name, x) in zip(
        figure.subplots(len(lines), squeeze=False).flat, lines.items(), strict=True
    ):
        scaled = np.nan_to_num((x - low) / (high - low or 1), nan=0.5)
        _show(axes, _images(scaled, image_shape), len(x))
        axes.set_title(name, loc="left", fontsize=10, pad=2)
    return figure


def reconstructions(
    model: Model,
    x: ArrayLike,
    corrupted: ArrayLike | None = None,
    image_shape: Sequence[int] | None = None,
    count: int = 10,
) -> Figure:
    """Inputs, their `corrupted` copies if given (NaN is grey), and the reconstructions of those."""
    rows = {"input": x} if corrupted is None else {"input": x, "corrupted": corrupted}
    seen = arrays.matrix(x if corrupted is None else corrupted)[: settings.count("count", count)]
    networks.encoders(model)
    rows["reconstruction"] = inference.reconstruct(
        model, models.fill_gaps(model, jnp.asarray(seen))
    )
    return comparison(rows, image_shape, count)


def frequencies(metrics: Mapping[str, ArrayLike] | ArrayLike) -> Figure:
    """A histogram of how often each latent is on, from what `dictionary_metrics` returns."""
    shares = np.asarray(metrics["frequencies"] if isinstance(metrics, Mapping) else metrics, float)
    if shares.ndim != 1 or not ((shares >= 0) & (shares < 1.001)).all():
        raise ValueError("frequencies takes what dictionary_metrics returned, for one dictionary")
    alive = shares[shares > 0].clip(max=1)
    figure = _Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.hist(alive, np.geomspace(0.9 * alive.min(initial=0.1), 1, 31).tolist())
    title = f"{len(shares) - len(alive):,} of {len(shares):,} latents are never on"
    axes.set(xscale="log", xlabel="share of the rows in which it is on", ylabel="latents")
    axes.set_title(title)
    return figure


def scores(values: ArrayLike, threshold: float | None = None) -> Figure:
    """Anomaly scores in order, by row or time step, with those above the `threshold` marked."""
    found = np.asarray(arrays.array(values, "scores"), float)
    if found.ndim != 1 or not (found >= 0).all() or not len(found):
        raise ValueError("scores must be as from anomaly_score: one a row, and none negative")
    figure = _Figure(figsize=(7, 3), layout="constrained")
    axes, is_odd = figure.subplots(), found > (np.inf if threshold is None else threshold)
    for chosen, colour in (~is_odd, "C0"), (is_odd, "C3"):
        axes.plot(np.flatnonzero(chosen), found[chosen], ".", color=colour, markersize=3)
    if threshold is not None:
        axes.axhline(threshold, color="C3", linewidth=1)
        axes.set_title(f"{is_odd.sum():,} of {len(found):,} are above {threshold:.3g}")
    axes.set(xlabel="row", ylabel="anomaly score", yscale="log" if found.any() else "linear")
    return figure


def explanation(detector: Detector, row: ArrayLike, count: int = 10) -> Figure:
    """The `count` columns that add most to one row's score, with what was found and expected."""
    expected = np.atleast_2d(expected_values(detector, row))
    if len(expected) != 1:
        raise ValueError(f"explanation takes one row, got {len(expected)}; pass x[i : i + 1]")
    columns, shares = detector.columns, np.ravel(anomaly_score(detector, row, per_feature=True))
    found, labels = np.ravel(columns.raw(row)), []
    for i in (order := np.argsort(-shares)[: settings.count("count", count)][::-1]):
        guess, known = expected[0, i], columns.categories[i]
        value = f"{found[i]:.4g}"
        if known and not np.isnan(found[i]):
            value = "a new category" if found[i] < 0 else str(known[int(found[i])])
        name = columns.names[i] if columns.names else f"column {i}"
        guess = str(guess) if known else f"{guess:.4g}"
        labels.append(f"{name}: {value}" + f", expected {guess}" * (guess != value))
    figure = _Figure(figsize=(7, 1 + 0.3 * len(order)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(order)), shares[order])
    axes.set_yticks(range(len(order)), labels, parse_math=False)
    axes.set(xlabel=f"share of the anomaly score, {shares.sum():.3g}")
    return figure


def learning_curves(histories: History | Sequence[History] | Mapping[str, History]) -> Figure:
    """Training loss, and any validation loss, against steps: one panel for each history."""
    histories = [histories] if isinstance(histories, History) else histories
    if not isinstance(histories, Mapping):
        histories = {f"stage {i + 1}": history for i, history in enumerate(histories)}
    figure = _Figure(figsize=(3.2 * len(histories), 2.8), layout="constrained")
    panels = figure.subplots(1, len(histories), squeeze=False).flat
    for axes, (name, history) in zip(panels, histories.items(), strict=True):
        axes.plot(np.asarray(history.loss).T, linewidth=1, label="training")
        if history.validation is not None:
            axes.plot(np.asarray(history.validation).T, ".", label="validation")
            axes.legend()
        scale = "log" if 0 < 30 * np.nanmin(history.loss) < np.nanmax(history.loss) else "linear"
        axes.set(title=name, xlabel="step", ylabel="loss", yscale=scale)
    return figure
