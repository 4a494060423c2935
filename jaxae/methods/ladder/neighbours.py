"""What near neighbours say of a division into classes. Rows are scaled, and may be repeated."""

import numpy as np

from jaxae.data import arrays
from jaxae.data.arrays import Data

NEIGHBOURS = 10


def mixing(z: Data, y: Data) -> Data:
    """How often a row's nearest neighbour is of another class, as a share of chance."""
    nearest, chance = _squared_distances(z).argmin(1), (y[:, None] != y).mean()
    return (y[nearest] != y).mean() / arrays.namespace(z, y).maximum(chance, 1e-9)


def ratio_cut(z: np.ndarray, y: np.ndarray, classes: int) -> float:
    """A row's ties to neighbours of other classes, averaged within each class and then over them.

    It is large if a boundary runs through a dense cluster. A class with no rows counts as all cut.
    """
    distances = np.asarray(_squared_distances(z))
    nearest = distances.argpartition(NEIGHBOURS)[:, :NEIGHBOURS]
    distances = np.take_along_axis(distances, nearest, 1)
    ties = np.exp(-2 * distances / np.median(distances[np.isfinite(distances)]))
    cut = (ties * (y[nearest] != y[:, None])).sum(1) / ties.sum(1).mean()
    return float(np.mean([cut[y == c].mean() if c in y else 1 for c in range(classes)]))


def _squared_distances(z: Data) -> Data:
    """Infinite from a row to its own copies."""
    squares = (z**2).sum(1)
    distances = squares[:, None] + squares - 2 * z @ z.T
    return arrays.namespace(z).where(distances > 1e-4 * squares.mean(), distances, np.inf)
