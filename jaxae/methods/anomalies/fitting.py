"""Training a detector on rows that may hold anomalies."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxae.core import noises, seeds, starts
from jaxae.core.batch import Batch
from jaxae.core.errors import SQUARED, Error
from jaxae.core.models import Stack
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Scalar
from jaxae.core.trimming import Trimmed
from jaxae.data import arrays, settings
from jaxae.data.arrays import Data
from jaxae.data.columns import Columns
from jaxae.data.compilation import set_up
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.methods.anomalies.calibration import calibrated
from jaxae.methods.anomalies.detector import Detector
from jaxae.methods.anomalies.halves import halved, opened, tame
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged, overridden
from jaxae.solvers.optax import as_solver
from jaxae.solvers.protocol import Solver
from jaxae.training import ensembles
from jaxae.training.history import Callback, History
from jaxae.training.run import Options
from jaxae.training.starting import Task
from jaxae.training.trainers import AnySolver

# These were chosen on the benchmark's tuning tables.
LEVELS, TRIMS, MARGIN = (0.35, 0.7), (0.1, 0.35), 2
RATE, STEPS = 0.012, 640
FEWEST_STEPS, WORK = 192, 2**21  # steps times features: a very wide table gets fewer steps
BRIEF = 3  # a trimmed member stops so many times sooner, before it learns rare rows
SAMPLE_ROWS = 2048  # of each half


def _noisy(gain: Array, batch: Batch, level: Scalar) -> tuple[Array, Array]:
    return noises.GAUSSIAN(batch, level / gain)


def _squared(gain: Array, z: Array, target: Array) -> Array:
    return SQUARED.function(gain * z, gain * target)


class _Kind(NamedTuple):
    """A member learns as if each feature were multiplied by its `gain`."""

    level: Scalar
    trim: Scalar
    gain: Data

    @property
    def loss(self) -> Trimmed:
        noise = noises.GAUSSIAN_GAPS.replace(apply=Partial(_noisy, self.gain))
        objective = Objective(self.level, noise, Error(Partial(_squared, self.gain)))
        return Trimmed(objective, self.trim)


def fit_detector(
    key: Array,
    x: Rows,
    hidden: Sequence[int] = (64, 64),
    levels: Sequence[float] = LEVELS,
    solver: AnySolver = Adam(batch_size=128),
    *,
    contamination: float | None = None,
    sample_weight: Rows | None = None,
    validation: ArrayLike | None = None,
    patience: int = 10,
    callback: Callback | None = None,
) -> tuple[Detector, History]:
    """Trains autoencoders to remove each level of Gaussian noise from a table, in any units.

    `x` may hold anomalies, categories, gaps and wild values. If you know the share of its rows that
    are anomalies, even 0, give it as `contamination`. The other keywords are those of every
    trainer. They apply to each member, and the history has a leading axis for them.
    """
    if np.ndim(levels) != 1 or not len(levels):
        raise ValueError(f"levels must be a list of noise levels, such as {LEVELS}; got {levels}")
    levels = [settings.number("corruption", level) for level in levels]  # type: ignore[misc]
    sizes = tuple(settings.count("hidden", size) for size in np.atleast_1d(hidden))
    seed, (least, *trims) = seeds.seed_of(settings.key(key)), _trims(contamination)
    columns, source = opened(x, sample_weight, max([least, *trims]))
    if (rows := source.head.rows) < 2:
        raise ValueError(f"a detector needs 2 rows or more; got {rows}")
    held_out = None if validation is None else tame(columns, validation, None, "validation x")
    (marks, halves), (full, brief) = halved(source), _solvers(solver, source)
    samples = arrays.stacked([half.head.sample(SAMPLE_ROWS).x for half in halves])
    ranges = _range_gains(columns, samples)
    trusting = [_Kind(level, least, np.ones(len(ranges), "f")) for level in levels for _ in halves]
    ends = zip((levels[0], levels[-1]), trims, strict=False)
    trimmed = [_Kind(level, trim, ranges) for level, trim in ends for _ in halves]

    def trained(kinds: list[_Kind], solver: Solver, first: int) -> list[tuple[object, History]]:
        tasks, options = [], []
        for i, kind in enumerate(kinds, first):
            run_seed, start = _start(seed, i, (len(ranges), *sizes))
            half, stage = halves[i % 2], f"member {i + 1}"
            tasks.append(Task(run_seed, start, kind.loss, solver, half, held_out, gaps=True))
            options.append(Options(stage, patience, callback, progress=False, warns=False))
        return ensembles.trained(tasks, options) if tasks else []

    members = trained(trusting, full, 0) + trained(trimmed, brief, len(trusting))
    longest = len(members[0][1].loss)
    ensemble, history = arrays.stacked([(m, _padded(h, longest)) for m, h in members])  # type: ignore[misc]
    count, kinds = len(trusting) if trimmed else None, arrays.stacked(trusting + trimmed)
    detector = Detector(jax.device_put(columns), ensemble, None, marks=marks, trusting=count)  # type: ignore[arg-type]
    return calibrated(detector, samples, kinds.trim, kinds.gain, rows), history  # type: ignore[arg-type]


@set_up(2)
def _start(seed: Array, member: int, widths: tuple[int, ...]) -> tuple[Array, Stack]:
    """A member's seed and weights. The features are standardised, so no sample is needed."""
    seed, stack = seeds.derive(seed, member), []
    for depth, (below, width) in enumerate(itertools.pairwise(widths)):
        design = starts.Design("silu", "silu" if depth else "linear", width, from_data=False)
        like = jnp.zeros((1, below), jnp.float32)
        stack.append(starts.autoencoder(seeds.derive(seed, depth), design, like, None, 0.0))
    return seed, tuple(stack)


