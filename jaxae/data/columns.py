"""The one place where a table's columns are scaled and encoded."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxae.core.pytrees import static
from jaxae.data import arrays, chunks, frames, shuffling, values, wild
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer
from jaxae.data.frames import Categories

SAMPLE_ROWS, SAMPLE_ENTRIES = 8192, 2**21
WIDEST = 10  # deviations; a rare or heavy-tailed column is given a larger unit
FARTHEST = 1e9  # a scaled cell's square must stay finite

_BOUNDS = "low", "high", "least", "most"


class Columns(struct.PyTreeNode):
    """How to read a table, as learnt from its training rows.

    A number becomes `(x − centre − remainder) / scale`; the remainder is what float32 could not
    hold of the centre. In those units, the training rows run from `low` to `high`, but for any
    wild values, which lie beyond `least` and `most`. `categories` has each column's values, or None
    for numbers. The columns in `gappy` had gaps.
    """

    centre: Data
    remainder: Data
    scale: Data
    low: Data
    high: Data
    least: Data
    most: Data
    names: tuple[str, ...] | None = static(None)
    categories: tuple[Categories | None, ...] = static(())
    gappy: tuple[int, ...] = static(())

    def raw(self, x: ArrayLike, name: str = "x") -> Data:
        """The cells before scaling."""
        return _raw(x, self.names, self.categories, name)

    def cells(self, x: ArrayLike, name: str = "x") -> Data:
        """One float32 a cell: a scaled number, a category's place in its list, or NaN for a gap.

        A frame's columns are matched by name. An unseen category is −1.
        """
        return self.scaled(self.raw(x, name), name)

    def scaled(self, raw: Data, name: str = "x") -> Data:
        rows = arrays.matrix(raw[None] if raw.ndim == 1 else raw, len(self.categories), name)
        if any(map(is_tracer, (rows, self.centre))) or chunks.on_accelerator(rows):
            z = (jnp.asarray(rows) - self.centre - self.remainder) / self.scale
            return z.clip(-FARTHEST, FARTHEST).reshape(raw.shape)
        values.value_range(rows, name, gaps=True, columns=self.names)
        # In the data's own precision: float32 could lose a column with a large offset.
        dtype = np.promote_types(rows.dtype if rows.dtype.kind in "fiu" else "f", "f")
        centre, scale = self.mean.astype(dtype), np.asarray(self.scale, dtype)
        constant = np.asarray(self.low) == np.asarray(self.high)
        result = chunks.like(rows, rows.shape, np.float32)
        for start, part in chunks.slices(rows):
            with np.errstate(over="ignore"):
                z = ((part - centre) / scale).clip(-FARTHEST, FARTHEST)
            z[:, constant] = z[:, constant].round(12)  # or the centre's rounding would be learnt
            result[start : start + len(part)] = z
            chunks.release(result)
        return result.reshape(raw.shape)

    @property
    def is_number(self) -> np.ndarray:
        return np.array([not found for found in self.categories])

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.centre, float) + np.asarray(self.remainder, float)

    def values(self, cells: np.ndarray, within: tuple[Data, Data] | None = None) -> np.ndarray:
        """The inverse of `cells`: floats, or if there are categories objects."""
        scale = np.asarray(self.scale, float)
        step = 10 ** (5 - np.floor(np.log10(scale)))  # finer digits are float32's rounding
        numbers = np.round((cells * scale + self.mean) * step) / step
        numbers = numbers if within is None else numbers.clip(*within)
        result = numbers.astype(object) if any(self.categories) else numbers
        for i, found in enumerate(self.categories):
            if found:
                result[:, i] = np.array(found, object)[cells[:, i].astype(int)]
        return result

    def tamed(self, cells: Data, pinned: bool = False) -> Data:
        """With each wild value as a gap, or `pinned` one unit outside its column's range."""
        xp = arrays.namespace(cells, self.least)
        below, above = cells < xp.asarray(self.least), cells > xp.asarray(self.most)
        low, high = (
            (xp.asarray(self.low) - 1, xp.asarray(self.high) + 1) if pinned else [np.nan] * 2
        )
        if xp is not np:
            return xp.where(below, low, xp.where(above, high, cells))
        if below.any() or above.any():
            np.copyto(cells := np.array(cells), low, where=below)
            np.copyto(cells, high, where=above)
        return cells

    def require_units(self, cells: np.ndarray) -> None:
        """Refuses a column that is wild in nearly every row, and not by holding a sentinel."""
        is_wild = (cells < np.asarray(self.least)) | (cells > np.asarray(self.most))
        for i in np.flatnonzero(is_wild.mean(0) > 0.9).tolist():
            if len(np.unique(cells[is_wild[:, i], i])) > 2:
                low, high = (self.mean + np.stack([self.low, self.high]) * self.scale)[:, i]
                raise ValueError(
                    f"{frames.title(i, self.names)} is far from the {low:.4g} to {high:.4g} of the "
                    "training rows; give it in their units"
                )

    def require_values(self, cells: Data) -> None:
        if isinstance(cells, np.ndarray) and (empty := np.isnan(np.fmax.reduce(cells, 0))).any():
            title = frames.title(int(empty.argmax()), self.names)
            raise ValueError(f"{title} is NaN in every row, so there is nothing to learn; drop it")

    @property
    def owners(self) -> np.ndarray:
        """The column from which each of `one_hot`'s comes."""
        widths = [len(found or [0]) for found in self.categories]
        return np.repeat(np.arange(len(widths)), widths)

    def one_hot(self, cells: Data) -> Data:
        """Each category as a column of its own. A gap is NaN in all of them."""
        if not any(self.categories):
            return cells
        xp, wide = arrays.namespace(cells), cells[..., self.owners]
        codes = np.concatenate([range(len(c)) if c else [np.nan] for c in self.categories])
        return xp.where(np.isnan(codes) | xp.isnan(wide), wide, wide == codes)

    def features(self, cells: np.ndarray) -> np.ndarray:
        """Finite rows for any model: one-hot and tamed, with a gap as 0, and flagged at the end."""
        wide = np.asarray(self.one_hot(self.tamed(cells, pinned=True)))
        wide = np.nan_to_num(wide) if np.isnan(wide.min()) else wide
        return np.hstack([wide, np.isnan(cells[:, self.gappy])]) if self.gappy else wide

    def from_features(self, features: np.ndarray) -> np.ndarray:
        """The nearest cells."""
        ends = np.flatnonzero(np.diff(self.owners, append=-1)) + 1
        pairs = zip(np.split(features, ends, 1), self.categories, strict=False)
        return np.column_stack([part.argmax(1) if found else part for part, found in pairs])

    def rescaled(self, centre: Data | float, scale: Data) -> Self:
        """With this centre and scale for the numbers, given in the present units."""
        xp, numeric = arrays.namespace(scale), self.is_number
        centre, scale = xp.where(numeric, centre, 0), xp.where(numeric, scale, 1)
        fields = {name: (getattr(self, name) - centre) / scale for name in _BOUNDS}
        offset = self.remainder + centre * self.scale
        rounded = (self.centre + offset).astype(np.float32)
        fields |= {"centre": rounded, "remainder": (self.centre - rounded) + offset}
        fields |= {"scale": self.scale * scale}
        return self.replace(**{name: a.astype(np.float32) for name, a in fields.items()})


