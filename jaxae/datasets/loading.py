"""From a name or a path to training and test rows."""

import dataclasses
import math
import os
from pathlib import Path

import numpy as np

from jaxae.data import arrays, values
from jaxae.datasets import downloads, units
from jaxae.datasets.folders import read_folder
from jaxae.datasets.formats import read_npz


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Float32 rows and integer labels.

    `image_shape` is None for a table. `held_out` is true when the source had no test split, so
    that a fifth of each class was set aside as one.
    """

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    image_shape: tuple[int, ...] | None
    held_out: bool = False


def load(name_or_path: str | os.PathLike = "digits", *, split: str | None = None) -> Dataset:
    """Loads `"digits"`, `"mnist"`, `"fashion-mnist"`, a folder of data files, or an `.npz` file.

    A folder holds idx files, as MNIST, QMNIST and EMNIST come, or an `.npz` for each array, as
    KMNIST does. If it holds several sets, `split` picks one by the start of its file names, such as
    `"k49"`, or `"letters"` for `emnist-letters-*`. EMNIST's images are turned upright. Labels are
    never renumbered, so they match a mapping file: EMNIST's letters are 1 to 26.

    An `.npz` holds `x_train`, `y_train`, `x_test` and `y_test`, or just `x` and `y`, in either
    case of letters. A download is tried three times, and kept in the user's cache folder, or in
    `$JAXAE_DATA`.

    A table (a 2-D array) keeps its own units. A column whose variation float32 would lose, such as
    a timestamp that spans minutes, is refused: subtract its offset. 8-bit images are divided by
    255, and so are images from 0 to 255 whose training or test counterparts are 8-bit or already
    in [0, 1]; any other mix with 8-bit images is refused.
    """
    path = Path(name_or_path).expanduser()
    is_named = name_or_path in ("digits", *downloads.SOURCES)
    if split is not None and (is_named or path.is_file()):
        raise ValueError(f"split picks a set in a folder, but {name_or_path} is one set; omit it")
    if name_or_path == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _dataset(digits.images / 16, digits.target)
    if name_or_path in downloads.SOURCES:
        path = downloads.download(str(name_or_path))
    if path.is_dir():
        return _dataset(*read_folder(path, split))
    if path.is_file():
        return _dataset(*read_npz(path))
    raise ValueError(
        f"unknown data set {str(name_or_path)!r}; give digits, {', '.join(downloads.SOURCES)}, "
        "or the path of an existing folder of data files or .npz file"
    )


def _checked(x: np.ndarray, y: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    flat = x.reshape(len(x), math.prod(x.shape[1:])) if x.ndim else x
    x = np.asarray(arrays.matrix(flat, name=f"{name} x"))
    values.value_range(x, f"{name} x")
    return x, np.asarray(values.labels(y, len(x), 2**24, f"{name} y")[0])


def _divided(x: np.ndarray, divisor: int) -> np.ndarray:
    return np.divide(x, divisor, dtype=np.float32)


def _dataset(x: np.ndarray, y: np.ndarray, *test: np.ndarray) -> Dataset:
    image_shape = x.shape[1:] if x.ndim > 2 else None
    if test and test[0].shape[1:] != x.shape[1:]:
        raise ValueError(f"training rows have shape {x.shape[1:]}, test rows {test[0].shape[1:]}")
    x, y = _checked(x, y, "training")
    x_test, y_test = _checked(test[0], test[1], "test") if test else (x, y)
    if image_shape:  # pixels share one scale, so a single flat pixel is no loss
        values.float32_holds(x.reshape(-1, 1), "the training pixels")
    else:
        values.float32_holds(x, "training x", negligible=0)  # each column will be rescaled
    divisor, test_divisor = units.pixel_divisors(x, x_test) if image_shape else (1, 1)
    x = _divided(x, divisor)
    if test:
        return Dataset(x, y, _divided(x_test, test_divisor), y_test, image_shape)
    order = np.random.default_rng(0).permutation(len(x))
    is_test = np.zeros(len(x), bool)
    is_test[order[np.argsort(y[order], kind="stable")][4::5]] = True
    if not is_test.any():
        raise ValueError(f"{len(x)} rows are too few to hold out a test split; give at least 5")
    return Dataset(x[~is_test], y[~is_test], x[is_test], y[is_test], image_shape, held_out=True)
