"""Cutting a signal into windows, and joining what a model makes of them."""

from collections.abc import Callable

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae.data import arrays, chunks, frames, settings, values


def checked(given: ArrayLike, name: str = "signal") -> np.ndarray:
    signal = arrays.on_host(given, name, "signals are cut into windows on the host")
    if signal.ndim not in (1, 2) or not signal.size:
        raise ValueError(
            f"{name} must be [time] or [time, channels] and not empty, got shape {signal.shape}"
        )
    names = frames.names(given) if signal.ndim == 2 else None
    values.value_range(signal.reshape(len(signal), -1), name, gaps=True, columns=names)
    return signal


def windows(signal: ArrayLike, width: int, step: int = 1) -> np.ndarray:
    """Every `step`-th window of a signal, as rows to train on. They are a view, not copies.

    For [time, channels], a row is `width` × channels long, one time step after another.
    """
    signal = checked(signal)
    if settings.count("width", width) > len(signal):
        raise ValueError(f"width is {width} but the signal has {len(signal)} samples; lower it")
    channels = signal[0].size
    every = np.lib.stride_tricks.sliding_window_view(signal.reshape(-1), width * channels)
    return every[:: settings.count("step", step) * channels]


def overlapped[T](
    fn: Callable[[T, Array], Array],
    model: T,
    padded: np.ndarray,
    shape: tuple[int, int, int],
    wanted: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """The mean over windows of `fn(model, rows)`, as [time, outputs], less a window at each end.

    `shape` is the width, the step and the rows in a chunk. Only `wanted` rows are computed.
    """
    width, step, size = shape
    rows = windows(padded, width, step)
    chosen = np.arange(len(rows)) if wanted is None else np.flatnonzero(wanted(rows))
    taper = np.hanning(width + 2)[1:-1, None]  # a window knows least about its own edges
    total, weight = None, np.full((len(padded), 1), 1e-300)
    for first in range(0, len(chosen), size):
        some = chosen[first : first + size]
        found = np.asarray(chunks.map_rows(fn, model, rows[some], size))
        found = found.reshape(len(some), width, -1) * taper
        total = np.zeros((len(padded), found.shape[2])) if total is None else total
        if len(some) < width:
            for start, part in zip(some * step, found, strict=True):
                total[start : start + width] += part
                weight[start : start + width] += taper
        else:
            for offset in range(width):
                total[some * step + offset] += found[:, offset]
                weight[some * step + offset] += taper[offset]
    assert total is not None
    return (total / weight)[width:-width]