def plain(centre: Data, scale: Data) -> Columns:
    """For columns of numbers of which nothing more is known."""
    endless = np.full(np.shape(centre), np.inf, np.float32)
    bounds, count = (-endless, endless) * 2, np.shape(centre)[-1]
    return Columns(centre, np.zeros_like(endless), scale, *bounds, categories=(None,) * count)  # type: ignore[misc]


def _is_numeric_array(x: object) -> bool:
    if frames.is_frame(x):
        return False
    if isinstance(x, list | tuple):
        return not any(isinstance(cell, str) or cell is None for cell in np.ravel(x))
    return getattr(getattr(x, "dtype", None), "kind", "f") not in "OUT"


def _raw(
    x: ArrayLike,
    known: tuple[str, ...] | None,
    categories: tuple[Categories | None, ...],
    name: str,
) -> Data:
    """The cells before scaling."""
    given = frames.names(x)
    if _is_numeric_array(x) and not any(categories) and given is None:
        return arrays.array(x, name)
    found = frames.columns(x, name)
    found = [found[i] for i in frames.places(known, given, len(found), name)]
    if len(found) != len(categories):
        raise ValueError(f"{name} has {len(found)} features but the model takes {len(categories)}")
    cells = _stacked(found, categories)
    return cells if frames.is_frame(x) or np.ndim(x) > 1 else cells[0]


