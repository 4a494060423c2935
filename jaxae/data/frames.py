"""The columns of a data frame, or of an array of objects: each holds numbers or categories."""

import collections
import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

type Native = Any  # a frame or series of any library that narwhals knows, or an array
type Category = str | float
type Categories = tuple[Category, ...]

UNSEEN = -1.0  # the code of a category that is not in the list
MOST_CATEGORIES = 256  # the rarer ones count as unseen
# Past so many distinct values, text that is nearly all distinct, or numbers, is no category.
FEW, NEARLY_ALL = 20, 0.9
_NONE = np.array(None)
_DATE = re.compile(r"(\d{4}([-/])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4})([ T].*)?")
_IDENTIFIER = re.compile(r"(?i:(.*[ _.])?(id|index)|id[ _].*|unnamed: 0)|.*[a-z]I[Dd]")


class Column(NamedTuple):
    """`values` are floats with NaN for a gap, or else objects with None."""

    title: str  # for messages
    values: np.ndarray
    declared: bool = False  # as categorical, by its dtype
    kind: str = "float"  # what its numbers were: that, "int" or "bool"

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype != object

    @property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values) if self.is_numeric else np.equal(self.values, _NONE)


def is_frame(x: object) -> bool:
    return nw.dependencies.is_into_dataframe(x)


def names(x: Native) -> tuple[str, ...] | None:
    """The column names of a frame, or of one of its rows."""
    if type(x) is np.ndarray:  # at once, for the latency of one row
        return None
    if nw.dependencies.is_pandas_series(x):
        return tuple(map(str, x.index))
    if nw.dependencies.is_polars_lazyframe(x):
        raise ValueError("this is a LazyFrame; pass its .collect()")
    if not is_frame(x):
        return None
    return tuple(map(str, x.columns if hasattr(x, "dtypes") else nw.from_native(x).columns))


def _is_numbering(known: Sequence[str]) -> bool:
    return all(name == str(place) for place, name in enumerate(known))


def differ(known: Sequence[str], given: Sequence[str]) -> bool:
    """pandas' default numbering says nothing, except against the same numbers in another order."""
    is_unnamed = _is_numbering(known) or _is_numbering(given)
    return known != given and (not is_unnamed or set(known) == set(given))


def places(
    known: Sequence[str] | None, given: Sequence[str] | None, count: int, name: str = "x"
) -> list[int]:
    """Where each `known` column is, among the `count` that were given."""
    if not (known and given and differ(known, given)):
        return list(range(count))
    if missing := [column for column in known if column not in given]:
        raise ValueError(f"{name} lacks the columns {missing}, which the model was trained on")
    if any(given.count(column) + known.count(column) > 2 for column in known):
        raise ValueError(f"column names repeat, so {name} must have just {list(known)}")
    return [given.index(column) for column in known]


def title(index: int, known: Sequence[str] | None) -> str:
    return f"column {index if known is None or _is_numbering(known) else repr(known[index])}"


def series_of(x: Native) -> list[nw.Series]:
    if nw.dependencies.is_pandas_dataframe(x):  # whose names may repeat
        x = x.set_axis(range(x.shape[1]), axis=1)
    return list(nw.from_native(x, eager_only=True).iter_columns())


def columns(x: object, name: str = "x") -> list[Column]:
    known = names(x)
    if isinstance(x, np.ndarray) and x.dtype.kind in "fiub":
        return [
            Column(f"{title(i, None)} of {name}", c) for i, c in enumerate(np.atleast_2d(x).T * 1.0)
        ]
    if not is_frame(x):
        cells = np.atleast_2d(np.asarray(x, object)).T
        return [_of_objects(f"{title(i, known)} of {name}", c) for i, c in enumerate(cells)]
    return [_of_series(f"{title(i, known)} of {name}", s) for i, s in enumerate(series_of(x))]


