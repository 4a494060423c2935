"""From a user's signal to scaled cells, [time, channels], and what they show at a glance."""

import math

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

from jaxae.data import frames
from jaxae.data.columns import Columns
from jaxae.methods.signals.windows import checked

LASTING = 16  # samples: so long a stretch of wild values is a new level, unless it holds a sentinel
ORDER, ENOUGH = 4, 24  # of the differences that leave only the noise; and how many it takes
LEAST_STEP = 1e-5  # of a channel's deviation; float32 holds little less


def as_table(signal: ArrayLike, name: str = "signal") -> frames.Native:
    array = checked(signal, name)
    if nw.dependencies.is_pandas_dataframe(signal) or nw.dependencies.is_pandas_series(signal):
        _require_every_step(signal.index, name)
    return signal if frames.is_frame(signal) else array.reshape(len(array), -1)


def _require_every_step(index: frames.Native, name: str) -> None:
    if index.dtype.kind not in "mM" or len(index) < 3 or index.freq or index.inferred_freq:
        return
    steps = np.diff(index.asi8)
    if (uneven := np.abs(steps - np.median(steps)) > np.abs(np.median(steps)) / 2).any():
        raise ValueError(
            f"{name} is not evenly sampled after {index[uneven.argmax()]}; sort it and add the "
            "absent steps as NaN with asfreq or resample, or to take it as it is, reset its index"
        )


def cells_of(columns: Columns, signal: ArrayLike, name: str = "signal") -> np.ndarray:
    cells = np.asarray(columns.cells(as_table(signal, name), name))
    columns.require_units(cells)
    return cells


def tamed(columns: Columns, cells: np.ndarray) -> np.ndarray:
    """With gaps for the wild values, but for those that last."""
    tame = np.array(columns.tamed(cells))
    for i in np.flatnonzero((np.isnan(tame) & ~np.isnan(cells)).any(0)):
        seen = np.flatnonzero(~np.isnan(cells[:, i]))
        edges = np.flatnonzero(np.diff(np.isnan(tame[seen, i]), prepend=False, append=False))
        for start, end in edges.reshape(-1, 2)[np.diff(edges)[::2] >= LASTING]:
            if len(np.unique(stretch := cells[seen[start:end], i])) > 2:
                tame[seen[start:end], i] = stretch
    return tame


def _differences(channel: np.ndarray, order: int) -> np.ndarray:
    """Their sizes; across the gaps only if too few samples are next to each other."""
    found = np.diff(channel, order)
    found = found[~np.isnan(found)]
    return np.abs(found if len(found) >= ENOUGH else np.diff(channel[~np.isnan(channel)], order))


def _noise_level(channel: np.ndarray) -> float:
    """From the median of high differences, which a smooth signal and a few spikes hardly move."""
    orders = range(ORDER, 1, -1)
    order = next((k for k in orders if (~np.isnan(np.diff(channel, k))).sum() >= ENOUGH), ORDER)
    found = _differences(channel, order)
    return np.median(found) / 0.6745 / math.comb(2 * order, order) ** 0.5 if len(found) else 0.0


def noise_levels(cells: np.ndarray) -> np.ndarray:
    return np.array(list(map(_noise_level, cells.T)))


def usual_steps(cells: np.ndarray) -> np.ndarray:
    each = (_differences(channel, 1) for channel in cells.T)
    return np.array([found.mean() if found.any() else 1 for found in each], "f").clip(LEAST_STEP)