def _stacked(found: list[frames.Column], categories: tuple[Categories | None, ...]) -> np.ndarray:
    pairs = zip(found, categories, strict=True)
    return np.array([frames.codes_of(c, k) if k else frames.numbers_of(c) for c, k in pairs]).T


def read_table(
    x: ArrayLike, weight: ArrayLike | None = None, name: str = "x", misread: float = wild.RARE
) -> tuple[Columns, Data]:
    """How to read a table, and its cells before they are `scaled`.

    Each column of numbers is standardised without its wild values, but spans at most 10 units.
    Rows of no `weight` are left out. Up to a share `misread` of a column may be in other units.
    """
    names = frames.names(x)
    categories: tuple[Categories | None, ...] = ()
    gappy: tuple[int, ...] = ()
    if _is_numeric_array(x):
        whole = arrays.array(x, name)
    else:
        found = frames.columns(x, name)
        categories = tuple(map(frames.categories_of, found, names or [None] * len(found)))
        whole = _stacked(found, categories)
    raw = arrays.matrix(whole, name=name)
    weight = None if weight is None else values.weights(weight, whole.shape[:-1], "sample_weight")
    categories = categories or (None,) * raw.shape[1]
    values.value_range(raw, name, gaps=True, columns=names)
    sample, numeric = _sample(raw, weight), np.array([not found for found in categories])
    xp = arrays.namespace(sample)
    low, high, least, most = wild.tame_range(sample, numeric, misread)
    if xp is np:
        low, high, gappy = wild.extremes(raw, weight, (low, high), (least, most))

    tame = (sample >= least) & (sample <= most)
    count = xp.maximum(tame.sum(0), 1)
    mean = low + xp.where(tame, sample - low, 0).sum(0) / count
    deviation = xp.sqrt((xp.where(tame, sample - mean, 0) ** 2).sum(0) / count)
    varies = high - low > np.finfo(np.float32).tiny
    extent = xp.where(varies, high - low, xp.where(xp.abs(low) > 1e-30, xp.abs(low), 1))
    scale = xp.where(varies, xp.maximum(deviation, extent / WIDEST), extent)
    zeros = xp.zeros_like(mean)
    unscaled = Columns(zeros, zeros, zeros + 1, low, high, least, most, names, categories, gappy)
    return unscaled.rescaled(mean, scale), whole


def _sample(raw: Data, weight: Data | None) -> Data:
    """Sorted column by column, with the gaps last, so that the rows' order does not matter."""
    size = min(max(SAMPLE_ENTRIES // raw.shape[1], 256), SAMPLE_ROWS)
    xp, position = arrays.namespace(raw, weight), np.arange(size) * shuffling.GOLDEN_RATIO % 1
    if weight is not None:
        index = shuffling.by_weight(shuffling.cumulative(weight), position)
    else:
        index = np.arange(len(raw)) if len(raw) <= size else (position * len(raw)).astype(int)
    rows = chunks.gather(raw, index)
    return xp.sort(np.asarray(rows, float) if xp is np else arrays.floats(rows), 0)
