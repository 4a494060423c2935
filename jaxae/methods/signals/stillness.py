"""Telling a stuck sensor from one that is often still, as a rain gauge is."""

import numpy as np
from flax import struct

from jaxae.data.arrays import Data

STILL = 0.03  # of a channel's usual step: a smaller change is none
ORDINARY, GAIN = 12.0, 2.0  # a surprise counts beyond the first, and then so many times
LEAST_CHANCE, HABIT = 0.1, 3  # fewer runs than that may all be faults


class Stillness(struct.PyTreeNode):
    """For each channel, the chance that a still run goes on: [2], at its `rest` and elsewhere."""

    rest: Data  # the value that it holds most often
    chances: Data

    def surprises(self, cells: np.ndarray, step: np.ndarray) -> np.ndarray:
        """For each sample, from −2 log of the chance of a still run as long as the one it is in.

        Channels are often calm together, so they share the score of the most surprising one.
        """
        found = np.zeros(cells.shape)
        each = zip(cells.T, step, np.asarray(self.rest), np.asarray(self.chances), strict=True)
        for i, (channel, usual, rest, chances) in enumerate(each):
            lengths, elsewhere = _runs(channel, usual, rest)
            surprise = -2 * (lengths - 2).clip(0) * np.log(chances[1 * elsewhere])
            found[:, i] = GAIN * (surprise - ORDINARY).clip(0).repeat(lengths)
        return found * (found.max(1) / found.sum(1).clip(1e-30))[:, None]


def _runs(channel: np.ndarray, step: float, rest: float) -> tuple[np.ndarray, np.ndarray]:
    """The length of each, and whether it is away from `rest`."""
    starts = np.flatnonzero(~(np.abs(np.diff(channel, prepend=np.nan)) <= STILL * step))
    return np.diff(starts, append=len(channel)), ~(np.abs(channel[starts] - rest) <= STILL * step)


def _chance(lengths: np.ndarray) -> float:
    """The longest runs are cut short, since the training signal may itself have been stuck."""
    return max(1 - 1 / (lengths.clip(max=5 * np.median(lengths)) - 1).mean(), LEAST_CHANCE)


def fit_stillness(cells: np.ndarray, step: np.ndarray) -> Stillness:
    rests, chances = [], []
    for channel, usual in zip(cells.T, step, strict=True):
        held, counts = np.unique(channel[~np.isnan(channel)], return_counts=True)
        lengths, elsewhere = _runs(channel, usual, rest := held[counts.argmax()])
        at_rest, others = (lengths[(lengths > 1) & (elsewhere == away)] for away in (False, True))
        usually = _chance(others) if len(others) >= HABIT else LEAST_CHANCE
        resting = _chance(at_rest) if len(at_rest) >= HABIT else usually
        rests.append(rest)
        chances.append([1 if counts.max() > counts.sum() / 2 else resting, usually])
    return Stillness(np.array(rests, "f"), np.array(chances, "f"))
