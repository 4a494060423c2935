"""Saving a run's state as it goes, and refusing to resume a different run."""

import dataclasses
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxae import files, rows

MIN_SECONDS = 1.0
MAX_SHARE = 0.05  # of the run's time spent on saving


def fingerprint(value: Any) -> Any:
    """Settings as themselves, and arrays as their shape and checksum, fit for JSON."""
    if isinstance(value, np.ndarray | jax.Array):
        checksum = 0
        value = value if value.ndim else np.asarray(value)[None]
        for _, part in rows.slices(value, max(1, rows.CHUNK_ENTRIES * len(value) // value.size)):
            checksum = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, checksum)
        return f"{value.dtype}{list(value.shape)} with checksum {checksum:08x}"
    if dataclasses.is_dataclass(value) and not jax.tree_util.all_leaves([value]):
        return {"type": type(value).__name__} | fingerprint(vars(value))
    if isinstance(value, dict):
        return {name: fingerprint(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return {str(i): fingerprint(part) for i, part in enumerate(value)}
    plain = value is None or isinstance(value, str | int | float | np.generic)
    return str(value) if plain else "code"  # which `program` compares


def program(fn: Callable, *args: Any) -> str:
    """A checksum of what `fn(*args)` computes: its traced program, with its constants."""
    with jax.default_matmul_precision("highest"):  # a run may be resumed at another precision
        traced = jax.jit(lambda *args: fn(*args)).trace(*args)  # a new function is traced afresh
    text = traced.lower().as_text() + str(fingerprint(list(map(_plain, traced.jaxpr.consts))))
    return f"{zlib.crc32(text.encode()):08x}"


def _plain(leaf: Any) -> Any:
    """A random key as its bits, which NumPy can hold."""
    return jax.random.key_data(leaf) if _is_key(leaf) else np.asarray(leaf)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _difference(saved: Any, given: Any, name: str = "") -> str | None:
    if isinstance(saved, dict) and isinstance(given, dict):
        parts = (
            _difference(saved.get(key), given.get(key), f"{name}.{key}".lstrip("."))
            for key in given | saved
        )
        return next(filter(None, parts), None)
    return None if saved == given else f"{name} was {saved}, and is now {given}"


class Checkpoint:
    """One stage's file in a checkpoint folder."""

    def __init__(self, folder: str | os.PathLike, stage: str, run: dict[str, Any]):
        self.path = Path(folder).expanduser() / f"{stage.replace(' ', '-')}.safetensors"
        self.run = fingerprint(run)
        self.due = 0.0

    def restore(self, state: Any) -> Any:
        """The saved state if there is one, else `state`."""
        partials = self.path.parent.glob(f".{self.path.name}.*.partial")
        for partial in partials if jax.process_index() == 0 else ():
            partial.unlink(missing_ok=True)  # left by a kill in mid-write
        if not self.path.exists():
            return state
        arrays, run = files.read(self.path)
        if difference := _difference(run, self.run):
            raise ValueError(
                f"the checkpoint {self.path} is from another run: {difference}; "
                "go back to those settings and data, or use another folder"
            )
        leaves, structure = jax.tree.flatten(state)
        saved = [arrays[str(i)].copy() for i in range(len(leaves))]
        return structure.unflatten(
            jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if _is_key(old) else new
            for old, new in zip(leaves, saved, strict=True)
        )

    def is_due(self) -> bool:
        return jax.process_index() == 0 and time.monotonic() >= self.due

    def save(self, state: Any) -> None:
        if jax.process_index():
            return
        leaves = jax.block_until_ready(jax.tree.leaves(state))
        start = time.monotonic()
        files.write(self.path, {str(i): _plain(leaf) for i, leaf in enumerate(leaves)}, self.run)
        self.due = time.monotonic() + max(MIN_SECONDS, (time.monotonic() - start) / MAX_SHARE)
