"""The rows that a detector's members learn: scaled, tamed, and dealt into two halves."""

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxae.data import arrays, chunks, sources, tables
from jaxae.data.arrays import Data
from jaxae.data.columns import WIDEST, Columns, read_table
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.data.tables import Table
from jaxae.methods.anomalies.detector import marks_of

MOST_MARKED = 2**15  # rows; a member sees too little of a larger table to remember any row
NO_MARK = np.uint32(2**32 - 1)


def tame(columns: Columns, x: ArrayLike, weight: Data | None, name: str = "x") -> Table:
    features = columns.one_hot(columns.tamed(columns.cells(x, name)))
    return tables.checked(features, None, weight, gaps=True, name=name)


def _read(x: ArrayLike, weight: ArrayLike | None, misread: float) -> tuple[Columns, Data]:
    """A change in a constant column is at least as odd as the rarest value of any other."""
    columns, raw = read_table(x, weight, misread=misread)
    return columns.rescaled(0, 1 / (1 + (WIDEST - 1) * (columns.low == columns.high))), raw


def opened(x: Rows, weight: Rows | None, misread: float) -> tuple[Columns, Source]:
    if not sources.is_stream(x):
        columns, raw = _read(x, weight, misread)  # type: ignore[arg-type]
        cells = columns.tamed(columns.scaled(raw))
        columns.require_values(cells.reshape(-1, cells.shape[-1]))
        return columns, sources.opened(columns.one_hot(cells), None, weight, gaps=True)
    source = sources.opened(x, None, weight, gaps=True).repeatable()
    columns, _ = _read(source.head.examples.x, source.head.examples.weight, misread)
    scaled = source.then(lambda table: tame(columns, table.examples.x, table.examples.weight))
    return columns.replace(names=source.head.names), scaled


def _marks(_: tuple[()], z: Array) -> Array:
    return marks_of(z)


def halved(source: Source) -> tuple[Array | None, list[Source]]:
    """The rows' marks in order, and every other row. Copies of a row go to both halves in turn."""
    if not isinstance(source, Table) or source.rows > MOST_MARKED:
        return None, [source, source]
    examples = source.examples
    marks = chunks.map_rows(_marks, (), examples.x, chunks.STEADY)
    xp = arrays.namespace(marks, examples.weight)
    marks = xp.asarray(marks)
    marks = marks if examples.weight is None else xp.where(examples.weight > 0, marks, NO_MARK)
    order = xp.argsort(marks, stable=True)
    even = xp.pad(order, (0, len(order) % 2), "edge")
    halves: list[Source] = [source.replace(examples=examples.take(even[i::2])) for i in range(2)]
    spare = chunks.power_of_two(len(order)) - len(order)  # so that tables share programs
    return jax.device_put(xp.pad(marks[order], (0, spare), constant_values=NO_MARK)), halves
