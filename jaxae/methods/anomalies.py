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
from jaxae.data import arrays, networks, settings, sources, values
from jaxae.data.arrays import Data
from jaxae.data.compilation import ONCE, jit
from jaxae.data.sources import Rows
from jaxae.solvers.adam import Adam
from jaxae.solvers.coordinates import WIDEST_WHITENED
from jaxae.training import greedy
from jaxae.training.history import Callback, History, Report
from jaxae.training.initialisation import init
from jaxae.training.trainers import AnySolver, fit

SAMPLE_ROWS = 8192  # for the scaling, and for the covariance of the residuals
SCORED_TOGETHER = 256  # one shape, so that a score never depends on the other rows
# These two were chosen on the tuning half of ADBench's tables.
WILD = 10  # central ranges away, beyond which a value does not count towards its column's range
RIDGE = 0.1  # of the residuals' mean variance, added to their covariance
FARTHEST = 1e9  # a scaled entry's square must stay finite


class Detector(struct.PyTreeNode):
    """Autoencoders on a leading axis, which take rows as `(x − centre) / scale`.

    A member's `whitening` (a matrix, or beyond 2,048 features a diagonal) maps its residuals on
    normal rows to uncorrelated ones, whose squared length has a median of 1. Where float32 is
    too coarse for a column's centre, the rest of it is in `remainder`, and is subtracted too.
    """

    centre: Array
    scale: Array
    ensemble: Stack
    whitening: Array
    remainder: Array | None = None


class _Scaling(struct.PyTreeNode):
    centre: Array
    scale: Array
    low: Array
    high: Array

    def __call__(self, x: Array) -> Array:
        return (jnp.clip(x, self.low, self.high) - self.centre) / self.scale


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

    The keywords are those of the other trainers, and apply to each member in turn.
    """
    origin = None if sources.is_stream(x) else values.origin_for(x)  # type: ignore[arg-type]
    if origin is not None:
        x = values.relative_to(origin, x)  # type: ignore[arg-type]
        validation = None if validation is None else values.relative_to(origin, validation)
    source = sources.opened(x, None, sample_weight).repeatable().then(lambda t: t.with_target(None))
    if (rows := source.head.rows) < 2 or np.ndim(levels) != 1 or not len(levels):
        raise ValueError(f"a detector needs 2 rows or more and a list of levels; got {rows} rows")
    objectives = [Objective(settings.number("corruption", level), "gaussian") for level in levels]
    sizes = tuple(settings.count("hidden", size) for size in np.atleast_1d(hidden))
    scaling = _scaling(source.head.at_most(SAMPLE_ROWS))
    scaled = functools.partial(greedy.through, _Scaling.__call__, scaling)
    held_out = (
        None
        if validation is None
        else scaled(sources.opened(validation, features=source.head.features))
    )
    source, members = scaled(source), []
    sample = source.head.at_most(SAMPLE_ROWS)
    for member_key, objective in zip(
        jax.random.split(settings.key(key), len(levels)), objectives, strict=True
    ):
        start = init(member_key, source, sizes, activation="silu", output="linear")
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
    centre, remainder = (
        (scaling.centre, None) if origin is None else (jnp.asarray(origin), scaling.centre)
    )
    return Detector(centre, scaling.scale, ensemble, whitening, remainder), history  # type: ignore[arg-type]


def _renamed(callback: Callback, stage: str, report: Report) -> object:
    return callback(report._replace(stage=stage))


@jit(ONCE)
def _scaling(sample: Data) -> _Scaling:
    """Gives each column the same range, and the table a mean variance of 1.

    Standardising instead would blow up rare binary columns and the bulk of heavy-tailed ones.
    """
    ordered, tail = jnp.sort(sample, 0), len(sample) // 100
    low, high = ordered[tail], ordered[-1 - tail]
    reach = jnp.where(high > low, WILD * (high - low), jnp.inf)
    low, high = jnp.maximum(ordered[0], low - reach), jnp.minimum(ordered[-1], high + reach)
    extent = jnp.where(high > low, high - low, jnp.where(low == 0, 1, jnp.abs(low)))
    unit = (jnp.clip(sample, low, high) - low) / extent
    spread = jnp.sqrt(unit.var(0).mean())
    return _Scaling(
        low + extent * unit.mean(0), extent * jnp.where(spread > 0, spread, 1), low, high
    )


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
    return models.output(model, x) - x


def _whitened_squares(whitening: Array, r: Array) -> Array:
    return (r @ whitening if whitening.ndim == 2 else r * whitening) ** 2


def _squared_errors(model: Model, x: Array) -> Array:
    return _residual(model, x) ** 2


def _detector_scores(model: Detector, x: Array) -> Array:
    z = jnp.clip((x - model.centre) / model.scale, -FARTHEST, FARTHEST)
    each = jax.vmap(lambda member, whitening: _whitened_squares(whitening, _residual(member, z)))
    return each(model.ensemble, model.whitening).mean(0)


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
        score, width = Partial(_squared_errors, model), networks.features(model)
    else:
        if model.remainder is not None:
            x = values.relative_to(model.centre, x)  # before the rows are rounded
            model = model.replace(centre=model.remainder, remainder=None)
        score, width = Partial(_detector_scores, model), len(model.centre)
    return inference.run(
        _by_feature if per_feature else _by_row, score, x, width, chunk=SCORED_TOGETHER
    )


def rows_needed(false_positive_rate: float) -> int:
    return math.ceil(1 / settings.number("false_positive_rate", false_positive_rate) - 1 - 1e-9)


def anomaly_threshold(scores: ArrayLike, false_positive_rate: float) -> float:
    """The score that new normal rows exceed, on average, at no more than `false_positive_rate`.

    `scores` must be those of normal rows that the model was not trained on.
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
    above = math.floor((len(scores) + 1) * false_positive_rate + 1e-9)
    return float(np.sort(scores)[-min(max(above, 1), len(scores))])
