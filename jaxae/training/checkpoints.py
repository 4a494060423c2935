"""Saving a run's state as it goes, and refusing to resume a different run."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxae.data import files
from jaxae.data.sharding import is_key
from jaxae.training import fingerprints

MIN_SECONDS = 1.0
MAX_SHARE = 0.05  # of the run's time spent on saving


class Checkpoint:
    """One stage's file in a checkpoint folder."""

    def __init__(self, folder: str | os.PathLike[str], stage: str, run: dict[str, object]):
        self.path = Path(folder).expanduser() / f"{stage.replace(' ', '-')}.safetensors"
        self.run = fingerprints.fingerprint(run)
        self.due = 0.0

    def restore[T](self, like: T) -> T | None:
        """The saved state, which has the structure of `like`, if there is one."""
        partials = self.path.parent.glob(f".{self.path.name}.*.partial")
        for partial in partials if jax.process_index() == 0 else ():
            partial.unlink(missing_ok=True)  # left by a kill in mid-write
        if not self.path.exists():
            return None
        arrays, run, _ = files.read(self.path)
        if difference := fingerprints.difference(run, self.run):  # type: ignore[arg-type]
            raise self.refusal(difference)
        leaves, structure = jax.tree.flatten(like)
        saved = [
            jax.random.wrap_key_data(jnp.asarray(arrays[str(i)]), impl=jax.random.key_impl(leaf))
            if is_key(leaf)
            else arrays[str(i)].copy()
            for i, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, saved)

    def agrees(self) -> bool:
        """Whether the saved run has all that is said of this one, and perhaps more."""
        return self.run.items() <= files.read(self.path)[1].items()  # type: ignore[union-attr]

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"the checkpoint {self.path} is from another run: {difference}; "
            "go back to those settings and data, or use another folder"
        )

    def is_due(self) -> bool:
        return jax.process_index() == 0 and time.monotonic() >= self.due

    def save(self, state: object) -> None:
        if jax.process_index():
            return
        start, leaves = time.monotonic(), map(fingerprints.plain, jax.tree.leaves(state))
        files.write(self.path, {str(i): leaf for i, leaf in enumerate(leaves)}, self.run)
        self.due = time.monotonic() + max(MIN_SECONDS, (time.monotonic() - start) / MAX_SHARE)
