"""The units that a file's numbers are loaded in."""

import numpy as np


def _fits_a_byte(images: np.ndarray) -> bool:
    return bool(images.min() >= 0 and images.max() <= 255)


def _is_eight_bit(images: np.ndarray) -> bool:
    widened = images.dtype.kind in "iu" and _fits_a_byte(images) and images.max() > 127
    return bool(images.dtype == np.uint8 or widened)


def pixel_divisors(train: np.ndarray, test: np.ndarray) -> tuple[int, int]:
    """What to divide each set of images by, so that both end in the same units."""
    dim, bright = sorted((train, test), key=lambda images: float(images.max()))
    dim_peak, bright_peak = float(dim.max()), float(bright.max())
    both_fit = _fits_a_byte(train) and _fits_a_byte(test)
    dim_is_whole = dim.dtype.kind in "iu"
    # Peaks of like images are taken to agree within a factor of two.
    dim_is_divided = not dim_is_whole and 0 < dim_peak <= 1
    if both_fit and dim_is_divided and bright_peak > max(1, 127 * dim_peak):
        return (1, 255) if dim is train else (255, 1)
    if not (_is_eight_bit(train) or _is_eight_bit(test)):
        return 1, 1
    if both_fit and (dim_is_whole or 2 * dim_peak >= bright_peak):
        return 255, 255
    if train.dtype == test.dtype:  # wide integers, of which one set happens to fit a byte
        return 1, 1
    first, second = (f"{x.dtype} from {x.min():g} to {x.max():g}" for x in (train, test))
    raise ValueError(
        f"the training images are {first} but the test images are {second}, so their units are "
        "unclear; save both as uint8, or both as floats on one scale"
    )
