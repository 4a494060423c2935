"""Saving and loading models. docs/file-format.md describes the files."""

import json
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxae.core import models
from jaxae.core.models import Autoencoder, Classifier
from jaxae.data import files, networks, provenance
from jaxae.data.files import Json
from jaxae.methods.anomalies.detector import Detector
from jaxae.storage.dictionaries import CONFIG
from jaxae.storage.outlines import Builder, MissingPiece, Outliner, from_format_1
from jaxae.training.history import History

_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


def save(path: str | os.PathLike[str], model: object) -> None:
    """Writes an `Autoencoder`, stack, `Classifier`, `Regressor`, `Detector` or fitted estimator.

    The file is safetensors, with no pickle. A model may hold your own classes and named functions,
    or be a pytree of your own: the file keeps their names and arrays, and `load` must be given
    them. An earlier file at `path` stays whole until the new one is complete.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"save takes the path first, then the model; got {type(path).__name__}")
    if is_estimator := hasattr(model, "get_params") and hasattr(model, "__sklearn_tags__"):
        from jaxae.storage import estimators  # scikit-learn is slow to import

        model = estimators.as_record(model)
    else:
        _check(model)
    outliner = Outliner()
    outline = json.loads(json.dumps(outliner.outline(model, "model")))
    outline = {"estimator": outline} if is_estimator else outline
    try:
        _built(Builder(outliner.arrays, outliner.pieces), outline)
    except _DAMAGE as error:
        raise ValueError(
            f"this model could not be rebuilt from its fields ({error}), so it was not saved"
        ) from error
    description = {"model": outline, "checksum": _checksum(outline, outliner.arrays)}
    files.write(Path(path).expanduser(), outliner.arrays, description)


def load(path: str | os.PathLike[str], classes: Iterable[Callable[..., object]] = ()) -> Any:
    """Reads a model written by `save`. It needs no template, and runs no code from the file.

    `classes` lists your own classes and functions that the model holds; they are found by name.
    """
    file = Path(path).expanduser()
    if (file / CONFIG).is_file():
        raise ValueError(f"{file} is a folder with a {CONFIG}; read it with load_dictionary")
    arrays, description, version = files.read(file)
    pieces = {piece.__name__: piece for piece in (getattr(c, "func", c) for c in classes)}
    try:
        if not isinstance(description, dict):
            raise ValueError("it has no outline")
        outline = description["model"]
        if description["checksum"] != _checksum(outline, arrays):
            raise ValueError("its checksum is wrong")
        outline = from_format_1(outline, arrays) if version == 1 else outline
        return _built(Builder(arrays, pieces), outline)
    except MissingPiece as missing:
        raise ValueError(
            f"{path} holds your own {missing}; pass it, as in load(path, classes=[{missing}])"
        ) from None
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is damaged or is not a model ({error}); use a whole file from jaxae.save"
        ) from None


def _built(builder: Builder, outline: Json) -> object:
    if isinstance(outline, dict) and "estimator" in outline:
        from jaxae.storage import estimators

        return estimators.from_record(_on_device(builder.build(outline["estimator"], "model")))  # type: ignore[arg-type]
    _check(model := builder.build(outline, "model"))
    return _on_device(model)


def _on_device(model: object) -> object:
    placed = jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, model)
    provenance.carried(model, placed)
    return placed


def _checksum(outline: Json, arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(outline, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        header = f"{name} {array.dtype} {list(array.shape)}".encode()
        checksum = zlib.crc32(array.tobytes(), zlib.crc32(header, checksum))
    return checksum


def _check(model: object) -> None:
    """That this is a model, and that the layers of a built-in one fit together."""
    network = model.ensemble if isinstance(model, Detector) else model
    parts = models.as_stack(network)
    flat = [inner for part in parts for inner in models.as_stack(part)]
    if parts and not any(isinstance(part, Autoencoder | Classifier | History) for part in flat):
        return networks.trainable(model)
    if stored := [layer for layer in models.layers_in(network) if layer.w is not None]:
        first = (0,) * (stored[0].w.ndim - 2)  # any leading axes are set aside
        network = jax.tree.map(lambda leaf: np.asarray(leaf)[first], network) if first else network
    width = networks.features(network, classifier=None)
    for layer in models.unrolled(network):  # type: ignore[arg-type]
        fits = len(layer.w) == width and (layer.b is None or layer.b.shape == layer.w.shape[1:])
        if not (fits and callable(layer.unit)):
            raise ValueError(f"a layer with weights {layer.w.shape} does not fit its input or bias")
        width = layer.w.shape[1]
