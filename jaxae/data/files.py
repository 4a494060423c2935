"""Safetensors files that are written whole or not at all."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

FORMAT_VERSION = 2
type Json = Mapping[str, "Json"] | Sequence["Json"] | str | float | None


def write(path: Path, arrays: dict[str, np.ndarray], description: Json) -> None:
    # safetensors silently scrambles an array that is not C-contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "jaxae": json.dumps(description)}
    replace(path, safetensors.numpy.save(arrays, metadata))


def replace(path: Path, content: bytes) -> None:
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, np.ndarray], Json, int]:
    """The arrays, the description and the format's version."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file; check the path")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if not {"jaxae", "format_version"} <= set(metadata):
                raise ValueError("it has no jaxae header")
            version = int(metadata["format_version"])
            if 1 <= version <= FORMAT_VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return arrays, json.loads(metadata["jaxae"]), version
            if version < 1:
                raise ValueError(f"there is no format {version}")
    except (
        safetensors.SafetensorError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as e:
        raise ValueError(
            f"{path} is truncated, damaged or not from jaxae ({e}); use a whole file saved by jaxae"
        ) from None
    raise ValueError(
        f"{path} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade jaxae"
    )
