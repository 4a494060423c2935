"""Filling, denoising and scoring a signal of any length."""

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core import models
from jaxae.core.models import Model
from jaxae.data import arrays, chunks, frame_edits, frames, networks, settings
from jaxae.data.arrays import Data
from jaxae.methods.restoration import denoised
from jaxae.methods.signals.fitting import SignalModel
from jaxae.methods.signals.network import BANDS, Masked
from jaxae.methods.signals.reading import cells_of, tamed
from jaxae.methods.signals.windows import checked, overlapped

SPAN, CHUNK_SAMPLES = 4, 4096  # a window is so many times the network's width
TURNS = 8  # in which every sample is hidden once
LEAST_KEPT = 0.08  # a blind guess is never perfect, though its variance may be put that low
SPIKE = 25.0  # squared deviations
FREEDOM = 8  # of the t distribution by which an error is judged


def _guessed(network: Masked, rows: Array) -> Array:
    """Each sample, or a gap's mean; and then its variance."""
    guess = network(x := rows.reshape(len(rows), -1, len(network.step)))
    return jnp.concatenate([jnp.where(jnp.isnan(x), guess.mean, x), guess.variance], -1)


def _guesses(model: SignalModel, cells: np.ndarray) -> np.ndarray:
    """[2, time, channels]: the mean and variance of each gap."""
    width = SPAN * model.network.width
    padded = np.pad(cells, ((width, width), (0, 0)), constant_values=np.nan)
    shape = width, width // 2, max(CHUNK_SAMPLES // width, 1)
    found = overlapped(_guessed, model.network, padded, shape, lambda x: np.isnan(x).any(1))
    return np.array(np.split(found, 2, 1))


def _blind_guesses(model: SignalModel, cells: np.ndarray) -> np.ndarray:
    """The same for every sample, each from the others."""
    found, turns = np.zeros((2, *cells.shape)), np.indices(cells.shape).sum(0) % TURNS
    for turn in range(TURNS):
        hidden = turns == turn
        found[:, hidden] = _guesses(model, np.where(hidden, np.nan, cells))[:, hidden]
    return found


def _in_units(model: SignalModel, cells: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Within the range of the training signal and this one, so that a count stays positive."""
    columns = jax.device_get(model.columns)
    low = np.fmin(columns.low, np.fmin.reduce(cells))
    high = np.fmax(columns.high, np.fmax.reduce(cells))
    return columns.values(guesses.clip(low, high))


def restore_signal(model: SignalModel, signal: ArrayLike) -> frames.Native:
    """The signal with its NaN samples filled, and all the others exactly as they were.

    A data frame or a pandas series comes back as one, and anything else as a NumPy array.
    """
    if not isinstance(model, SignalModel):
        raise ValueError("restore_signal takes a model from fit_signal; or use reconstruct_signal")
    if nw.dependencies.is_pandas_series(signal):
        column = signal.to_frame((model.columns.names or [0])[0])
        return restore_signal(model, column).iloc[:, 0].rename(signal.name)
    gaps = np.isnan(cells := cells_of(model.columns, signal))
    tame = tamed(model.columns, cells)
    filled = _in_units(model, tame, _guesses(model, tame)[0])
    if not frames.is_frame(signal):
        array = np.array(checked(signal))
        array[gaps.reshape(array.shape)] = filled[gaps]
        return array
    places = frames.places(model.columns.names, frames.names(signal), len(gaps.T))
    rows = {i: np.flatnonzero(gaps[:, i]) for i in np.flatnonzero(gaps.any(0)).tolist()}
    fills = {places[i]: (some, filled[some, i].tolist()) for i, some in rows.items()}
    return frame_edits.filled(signal, fills)


def _denoised(model: SignalModel, signal: ArrayLike) -> np.ndarray:
    """Of a sample's error from its blind guess, the noise's share of the variance is removed."""
    cells = tamed(model.columns, cells_of(model.columns, signal))
    mean, variance = _blind_guesses(model, cells)
    noise = np.asarray(model.noise) / np.asarray(model.columns.scale)
    kept = np.nan_to_num(cells - mean) * (1 - noise**2 / variance).clip(LEAST_KEPT)
    return _in_units(model, cells, mean + kept)


def reconstruct_signal(
    model: Model | SignalModel, signal: ArrayLike, step: int | None = None
) -> Data:
    """Denoises a signal of any length, [time] or [time, channels], and fills its NaN samples.

    A model from `fit_signal` gives a NumPy array. Any other must have been trained on `windows`,
    and to fill gaps with `noise="missing"`: its reconstructions of windows `step` apart, by default
    a 32nd of one, are averaged. The ends are mirrored, so every sample is covered alike.
    """
    array = checked(signal)
    if isinstance(model, SignalModel):
        names = frames.names(signal) if array.ndim > 1 else None
        places = frames.places(model.columns.names, names, array[0].size)
        return _denoised(model, signal)[:, np.argsort(places)].reshape(array.shape)
    width, rest = divmod(networks.features(model), array[0].size)
    if rest or not width:
        raise ValueError(
            f"the model takes {networks.features(model)} features, which is no window of a signal "
            f"of shape {array.shape}; give it as [time, channels], as in training"
        )
    step = max(1, width // 32) if step is None else settings.count("step", step)
    if step > width:
        raise ValueError(f"a step of {step} would skip samples; use at most the window, {width}")
    if np.isnan(array).any() and models.fill_of(model) is None:
        raise ValueError('the signal has NaN; use fit_signal, or train with noise="missing"')
    padded = np.pad(array.reshape(len(array), -1), ((width, width), (0, 0)), "reflect")
    size = chunks.chunk_rows((len(array) + width) // step + 1, chunks.widest(model))
    clean = overlapped(denoised, model, padded, (width, step, size))
    return jax.device_put(arrays.floats(clean.reshape(array.shape)))


def channel_scores(model: SignalModel, signal: ArrayLike) -> np.ndarray:
    """[time, channels]: −2 log of how unlikely each sample is, and how long it has been still."""
    cells = cells_of(model.columns, signal)

    def squares(shown: np.ndarray, times: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        mean, variance = _blind_guesses(model, shown[times])
        return np.nan_to_num((cells[times] - mean) ** 2 / variance)

    found = squares(tame := tamed(model.columns, cells))
    # A spike also spoils the guesses around it, so those are made again without it.
    spikes = (found > SPIKE) & (found == scipy.ndimage.maximum_filter(found, (5, 2 * len(found.T))))
    if spikes.any():
        reach, within = model.network.width + 2**BANDS, scipy.ndimage.maximum_filter1d
        spoilt, context = (within(spikes.any(1), 2 * steps + 1) for steps in (reach, 2 * reach))
        found[spoilt] = squares(np.where(spikes, np.nan, tame), context)[spoilt[context]]
    stuck = model.stillness.surprises(cells, np.asarray(model.network.step))
    return (FREEDOM + 1) * np.log1p(found / FREEDOM) + stuck
