"""Anomaly detection: a row is odd when denoising autoencoders move it in an unusual way."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxae import checks, inference, rows
from jaxae.adam import Adam
from jaxae.compilation import ONCE, jit, tracing
from jaxae.coordinates import WIDEST_WHITENED
from jaxae.history import History
from jaxae.initialisation import init
from jaxae.models import Model, Stack
from jaxae.objectives import Objective
from jaxae.tasks import Solver
from jaxae.training import fit

SAMPLE_ROWS = 8192  # for the scaling, and for the covariance of the residuals
SCORED_TOGETHER = 256  # one shape, so that a score never depends on the other rows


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


def fit_detector(
    key: Array,
    x: Any,
    hidden: Sequence[int] = (64, 64),
    levels: Sequence[float] = (0.2, 0.5, 1.0),
    solver: Solver = Adam(batch_size=128),
) -> tuple[Detector, History]:
    """Trains one autoencoder for each level of Gaussian noise on normal rows, in any units."""
    table = checks.table(x)
    rows.value_range(table, columns=getattr(x, "columns", None))
    x, origin = _near_zero(table)
    if len(x) < 2 or np.ndim(levels) != 1 or not len(levels):
        raise ValueError(f"a detector needs 2 rows or more and a list of levels; got {len(x)} rows")
    noise = [checks.number("corruption", level) for level in levels]
    centre, scale, z = _scaled(x, x if len(x) <= SAMPLE_ROWS else rows.sample(x, SAMPLE_ROWS))
    sizes = tuple(checks.count("hidden", size) for size in np.atleast_1d(hidden))  # type: ignore[arg-type]
    keys = jax.random.split(checks.key(key), len(noise))
    members = [_member(*case, z, sizes, solver) for case in zip(keys, noise, strict=True)]
    stack = jnp.stack if tracing(members) else lambda parts: jax.device_put(np.stack(parts))
    ensemble, whitening, history = jax.tree.map(lambda *parts: stack(parts), *members)
    if origin is None:
        return Detector(centre, scale, ensemble, whitening), history
    return Detector(jnp.asarray(origin), scale, ensemble, whitening, centre), history


def _near_zero(x: Any) -> tuple[Any, np.ndarray | None]:
    """`x` as floats, and the origin that was subtracted first if rounding would have blurred it."""
    if not checks.is_tracer(x) and not np.can_cast(x.dtype, rows.floats(x[:1]).dtype):
        low, middle, high = np.percentile(x[:: len(x) // SAMPLE_ROWS + 1], [1, 50, 99], 0)
        if ((high > low) & (np.abs(middle) > 1000 * (high - low))).any():
            origin = middle.astype(np.float32)
            return rows.floats(np.subtract(x, origin, dtype=float)), origin
    return rows.floats(x), None


@jit(ONCE)
def _scaled(x: Array, sample: Array) -> tuple[Array, Array, Array]:
    """Gives each column the same range, and the table a mean variance of 1.

    Standardising instead would blow up rare binary columns and the bulk of heavy-tailed ones.
    """
    ordered, tail = jnp.sort(sample, 0), len(sample) // 100
    low, high = ordered[tail], ordered[-1 - tail]
    # One wild value must not flatten its column.
    reach = jnp.where(high > low, 10 * (high - low), jnp.inf)
    low, high = jnp.maximum(ordered[0], low - reach), jnp.minimum(ordered[-1], high + reach)
    extent = jnp.where(high > low, high - low, jnp.where(low == 0, 1, jnp.abs(low)))
    unit = (jnp.clip(sample, low, high) - low) / extent
    spread = jnp.sqrt(unit.var(0).mean())
    centre, scale = low + extent * unit.mean(0), extent * jnp.where(spread > 0, spread, 1)
    return centre, scale, (jnp.clip(x, low, high) - centre) / scale


def _member(
    key: Array, level: float, z: Array, hidden: tuple[int, ...], solver: Solver
) -> tuple[Stack, Array, History]:
    start = init(key, z, hidden, activation="silu", output="linear")
    model, history = fit(key, start, z, Objective(level, "gaussian"), solver, progress=False)
    sample = z if len(z) <= SAMPLE_ROWS else rows.sample(z, SAMPLE_ROWS)
    return model, _whitening(model, sample), history


@jit(ONCE)
def _whitening(model: Stack, sample: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        r = _residual(model, sample)
        ridge = 0.1 * (r**2).mean() + 1e-6
        if r.shape[1] <= WIDEST_WHITENED:  # the symmetric root keeps each feature in its place
            values, vectors = jnp.linalg.eigh(r.T @ r / len(r))
            whitening = vectors * jax.lax.rsqrt(values + ridge) @ vectors.T
        else:
            whitening = jax.lax.rsqrt((r**2).mean(0) + ridge)
        typical = jnp.median(_whitened_squares(whitening, r).sum(-1))
    return whitening * jax.lax.rsqrt(jnp.maximum(typical, 1e-3))


def _residual(model: Model, x: Array) -> Array:
    return inference.output(model, x) - x


def _whitened_squares(whitening: Array, r: Array) -> Array:
    return (r @ whitening if whitening.ndim == 2 else r * whitening) ** 2


def _feature_scores(model: Model | Detector, x: Array) -> Array:
    if not isinstance(model, Detector):
        return _residual(model, x) ** 2
    x = x - model.centre if model.remainder is None else x - model.centre - model.remainder
    z = jnp.clip(x / model.scale, -1e9, 1e9)  # its square must stay finite
    each = jax.vmap(lambda member, whitening: _whitened_squares(whitening, _residual(member, z)))
    return each(model.ensemble, model.whitening).mean(0)


def _row_scores(model: Model | Detector, x: Array) -> Array:
    return _feature_scores(model, x).sum(-1)


def anomaly_score(model: Model | Detector, x: Any, *, per_feature: bool = False) -> Array:
    """How odd each row is; higher is odder. `per_feature` splits each score over the columns.

    For a `Detector`, a typical training row scores about 1. For an autoencoder or a stack, the
    score is the squared reconstruction error.
    """
    width = len(model.centre if isinstance(model, Detector) else checks.model(model)[0].w)
    fn = _feature_scores if per_feature else _row_scores
    if isinstance(model, Detector) and model.remainder is not None and not tracing(model, x):
        array = checks.array(x)
        checks.table(np.atleast_2d(array), width)
        rows.value_range(np.atleast_2d(array), columns=getattr(x, "columns", None))
        x = np.subtract(array, model.centre, dtype=float)  # before the rows are rounded
        model = model.replace(centre=model.remainder, remainder=None)
    return inference.run(fn, model, x, width, chunk=SCORED_TOGETHER)


def rows_needed(false_positive_rate: float) -> int:
    return math.ceil(1 / checks.number("false_positive_rate", false_positive_rate) - 1 - 1e-9)


def anomaly_threshold(scores: Any, false_positive_rate: float) -> float:
    """The score that new normal rows exceed, on average, at no more than `false_positive_rate`.

    `scores` must be those of normal rows that the model was not trained on.
    """
    scores, needed = np.asarray(checks.array(scores, "scores")), rows_needed(false_positive_rate)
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
