"""Telling a column's wild values, such as −9999, from its long tail. Samples come sorted."""

import numpy as np

from jaxae.data import arrays, chunks
from jaxae.data.arrays import Data

WILD = 10  # times a column's range: a wider gap than this cuts off wild values
UNITS = 40  # ranges: so far out, and so spread, are values in other units
RARE = 0.05  # so large a share of the rows may be wild; more, only if they hold a sentinel or two


def is_nines(x: Data) -> Data:
    """Such as 99 or −9999."""
    xp = arrays.namespace(x)
    return (xp.abs(x) >= 9) & (
        xp.abs(10 ** xp.round(xp.log10(xp.abs(x) + 1)) - 1 - xp.abs(x)) < 0.2
    )


def tame_range(sample: Data, numeric: np.ndarray, misread: float) -> tuple[Data, Data, Data, Data]:
    """Each column's lowest and highest tame value, and the fences beyond which the wild ones lie.

    Up to a share `misread` of a column may be in other units.
    """
    xp, marks = arrays.namespace(sample), _negative_marks(sample)
    sample, mark = xp.where(marks, np.nan, sample), xp.where(marks, sample, -np.inf).max(0)
    low, high = -_highest_tame(-sample, misread), _highest_tame(sample, misread)
    reach = xp.where(numeric & _is_varied(sample), WILD * (high - low), np.inf)
    return low, high, xp.maximum(low - reach, mark / 2), high + reach


def _negative_marks(sample: Data) -> Data:
    """Such as −9999 in a column with no other negative value: it is wild however wide that is."""
    marks = is_nines(sample) & (sample < -90)
    return marks & ~((sample < 0) & ~marks).any(0) & (sample > 0).any(0)


def _is_varied(ordered: Data) -> Data:
    """Of a column that nearly always holds one value, a sample cannot tell what is wild."""
    xp = arrays.namespace(ordered)
    count = (~xp.isnan(ordered)).sum(0)
    ends = xp.take_along_axis(ordered, xp.stack([count // 100, count - 1 - count // 100]), 0)
    return ends[1] > ends[0]


def _highest_tame(sample: Data, misread: float) -> Data:
    """The value under each column's first wild gap, or its highest; 0 if it has no value.

    The range is measured from the lower quartile of the distinct values, among which a sentinel
    counts once, however common it is.
    """
    xp = arrays.namespace(sample)
    ordered = xp.sort(sample, 0)
    seen, gaps = ~xp.isnan(ordered), xp.diff(ordered, axis=0, append=ordered[-1:])
    rank, count = (gaps > 0).cumsum(0) - (gaps > 0), seen.sum(0)
    base = xp.where(rank >= (rank[-1] + 1) // 4, xp.where(seen, ordered, np.inf), np.inf).min(0)
    rows_above = count - 1 - np.arange(len(ordered))[:, None]
    is_sentinel = is_nines(ordered + gaps) | (gaps > WILD**2 * (ordered - base))
    is_sentinel &= (rank[-1] - rank <= 2) & (rows_above < count / 2)
    few = (rows_above <= RARE * count) | is_sentinel
    ends = (few & (ordered > base) & (gaps > WILD * (ordered - base))) | (rows_above == 0)
    highest = xp.where(ends, ordered, np.inf).min(0)

    # Values in other units leave no gap if their smallest are near 0, but they spread far wider.
    lower, upper = (
        xp.take_along_axis(ordered, (count - 1 - rows_above * i // 4).clip(0, len(ordered) - 1), 0)
        for i in (3, 1)
    )
    ends = xp.minimum(lower - ordered, upper - lower) > UNITS * (ordered - base)
    is_varied = rank > 0.4 * rank[-1]  # just above the base, any tail would seem far
    ends &= (rows_above <= misread * count) & (ordered > base) & (lower <= highest) & is_varied
    return xp.where(count > 0, xp.where(ends, ordered, highest).min(0), 0)


def extremes(
    raw: Data, weight: Data | None, known: tuple[Data, Data], fences: tuple[Data, Data]
) -> tuple[Data, Data, tuple[int, ...]]:
    """Over all the rows: each column's tame range, and which columns have gaps."""
    (low, high), gappy = known, np.zeros(raw.shape[1], bool)
    for start, part in chunks.slices(raw):
        part = part if weight is None else part[np.asarray(weight[start:][: len(part)]) > 0]
        lowest, highest = (
            (part.min(0).astype(float), part.max(0).astype(float)) if len(part) else (low, high)
        )
        gappy |= np.isnan(np.asarray(lowest))
        if (odd := ~((lowest >= fences[0]) & (highest <= fences[1]))).any():
            cells = part[:, odd].astype(float)
            tame = (cells >= fences[0][odd]) & (cells <= fences[1][odd])
            lowest[odd] = cells.min(0, where=tame, initial=np.inf)
            highest[odd] = cells.max(0, where=tame, initial=-np.inf)
        low, high = np.minimum(low, lowest), np.maximum(high, highest)
    return low, high, tuple(np.flatnonzero(gappy).tolist())
