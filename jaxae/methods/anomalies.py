"""Anomaly detection: a row is odd when denoising autoencoders move it in an unusual way."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxae import inference
from jaxae.core import models
from jaxae.core.models import Model, Stack
from jaxae.core.objective import Objective
from jaxae.data import (
    arrays,
    chunks,
    frames,
    networks,
    provenance,
    settings,
    sources,
    tables,
    values,
)
from jaxae.data.arrays import Data
from jaxae.data.columns import Columns, read_table
from jaxae.data.compilation import ONCE, jit
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.data.tables import Table
from jaxae.methods.tables import linear
from jaxae.solvers.adam import Adam
from jaxae.solvers.coordinates import WIDEST_WHITENED
from jaxae.training.history import Callback, History, Report
from jaxae.training.initialisation import init
from jaxae.training.trainers import AnySolver, fit

SAMPLE_ROWS = 8192  # for the covariance of the residuals
NOISE, FILLING_ROUNDS = "gaussian_gaps", 24
# This was chosen on the tuning half of ADBench's tables.
RIDGE = 0.1  # of the residuals' mean variance, added to their covariance


class Detector(struct.PyTreeNode):
    """Autoencoders on a leading axis, which take rows as its `columns` read them.

    For numbers that is `(x − centre) / scale`. A member's `whitening` (a matrix, or beyond 2,048
    features a diagonal) maps its residuals on normal rows to uncorrelated ones, whose squared
    length has a median of 1.
    """

    columns: Columns
    ensemble: Stack
    whitening: Array

    @property
    def centre(self) -> Data:
        return self.columns.centre

    @property
    def scale(self) -> Data:
        return self.columns.scale


def fit_detector(
    key: Array,
    x: Rows,
    hidden: Sequence[int] = (64, 64),
    levels: Sequence[float] = (0.2, 0.5, 1.0),
    solver: AnySolver = Adam(batch_size=128),
    *,
    sample_weight: Rows | None = None,
    validation: ArrayLike | None = None,
    patience: int = 10,
    callback: Callback | None = None,
) -> tuple[Detector, History]:
    """Trains one autoencoder for each level of Gaussian noise on normal rows, in any units.

    `x` may be a table with categories, gaps and wild values, which are not learnt. The keywords
    are those of the other trainers, and apply to each member in turn.
    """
    columns, source = _opened(x, sample_weight)
    if (rows := source.head.rows) < 2 or np.ndim(levels) != 1 or not len(levels):
        raise ValueError(f"a detector needs 2 rows or more and a list of levels; got {rows} rows")
    objectives = [Objective(settings.number("corruption", level), NOISE) for level in levels]
    sizes = tuple(settings.count("hidden", size) for size in np.atleast_1d(hidden))
    held_out = None if validation is None else _tame_rows(columns, validation, "validation x")
    sample, members = source.head.at_most(SAMPLE_ROWS), []
    for member_key, objective in zip(
        jax.random.split(settings.key(key), len(levels)), objectives, strict=True
    ):
        start = init(member_key, source, sizes, activation="silu", output="linear", gaps=True)
        model, history = fit(
            member_key,
            start,
            source,
            objective,
            solver,
            validation=held_out,
            patience=patience,
            callback=callback
            and functools.partial(_renamed, callback, f"level {objective.corruption}"),
            progress=False,
        )
        members.append((model, _whitening(model, sample), history))
    ensemble, whitening, history = arrays.stacked(members)
    return Detector(jax.device_put(columns), ensemble, whitening), history  # type: ignore[arg-type]


def _tame_rows(columns: Columns, x: ArrayLike, name: str = "x") -> Data:
    return columns.one_hot(columns.tamed(columns.cells(x, name)))


def _opened(x: Rows, weight: Rows | None) -> tuple[Columns, Source]:
    if not sources.is_stream(x):
        columns, raw = read_table(x, weight, "ranges")  # type: ignore[arg-type]
        cells = columns.tamed(columns.scaled(raw))
        columns.require_values(cells.reshape(-1, cells.shape[-1]))
        return columns, sources.opened(columns.one_hot(cells), None, weight, gaps=True)
    source = sources.opened(x, None, weight, gaps=True).repeatable()
    columns, _ = read_table(source.head.examples.x, source.head.examples.weight, "ranges")

    def scaled(table: Table) -> Table:
        return tables.checked(
            _tame_rows(columns, table.examples.x), None, table.examples.weight, gaps=True
        )

    return columns.replace(names=source.head.names), source.then(scaled)


def _renamed(callback: Callback, stage: str, report: Report) -> object:
    return callback(report._replace(stage=stage))


@jit(ONCE)
@jax.default_matmul_precision("highest")
def _whitening(model: Model, sample: Data) -> Array:
    r = _residual(model, jnp.asarray(sample))
    ridge = RIDGE * (r**2).mean() + 1e-6
    if r.shape[1] <= WIDEST_WHITENED:  # the symmetric root keeps each feature in its place
        variances, vectors = jnp.linalg.eigh(r.T @ r / len(r))
        whitening = vectors * jax.lax.rsqrt(variances + ridge) @ vectors.T
    else:
        whitening = jax.lax.rsqrt((r**2).mean(0) + ridge)
    typical = jnp.median(_whitened_squares(whitening, r).sum(-1))
    return whitening * jax.lax.rsqrt(jnp.maximum(typical, 1e-3))


def _residual(model: Model, x: Array) -> Array:
    """A gap is first filled as the model sees fit, and has no residual."""
    gaps = jnp.isnan(x)

    def refined(_: int, x: Array) -> Array:
        return jnp.where(gaps, models.output(model, x), x)

    x = models.fill_gaps(model, x)
    x = jax.lax.cond(
        gaps.any(), lambda: jax.lax.fori_loop(0, FILLING_ROUNDS, refined, x), lambda: x
    )
    return jnp.where(gaps, 0, models.output(model, x) - x)


def _whitened_squares(whitening: Array, r: Array) -> Array:
    return (r @ whitening if whitening.ndim == 2 else r * whitening) ** 2


def _squared_errors(model: Model, x: Array) -> Array:
    return (models.output(model, x) - x) ** 2


def _member_scores(member: Model, whitening: Array, z: Array) -> Array:
    """A gap takes the residual that is likeliest beside the others, and so raises no alarm."""
    r, gaps = _residual(member, z), jnp.isnan(z)

    def completed() -> Array:
        return linear.filled(whitening @ whitening, jnp.where(gaps, jnp.nan, r))

    whole = jax.lax.cond(gaps.any(), completed, lambda: r) if whitening.ndim == 2 else r
    return _whitened_squares(whitening, whole)


def _detector_scores(model: Detector, cells: Array) -> Array:
    z, owners = jnp.asarray(model.columns.one_hot(cells)), model.columns.owners
    scores = jax.vmap(_member_scores, (0, 0, None))(model.ensemble, model.whitening, z).mean(0)
    return scores if z.shape == cells.shape else jnp.zeros_like(cells).at[..., owners].add(scores)


def _by_feature(score: Partial, x: Array) -> Array:
    return score(x)


def _by_row(score: Partial, x: Array) -> Array:
    return score(x).sum(-1)


def anomaly_score(model: Model | Detector, x: ArrayLike, *, per_feature: bool = False) -> Array:
    """How odd each row is; higher is odder. `per_feature` splits each score over the columns.

    For a `Detector`, a typical training row scores about 1. For an autoencoder or a stack, the
    score is the squared reconstruction error.
    """
    if not isinstance(model, Detector):
        provenance.check_names(model, frames.names(x))
        score, width = Partial(_squared_errors, model), networks.features(model)
    else:
        score, width = Partial(_detector_scores, model), len(model.centre)
        x = model.columns.cells(x)
    each = _by_feature if per_feature else _by_row
    return inference.run(each, score, x, width, isinstance(model, Detector), chunks.STEADY)


def rows_needed(false_positive_rate: float) -> int:
    return math.ceil(1 / settings.number("false_positive_rate", false_positive_rate) - 1 - 1e-9)


def anomaly_threshold(
    scores: ArrayLike, false_positive_rate: float, *, sample_weight: ArrayLike | None = None
) -> float:
    """The score that new normal rows exceed, on average, at no more than `false_positive_rate`.

    `scores` must be those of normal rows that the model was not trained on. With their
    `sample_weight`, the rate is a share of the weight.
    """
    scores, needed = np.asarray(arrays.array(scores, "scores")), rows_needed(false_positive_rate)
    if scores.ndim != 1 or not np.isfinite(scores).all():
        raise ValueError("scores must be one finite number a row, as from anomaly_score")
    if len(scores) < needed:
        raise ValueError(
            f"{len(scores)} rows are too few for a false_positive_rate of {false_positive_rate}; "
            f"hold out at least {needed} normal rows, or raise the rate"
        )
    # A new row is as likely to fall in any of the n + 1 gaps between the sorted scores.
    given = np.ones(len(scores)) if sample_weight is None else sample_weight
    order = np.argsort(-scores)
    weight = np.asarray(values.weights(given, scores.shape, "sample_weight"), float)[order]
    above = weight.cumsum() <= (weight.sum() + weight.mean()) * false_positive_rate * (1 + 1e-9)
    return float(scores[order[max(above.sum() - 1, 0)]])
