"""A ladder's size, length and weights, from the number of rows and labels and how classes lie."""

import numpy as np

from jaxae.core.pytrees import Scalar
from jaxae.data import arrays
from jaxae.data.arrays import Data
from jaxae.methods.ladder import neighbours

BATCH_SIZE, RATE = 256, 0.005
STEPS_A_ROW, FEWEST_STEPS, MOST_STEPS = 0.5, 1000, 30_000
WORK = 2**44  # rows times weights in a run, at most
WIDTH_A_FEATURE, NARROWEST, WIDEST = 4, 128, 1000
LABELS_A_CLASS = 10, 5000  # each weight moves geometrically from one value to the other over these
WEIGHTS = {
    "corruption": (0.38, 0.28),
    "denoising": (10.0, 1.5),
    "consistency": (1.5, 1.0),
    "decay": (0.05, 0.15),
}
APART, MIXED = 0.45, 0.65  # of chance: how often a row's nearest neighbour is of another class
TELLING_LABELS = 5, 15  # a class; with fewer, even classes that lie apart seem mixed
PILOT_STEPS, FEWEST_PILOTED, MOST_PILOTED_LABELS = 1280, 10_000, 50  # the last is for each class


def hidden(features: int) -> list[int]:
    width = min(max(WIDTH_A_FEATURE * features, NARROWEST), WIDEST)
    return [width, width // 2, width // 4]


def steps(rows: int | None, weights: int) -> int:
    wanted = min(STEPS_A_ROW * (rows or np.inf), MOST_STEPS, WORK / (BATCH_SIZE * weights))
    return max(int(wanted), FEWEST_STEPS)


def needs_pilots(labels_a_class: float, steps: int) -> bool:
    """Whether a cluster may well lack a label, in a run long enough to bear the cost."""
    return labels_a_class <= MOST_PILOTED_LABELS and steps >= FEWEST_PILOTED


def weights(labels_a_class: float, overlap: Scalar = 0.0) -> dict[str, Scalar]:
    """Classes that overlap have no gap for consistency to find, and need a smoother boundary."""
    place = float(np.interp(np.log(labels_a_class), np.log(LABELS_A_CLASS), (0, 1)))
    usual: dict[str, Scalar] = {
        n: few * (many / few) ** place for n, (few, many) in WEIGHTS.items()
    }
    overlap *= float(np.interp(labels_a_class, TELLING_LABELS, (0, 1)))
    usual["consistency"] *= 1 - overlap
    usual["corruption"] *= 1 + overlap * (1 - place)
    return usual


def overlap(z: Data, y: Data) -> Scalar:
    """From 0, if the classes of these scaled rows lie apart, to 1."""
    xp, mixing = arrays.namespace(z, y), neighbours.mixing(z, y)
    return xp.interp(mixing, np.array([APART, MIXED]), np.array([0.0, 1.0]))
