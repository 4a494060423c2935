"""What a model's first layer was trained on, so that rows of another kind can be refused.

The note is neither a leaf nor part of the structure. So it changes no maths and compiles nothing,
and any changed copy of the layer, of which it may be untrue, is without it.
"""

from typing import NamedTuple

import numpy as np

from jaxae.core import models
from jaxae.core.models import Dense
from jaxae.data import arrays, chunks, frames
from jaxae.data.arrays import Data
from jaxae.data.compilation import is_tracer, tracing
from jaxae.data.tables import Table

SAMPLE_ROWS = 256
# Noise and wild values pass: other units put over a twentieth of the entries ten ranges out.
FAR, FAR_SHARE, FAINT = 10, 0.05, 50


class Note(NamedTuple):
    names: tuple[str, ...] | None
    low: float
    high: float
    least_peak: float  # nearly every row has an entry so large


def of(layer: Dense | None) -> Note | None:
    return getattr(layer, "_note", None)


def attach(layer: Dense, note: Note | None) -> None:
    if note is not None:
        vars(layer)["_note"] = note


def _first(model: object) -> Dense | None:
    bottom = next(iter(models.as_stack(model)), None)
    return next(iter(getattr(bottom, "encoders", ()) or getattr(bottom, "decoders", ())), None)


def carried(old: object, new: object) -> None:
    """Gives a copy of a model the notes of the original."""
    for before, after in zip(models.layers_in(old), models.layers_in(new), strict=True):
        attach(after, of(before))


def _note(table: Table) -> Note:
    peaks = np.abs(np.nan_to_num(np.asarray(table.sample(SAMPLE_ROWS).x))).max(1)
    return Note(table.names, *map(float, (*table.value_range, np.sort(peaks)[SAMPLE_ROWS // 100])))


def record(start: object, trained: object, table: Table) -> None:
    """Notes the rows that took a model from its `start`, with any that it had seen before."""
    if (layer := _first(trained)) is None or len(layer.w) != table.features or tracing(table):
        return
    note = _note(table)
    old = of(_first(start)) or note
    ends = min(old.low, note.low), max(old.high, note.high), min(old.least_peak, note.least_peak)
    attach(layer, Note(note.names or old.names, *ends))


def same_names(expected: tuple[str, ...] | None, given: tuple[str, ...] | None, name: str) -> None:
    if expected is None or given is None or not frames.differ(expected, given):
        return
    missing = [column for column in expected if column not in given]
    found = f"lacks the columns {missing}" if missing else f"has the columns {list(given)}"
    raise ValueError(f"{name} {found}; the model takes {list(expected)}, in that order")


def same_kind(table: Table, other: Table, name: str) -> None:
    """Refuses `other` rows that have other columns than a `table`, or are in other units."""
    same_names(table.names, other.names, name)
    if tracing(table, other):
        return
    note, x = _note(table), np.asarray(other.sample(SAMPLE_ROWS).x)
    if _in_other_units(note, x):
        raise ValueError(
            f"{name} ranges from {x.min():.4g} to {x.max():.4g}, but x from {note.low:.4g} to "
            f"{note.high:.4g}; scale them alike"
        )


def check_names(model: object, given: tuple[str, ...] | None, name: str = "x") -> None:
    if given is not None and (note := of(_first(model))):
        same_names(note.names, given, name)


def checked(model: object, x: object) -> Data:
    """`x` as an array, unless it has other columns or units than the training rows."""
    check_names(model, frames.names(x))
    array, note = arrays.array(x), of(layer := _first(model))
    if note is None or is_tracer(array) or array.shape[-1:] != layer.w.shape[:1] or not array.size:  # type: ignore[union-attr]
        return array
    rows = np.asarray(array if array.ndim == 1 or len(array) <= SAMPLE_ROWS else _sample(array))
    if _in_other_units(note, rows):
        raise ValueError(
            f"x ranges from {rows.min():.4g} to {rows.max():.4g}, but the model was trained on "
            f"{note.low:.4g} to {note.high:.4g}; scale x as the training rows were (8-bit images: "
            "x / 255). jaxae.core.encode and decode make no such check"
        )
    return array


def _sample(x: Data) -> Data:
    return chunks.gather(x, np.linspace(0, len(x) - 1, SAMPLE_ROWS).astype(np.int32))


def _in_other_units(note: Note, x: np.ndarray) -> bool:
    low, high, reach = float(x.min()), float(x.max()), FAR * (note.high - note.low)
    least, most = note.low - reach, note.high + reach
    is_faint = 0 < FAINT * max(-low, high) < note.least_peak
    is_far = reach > 0 and (-np.inf < low < least or most < high < np.inf)
    return is_faint or (
        is_far and int(((x < least) | (x > most)).sum()) > max(1, FAR_SHARE * x.size)
    )
