"""Training a model of a signal on the signal as it is, with its gaps and its noise."""

import math
from typing import cast

import jax
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core import seeds
from jaxae.data import settings, tables, values
from jaxae.data.arrays import Data
from jaxae.data.columns import Columns, read_table
from jaxae.data.tables import Table
from jaxae.methods.signals import reading
from jaxae.methods.signals.network import INPUTS, OUTPUTS, Masked, Runs
from jaxae.methods.signals.stillness import Stillness, fit_stillness
from jaxae.methods.signals.windows import windows
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged, overridden
from jaxae.solvers.optax import as_solver
from jaxae.solvers.protocol import Solver
from jaxae.training.history import Callback, History
from jaxae.training.initialisation import drawn_layer
from jaxae.training.run import Options, train
from jaxae.training.starting import Task
from jaxae.training.trainers import AnySolver

FEWEST_SAMPLES, MOST_WINDOWS, CHECKED_WINDOWS = 32, 2**14, 64
HELD_OUT, PIECES = 10, 8  # one piece in ten, of up to so many windows
BATCH_SAMPLES, STEPS, RATE, DECAY = 2048, 1200, 0.01, 0.25
SPAN = 2  # a window is so many times the width, so that most of it has a whole context


class SignalModel(struct.PyTreeNode):
    """What `fit_signal` learns. `noise` is each channel's level, in the signal's units."""

    columns: Columns
    network: Masked
    stillness: Stillness
    noise: Data


def fit_signal(
    key: Array,
    signal: ArrayLike,
    width: int = 128,
    hidden: int | None = None,
    solver: AnySolver = Adam(),
    *,
    noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    validation: ArrayLike | None = None,
    patience: int = 10,
    callback: Callback | None = None,
) -> tuple[SignalModel, History]:
    """Learns an evenly sampled signal, [time] or [time, channels], in any units and with NaN gaps.

    The model serves `restore_signal`, `reconstruct_signal` and `anomaly_score`. It looks at `width`
    time steps, rounded up to a power of two, and trains on gaps of up to half as many. `noise` is
    the deviation of the white noise that it is to remove, for all the channels or for each; by
    default it is estimated. Unless there is a `validation` signal, a tenth of this one is held out.
    It runs on the host between steps, so not under `jit`.
    """
    seed, table = seeds.seed_of(settings.key(key)), reading.as_table(signal)
    time, channels = table.shape
    if time < max(FEWEST_SAMPLES, channels):
        raise ValueError(
            f"signal must be [time, channels], with at least {FEWEST_SAMPLES} time steps and more "
            f"of them than channels; got shape {(time, channels)}"
        )
    weight = None
    if sample_weight is not None:
        weight = values.weights(sample_weight, (time,), "sample_weight")
    columns, raw = read_table(table, weight, "signal")
    cells = reading.tamed(columns, np.asarray(columns.scaled(raw)))
    cells = cells if weight is None else np.where(np.asarray(weight)[:, None] > 0, cells, np.nan)
    columns.require_values(cells)
    depth = max(math.ceil(math.log2(min(settings.count("width", width), time / 8))) - 1, 2)
    hidden = min(max(48, 4 * channels), 256) if hidden is None else settings.count("hidden", hidden)
    own = reading.noise_levels(cells)
    level = own if noise is None else _given_levels(noise, channels) / columns.scale
    added, step = np.sqrt((level**2 - own**2).clip(0), dtype="f"), reading.usual_steps(cells)
    start = _start(np.random.default_rng(int(seed)), np.hypot(step, added), hidden, depth)
    if validation is None:
        training, held_out = _split(cells, start.width)
    else:
        held_out = reading.cells_of(columns, validation, "validation")
        training, held_out = cells, reading.tamed(columns, held_out)
    source = _windows(training, weight, span := SPAN * start.width, MOST_WINDOWS)
    checks = _windows(held_out, None, span, CHECKED_WINDOWS)
    task = Task(seed, start, Runs(added), _solver(solver, span), source, checks)  # type: ignore[arg-type]
    network, history = train(task, Options("signal", patience, callback))
    noise = np.asarray(level * columns.scale, "f")
    model = SignalModel(columns, cast(Masked, network), fit_stillness(cells, step), noise)
    return jax.device_put(model), history


def _given_levels(noise: ArrayLike, channels: int) -> np.ndarray:
    levels = np.asarray(noise)
    is_valid = levels.dtype.kind in "fiu" and (np.isfinite(levels) & (levels >= 0)).all()
    if not is_valid or levels.shape not in ((), (channels,)):
        raise ValueError(f"noise must be a deviation, or one for each channel; got {noise!r}")
    return levels


def _start(rng: np.random.Generator, step: np.ndarray, hidden: int, depth: int) -> Masked:
    """It begins as the straight line."""
    first = drawn_layer(rng, INPUTS * len(step), hidden, 1)
    blocks = tuple(drawn_layer(rng, 3 * hidden, hidden, 0.7) for _ in range(depth))
    return Masked(first, blocks, drawn_layer(rng, hidden, OUTPUTS * len(step), 0), step)  # type: ignore[arg-type]


def _split(cells: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The signal with gaps for some pieces, spread over the part that has samples, and those."""
    seen = ~np.isnan(cells).all(1)
    length = max(1, min(PIECES * width, int(seen.sum()) // (2 * HELD_OUT)))
    is_held = seen.cumsum() // length % HELD_OUT == HELD_OUT // 2
    parted = np.where(is_held[:, None], cells, np.nan)[is_held | np.roll(is_held, width)]
    return np.where(is_held[:, None], np.nan, cells), parted


def _windows(cells: np.ndarray, weight: Data | None, width: int, most: int) -> Table:
    cells = np.pad(cells, ((0, max(width - len(cells), 0)), (0, 0)), constant_values=np.nan)
    step = -(-(len(cells) - width + 1) // most)
    weight = None if weight is None else windows(weight, width, step).mean(1)
    return tables.checked(windows(cells, width, step), None, weight, gaps=True, name="signal")


def _solver(given: AnySolver, width: int) -> Solver:
    if type(given) is not Adam:
        return as_solver(given)
    usual = Averaged(None, max(BATCH_SAMPLES // width, 4), RATE, STEPS, DECAY)
    return overridden(usual, given).checked()