def _of_series(title: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_temporal():
        raise _dates(title)
    if dtype.is_numeric() or dtype == nw.Boolean:
        wide = nw.Float32 if dtype == nw.Float32 else nw.Float64
        kind = "bool" if dtype == nw.Boolean else "int" if dtype.is_integer() else "float"
        return Column(title, series.cast(wide).to_numpy(), kind=kind)
    values = np.fromiter(series.to_list(), object)
    values[series.is_null().to_numpy()] = None
    if dtype in (nw.Categorical, nw.Enum):
        return Column(title, values, declared=True)
    return _of_objects(title, values)


def _of_objects(title: str, values: np.ndarray) -> Column:
    kinds = set(map(type, values))
    if any(issubclass(kind, datetime.date | datetime.time | np.datetime64) for kind in kinds):
        raise _dates(title)
    if kinds - {str, type(None)}:
        values = np.where(gaps_in(values), _NONE, values)
    if any(issubclass(kind, str) for kind in kinds):
        return Column(title, values)
    kind = np.array([next((value for value in values if value is not None), 0.0)]).dtype.kind
    is_whole = kind in "ib" and not any(isinstance(v, float | np.floating) for v in values)
    try:
        return Column(
            title,
            values.astype(float),
            kind={"b": "bool"}.get(kind, "int") if is_whole else "float",
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"{title} holds neither numbers nor text: {error}") from None


def gaps_in(values: np.ndarray) -> np.ndarray:
    """None, NaN and pandas' NA."""
    if values.dtype != object:
        return values != values
    gaps = (
        v is None or type(v).__name__ == "NAType" or (v != v) is True or (v != v) is np.True_
        for v in values
    )
    return np.fromiter(gaps, bool)


def _dates(title: str) -> ValueError:
    return ValueError(
        f"{title} holds dates or times; drop it, or turn it into the numbers that matter, such "
        "as the month, the weekday or the days since a start; a signal's times go in its index"
    )


def numbers_of(column: Column) -> np.ndarray:
    """Refuses categories, unless there is none in these rows."""
    if column.is_numeric:
        return column.values
    if len(found := column.values[~column.gaps]):
        text = next((value for value in found if not _is_number(value)), found[0])
        raise ValueError(
            f"{column.title} must hold numbers, but has the category or text {text!r}; "
            "convert or drop it, and write a gap as NaN"
        )
    return np.full(len(column.values), np.nan)


def _is_number(value: Category) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        float(value.replace(",", "") if isinstance(value, str) else value)
        return True
    return False


def plain(value: object) -> Category:
    """As a file can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else str(value)


def categories_of(column: Column, name: str | None) -> Categories | None:
    """The commonest first; None for numbers. Refuses what is neither."""
    present = column.values[~column.gaps]
    identifiers = ValueError(
        f"{column.title} has a different value in nearly every row, as identifiers and free text "
        "do, so nothing can be learnt from it; drop it"
    )
    if column.is_numeric:
        named = _IDENTIFIER.fullmatch(name or "") and (present == present.round()).all()
        if named and len(np.unique(present)) == len(present) > FEW:
            raise identifiers
        return None
    counts = collections.Counter(present)
    found = sorted(counts, key=lambda value: (-counts[value], str(value)))
    if found and all(_DATE.fullmatch(str(value)) for value in found[:FEW]) and not column.declared:
        raise _dates(column.title)
    if len(found) > FEW:
        words = [value for value in found if not _is_number(value)]
        if len(words) < (1 - NEARLY_ALL) * len(found) and not column.declared:
            raise ValueError(
                f"{column.title} holds numbers as text, such as {(words or found)[0]!r}; convert "
                "it, with NaN for a gap, or if they are codes give it a categorical dtype"
            )
        if len(found) > NEARLY_ALL * len(present):
            raise identifiers
    return tuple(map(plain, found[:MOST_CATEGORIES])) or None


def codes_of(column: Column, categories: Categories) -> np.ndarray:
    """Each value's place among the `categories`, or `UNSEEN`; NaN for a gap."""
    places = {category: place for place, category in enumerate(categories)}
    seen = {value: places.get(plain(value), UNSEEN) for value in set(column.values[~column.gaps])}
    is_text, was_text = ({isinstance(plain(v), str) for v in each} for each in (seen, categories))
    if seen and not is_text & was_text:
        now, before = ("text", "numbers") if any(is_text) else ("numbers", "text")
        raise ValueError(
            f"{column.title} holds {now}, but in training it held {before}, such as "
            f"{categories[0]!r}"
        )
    return np.array([seen.get(value, np.nan) for value in column.values.tolist()])
