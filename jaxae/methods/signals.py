"""Running a model along a signal of any length."""

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core import models
from jaxae.core.models import Model
from jaxae.data import arrays, chunks, networks, settings, values
from jaxae.methods.restoration import denoised


def _signal(given: ArrayLike) -> np.ndarray:
    signal = arrays.on_host(given, "signal", "signals are cut into windows on the host")
    if signal.ndim != 1 or not len(signal):
        raise ValueError(f"signal must be 1-D and not empty, got shape {signal.shape}")
    values.value_range(signal[:, None], "signal", gaps=True)
    return signal


def windows(signal: ArrayLike, width: int, step: int = 1) -> np.ndarray:
    """Every `step`-th window of a 1-D signal, as rows to train on. It is a view, not a copy."""
    signal = _signal(signal)
    if settings.count("width", width) > len(signal):
        raise ValueError(f"width is {width} but the signal has {len(signal)} samples; lower it")
    return np.lib.stride_tricks.sliding_window_view(signal, width)[:: settings.count("step", step)]


def reconstruct_signal(model: Model, signal: ArrayLike, step: int | None = None) -> Array:
    """Denoises a 1-D signal of any length, by averaging reconstructions of overlapping windows.

    The model's input is the window; `step` defaults to a 32nd of it. The ends are mirrored, so
    every sample is covered alike. NaN samples are filled, by a model trained for gaps.
    """
    width, signal = networks.features(model), _signal(signal)
    step = max(1, width // 32) if step is None else settings.count("step", step)
    if step > width:
        raise ValueError(f"a step of {step} would skip samples; use at most the window, {width}")
    if np.isnan(signal).any() and models.fill_of(model) is None:
        raise ValueError('the signal has NaN; to fill gaps, train the model with noise="missing"')
    frames = windows(np.pad(signal, width, "reflect"), width, step)
    taper = np.hanning(width + 2)[1:-1]  # a window knows least about its own edges
    total, weight = np.zeros((2, len(signal) + 2 * width))
    size = chunks.chunk_rows(len(frames), chunks.widest(model))
    for first, part in chunks.slices(frames, size):
        clean = np.asarray(chunks.map_rows(denoised, model, part, size))
        place = (step * np.arange(len(part))[:, None] + np.arange(width)).ravel()
        span = slice(first * step, first * step + place[-1] + 1)
        total[span] += np.bincount(place, (clean * taper).ravel())
        weight[span] += np.bincount(place, np.tile(taper, len(part)))
    return jax.device_put(arrays.floats(total[width:-width] / weight[width:-width]))
