"""A model's structure as JSON, with its arrays kept beside it, and back again."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxae.core import activations
from jaxae.core.models import Autoencoder, Classifier, Dense, Regressor
from jaxae.core.pytrees import Function
from jaxae.data import columns, provenance
from jaxae.data.columns import Columns
from jaxae.data.files import Json
from jaxae.methods.anomalies.detector import Blend, Detector, Normal
from jaxae.methods.signals.fitting import SignalModel
from jaxae.methods.signals.network import Masked
from jaxae.methods.signals.stillness import Stillness
from jaxae.methods.tables.factors import Factors
from jaxae.methods.tables.imputer import Imputer
from jaxae.methods.tables.knots import Knots

type Piece = Callable[..., object]  # a class or a function

_UNITS = (activations.Elementwise, activations.TopK, activations.JumpReLU)
_TABLES = (Columns, Imputer, Knots, Factors)
_METHODS = (Detector, Normal, Blend, *_TABLES, SignalModel, Masked, Stillness)
_RECORDS = (Dense, Autoencoder, Classifier, Regressor, *_METHODS, *_UNITS)
_FUNCTIONS = "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6"
_FUNCTIONS += " selu sigmoid silu soft_sign softmax softplus sparse_plus squareplus tanh"
KNOWN: dict[str, Piece] = {
    **{record.__name__: record for record in _RECORDS},
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _FUNCTIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in ("abs", "cos", "exp", "sin", "square")},
    "identity": activations.LINEAR.function,
    "partial": functools.partial,
    "Partial": Partial,
}


class MissingPiece(Exception):
    """The outline names a class or function of the user's that was not given."""


def _is_real_array(node: object) -> bool:
    if not isinstance(node, np.ndarray | np.generic | jax.Array):
        return False
    return bool(re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", str(node.dtype)))


def _field_names(node: object) -> Sequence[str] | None:
    """Of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [field.name for field in dataclasses.fields(node) if field.init]
    return getattr(node, "_fields", None) if isinstance(node, tuple) else None


class Outliner:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # by path
        self.pieces: dict[str, Piece] = {}  # the user's, by name

    def outline(self, node: object, path: str) -> Json:
        if node is None:
            return None
        if isinstance(node, str | int | float):
            return {"value": node}
        if isinstance(node, Function):
            return self.outline(node.__wrapped__, path)
        if _is_real_array(node) and path not in self.arrays:
            self.arrays[path] = np.asarray(node, order="C")
            return "array"
        if type(node) in (tuple, list):
            return [self.outline(part, f"{path}.{i}") for i, part in enumerate(node)]  # type: ignore[arg-type,var-annotated]
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {"dict": self._each(node, path)}
        if isinstance(node, functools.partial):
            parts = self.outline((node.func, *node.args), path)
            return self._named(type(node), path) | {
                "args": parts,
                "fields": self._each(node.keywords, path),
            }
        if (names := _field_names(node)) is not None:
            fields = self._each({name: getattr(node, name) for name in names}, path)
            note = provenance.of(node) if isinstance(node, Dense) else None
            trained_on = {"trained_on": note._asdict()} if note else {}
            return self._named(type(node), path) | {"fields": fields} | trained_on
        if callable(node) and hasattr(node, "__name__"):
            return self._named(node, path)
        raise ValueError(
            f"cannot save {path}, a {type(node).__name__}; a model may hold real arrays, plain "
            "values, tuples, dicts with string keys, dataclasses and named functions"
        )

    def _each(self, parts: Mapping[str, object], path: str) -> Json:
        return {name: self.outline(part, f"{path}.{name}") for name, part in parts.items()}

    def _named(self, piece: Piece, path: str) -> dict[str, Json]:
        for name, known in KNOWN.items():
            if piece is known:
                return {"known": name}
        name = piece.__name__
        holds_state = hasattr(piece, "__self__") or getattr(piece, "__closure__", None)
        if (
            not name.isidentifier()
            or holds_state
            or self.pieces.setdefault(name, piece) is not piece
        ):
            raise ValueError(
                f"cannot save {path}, {name}: load finds a function by its name alone, so it "
                "must have its own, and be no lambda, closure or method; use def, and keep its "
                "settings in a functools.partial or a pytree"
            )
        return {"own": name}


@dataclasses.dataclass
class Builder:
    arrays: Mapping[str, np.ndarray]
    pieces: Mapping[str, Piece]

    def build(self, outline: Json, path: str) -> object:
        if isinstance(outline, list):
            return tuple(self.build(part, f"{path}.{i}") for i, part in enumerate(outline))
        if not isinstance(outline, dict):
            return None if outline is None else self.arrays[path]
        if "value" in outline:
            return outline["value"]
        if "dict" in outline:
            return self._each(outline["dict"], path)
        if "own" in outline and outline["own"] not in self.pieces:
            raise MissingPiece(outline["own"])
        piece = self.pieces[outline["own"]] if "own" in outline else KNOWN[outline["known"]]
        if "fields" not in outline:
            return piece
        if not isinstance(piece, type):
            raise ValueError("only a class may be called")
        args = self.build(outline.get("args", []), path)
        record = piece(*args, **self._each(outline["fields"], path))  # type: ignore[misc]
        if note := outline.get("trained_on"):
            note = provenance.Note(**note | {"names": note["names"] and tuple(note["names"])})
            provenance.attach(record, note)
        return record

    def _each(self, parts: Mapping[str, Json], path: str) -> dict[str, object]:
        return {name: self.build(part, f"{path}.{name}") for name, part in parts.items()}


def from_format_1(outline: Json, arrays: dict[str, np.ndarray]) -> Json:
    """The outline of today. A detector had only a centre and a scale; `arrays` gains the rest."""
    outline = _with_fields(outline)
    if isinstance(outline, dict) and outline["known"] == "Detector":
        fields, outliner = outline["fields"], Outliner()
        del fields["centre"], fields["scale"]
        plain = columns.plain(arrays["model.centre"], arrays["model.scale"])
        fields["columns"] = outliner.outline(plain, "model.columns")
        arrays |= outliner.arrays
    return outline


def _with_fields(outline: Json) -> Json:
    """There, a record's fields stood beside its `type`, and only two of them were plain values."""
    if isinstance(outline, list):
        return list(map(_with_fields, outline))
    if not isinstance(outline, dict):
        return outline
    fields = {
        name: {"value": part} if name in ("activation", "k") else _with_fields(part)
        for name, part in outline.items()
        if name != "type"
    }
    return {"known": outline["type"], "fields": fields}