def _trims(contamination: float | None) -> list[float]:
    """The share that the trusting members leave out, and then those that the others do."""
    if contamination is None:
        return [0.0, *TRIMS]
    if isinstance(contamination, bool | str) or not 0 <= contamination <= 0.5:
        raise ValueError(f"contamination must be from 0 to 0.5, or None; got {contamination!r}")
    least = min(MARGIN * contamination, 0.5)
    return [least, *(max(least, trim) for trim in TRIMS)] if contamination else [0.0]


def _solvers(solver: AnySolver, source: Source) -> tuple[Solver, Solver]:
    """For the trusting members, and for the trimmed ones."""
    if not isinstance(given := as_solver(solver), Adam):
        return given, given
    if type(solver) is Adam and solver.learning_rate is None:
        given = overridden(Averaged(learning_rate=RATE), solver)
    usual = min(max(WORK // source.head.features, FEWEST_STEPS), STEPS)
    steps = given.plan(source.rows, 1).steps if given.epochs or given.steps else usual
    full = given.replace(epochs=None, steps=steps)
    return full, full.replace(steps=-(-steps // BRIEF))


def _range_gains(columns: Columns, samples: Data) -> Data:
    """What gives all the numbers the same range, and a mean variance of 1."""
    xp, is_number = arrays.namespace(columns.low, samples), columns.is_number[columns.owners]
    extent = (columns.high - columns.low)[columns.owners].clip(1)
    squares = (xp.nan_to_num(xp.asarray(samples) / extent) ** 2).mean((0, 1))
    spread = xp.sqrt((squares * is_number).sum() / max(is_number.sum(), 1))
    return xp.where(is_number & (spread > 0), 1 / (extent * spread + 1e-30), 1).astype("f")


def _padded(history: History, steps: int) -> History:
    def padded(leaf: Array) -> Data:
        xp = arrays.namespace(leaf)
        return xp.pad(leaf, (0, steps - len(leaf)), constant_values=np.nan) if leaf.ndim else leaf

    return jax.tree.map(padded, history)
