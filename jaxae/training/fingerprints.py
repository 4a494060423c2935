"""Telling whether two runs are the same: their settings, their arrays and their code."""

import dataclasses
import zlib
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from jaxae.data import chunks
from jaxae.data.sharding import is_key

type Fingerprint = str | dict[str, "Fingerprint"]
CODE = "code"  # stands for a function, which only `program` can compare


def fingerprint(value: object, arrays: bool = True) -> Fingerprint:
    """Settings as themselves, and `arrays` as their shape and checksum, fit for JSON."""
    if isinstance(value, np.ndarray | jax.Array):
        return f"{value.dtype}{list(value.shape)}" + (
            f" with checksum {_checksum(value)}" if arrays else ""
        )
    if dataclasses.is_dataclass(value) and not jax.tree_util.all_leaves([value]):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        ours = type(value).__module__.startswith("jaxae.")
        value = {"type": type(value).__name__ if ours else type(value)} | fields
    if isinstance(value, Partial) and _is_ours(value.func):
        value = {"function": value.func.__name__, "args": value.args, "keywords": value.keywords}
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {str(name): fingerprint(part, arrays) for name, part in value.items()}
    if value is None or isinstance(value, str | int | float | np.generic):
        return str(value)
    leaves = [] if jax.tree_util.all_leaves([value]) else jax.tree.leaves(value)
    return {"function": CODE, "arrays": fingerprint(leaves, arrays)}


def _is_ours(function: Callable[..., object]) -> bool:
    module, name = (getattr(function, each, None) or "" for each in ("__module__", "__qualname__"))
    return module.startswith("jaxae.") and name.isidentifier()


def _checksum(array: np.ndarray | jax.Array) -> str:
    checksum = 0
    for _, part in chunks.slices(np.atleast_1d(plain(array))):
        checksum = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def plain(leaf: np.ndarray | jax.Array) -> np.ndarray:
    """As NumPy, which can hold a random key only as its bits."""
    return np.asanyarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def has_own_code(*values: object) -> bool:
    def search(found: Fingerprint) -> bool:
        return found == CODE or (isinstance(found, dict) and any(map(search, found.values())))

    return search(fingerprint(values, arrays=False))


def program(fn: Callable[..., object], *args: object) -> str:
    """A checksum of what `fn(*args)` computes: its traced program, with its constants."""
    with jax.default_matmul_precision("highest"):  # a run may be resumed at another precision
        traced = jax.jit(lambda *args: fn(*args)).trace(*args)  # a new function is traced afresh
    constants = [_checksum(constant) for constant in traced.jaxpr.consts]
    return f"{zlib.crc32(f'{traced.lower().as_text()} {constants}'.encode()):08x}"


def difference(saved: Fingerprint | None, given: Fingerprint | None, name: str = "") -> str | None:
    """The first, in words."""
    if isinstance(saved, dict) and isinstance(given, dict):
        parts = (
            difference(saved.get(key), given.get(key), f"{name}.{key}".lstrip("."))
            for key in given | saved
        )
        return next(filter(None, parts), None)
    return None if saved == given else f"{name} was {saved}, and is now {given}"
