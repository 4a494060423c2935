"""New tables from a user's, in the same library and with the same dtypes."""

import decimal
from collections.abc import Mapping

import narwhals.stable.v2 as nw
import numpy as np

from jaxae.data import frames
from jaxae.data.frames import Category, Native

type Fills = Mapping[int, tuple[np.ndarray, list[Category]]]  # by column: rows, and values


def take(x: Native, rows: np.ndarray) -> Native:
    if nw.dependencies.is_pandas_dataframe(x):
        return x.iloc[rows]
    return nw.from_native(x)[rows].to_native() if frames.is_frame(x) else x[rows]


def joined(first: Native, second: Native) -> Native:
    """The rows of two tables that have the same columns, though perhaps not the same dtypes."""
    if not frames.is_frame(first):
        return np.concatenate([first, np.asarray(second)])
    library, is_pandas = nw.get_native_namespace(first), nw.dependencies.is_pandas_dataframe(first)
    if not frames.is_frame(second):
        orient = (
            {"columns": first.columns} if is_pandas else {"schema": first.columns, "orient": "row"}
        )
        second = library.DataFrame(second, **orient)
    if nw.get_native_namespace(second) is not library:
        raise ValueError(f"X is a {library.__name__} frame, so unlabelled must be one too")
    if not is_pandas:
        return library.concat([first, second], how="vertical_relaxed")
    categorical = dict.fromkeys(first.select_dtypes("category"), "category")
    return library.concat([first, second]).astype(categorical)


def filled(x: Native, fills: Fills) -> Native:
    """A copy of a table, with some of its cells set."""
    if isinstance(x, np.ndarray):
        is_text = any(isinstance(values[0], str) for _, values in fills.values())
        x = x.astype(object if is_text else x.dtype)
        for i, (rows, values) in fills.items():
            x[rows, i] = values
        return x
    series = frames.series_of(x)
    if nw.dependencies.is_pandas_dataframe(x):
        x = x.copy()
        for i, (rows, values) in fills.items():
            x.isetitem(i, _filled_pandas(x.iloc[:, i], rows, *_cast(series[i], values)))
        return x
    frame = nw.from_native(x, eager_only=True)
    for i, (rows, values) in fills.items():
        cells, dtype = np.fromiter(series[i].to_list(), object), series[i].dtype
        cells[rows], fits = _cast(series[i], values)
        if isinstance(dtype, nw.Enum):
            dtype = nw.Enum(dict.fromkeys([*dtype.categories, *map(str, values)]))
        kept, name = dtype if fits else None, series[i].name
        if nw.dependencies.is_pyarrow_table(x) and dtype == nw.Categorical:
            frame = frame.with_columns(_categorical_arrow(series[i].to_native(), cells).alias(name))
            continue
        frame = frame.with_columns(
            nw.new_series(name, cells.tolist(), kept, backend=frame.implementation)
        )
    return frame.to_native()


def _cast(series: nw.Series, values: list[Category]) -> tuple[list[object], bool]:
    """The values as the column holds them, if it can: one that is all gaps may have any dtype."""
    dtype, is_text = series.dtype, isinstance(values[0], str)
    if dtype == nw.Object and not is_text:
        first = next(iter(series.drop_nulls().to_list()), None)
        if isinstance(first, decimal.Decimal):
            return [decimal.Decimal(str(value)) for value in values], True
    if dtype in (nw.Object, nw.Categorical, nw.Enum) and (
        is_text or not nw.dependencies.is_polars_series(series.to_native())
    ):
        return [*values], True
    if is_text or not (dtype.is_numeric() or dtype == nw.Boolean):
        return [*values], is_text and dtype == nw.String
    numbers = np.array(values, float)
    if isinstance(dtype, nw.Decimal):
        return [round(decimal.Decimal(number), dtype.scale) for number in numbers], True
    if dtype == nw.Boolean:
        return (numbers >= 0.5).tolist(), True
    return (numbers.round().astype(int) if dtype.is_integer() else numbers).tolist(), True


def _categorical_arrow(old: Native, cells: np.ndarray) -> nw.Series:
    """narwhals would make any categories text."""
    import pyarrow

    values = pyarrow.array(cells.tolist(), old.type.value_type).dictionary_encode()
    return nw.from_native(pyarrow.chunked_array([values.cast(old.type)]), series_only=True)


def _filled_pandas(series: Native, rows: np.ndarray, values: list[object], fits: bool) -> Native:
    if series.dtype == "category":
        own = {frames.plain(category): category for category in series.cat.categories}
        series = series.cat.add_categories([v for v in dict.fromkeys(values) if v not in own])
        values = [own.get(value, value) for value in values]  # type: ignore[call-overload]
    cells = series.astype(object)
    cells.iloc[rows] = values
    return cells.astype(series.dtype) if fits else cells.infer_objects()
