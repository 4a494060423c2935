"""A grid of seeds and settings through any function of the trainers."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import KeyPath

from jaxae.core import names
from jaxae.data import arrays, settings, values
from jaxae.data.arrays import Data
from jaxae.solvers.protocol import Status
from jaxae.training.history import History, announce, overhearing
from jaxae.training.mapping import map_cases


@dataclasses.dataclass(frozen=True)
class Sweep[T]:
    """The results of `sweep`. `result[i]` is what the function returned for case i.

    - `settings`: each setting's value in each case, `seed` included.
    - `outputs`: what the function returned, with a leading axis over the cases.
    - `failed`: whether any run inside each case diverged, whatever the function returned.
    """

    settings: dict[str, np.ndarray]
    outputs: T
    failed: np.ndarray | bool = False

    def __len__(self) -> int:
        return len(self.settings["seed"])

    def __getitem__(self, case: int) -> T:
        position = range(len(self))[case]
        return jax.tree.map(lambda leaf: leaf[position], self.outputs)

    @property
    def diverged(self) -> np.ndarray:
        """Whether a run in each case diverged, or it returned a value that is not finite."""
        failed = np.zeros(len(self), bool) | self.failed
        for _, part in self._parts():
            if isinstance(part, History):
                bad = np.asarray(part.status) == Status.DIVERGED
            else:
                bad = ~np.isfinite(np.asarray(part))
            failed |= bad.reshape(len(self), -1).any(1)
        return failed

    def table(self) -> dict[str, np.ndarray]:
        """Columns for a DataFrame: the settings, each scalar output, and `diverged`.

        A history gives its last training loss, as `loss`; later ones as `loss_2` and so on.
        An output is named by its dict keys, or by `output` and its whole path if that name is a
        setting's or another output's. A diverged case shows NaN.
        """
        scalars = [(p, part) for p, part in self._parts() if getattr(part, "ndim", None) == 1]
        keys = [".".join(str(s.key) for s in path if hasattr(s, "key")) for path, _ in scalars]
        diverged, columns = self.diverged, {}
        uses = collections.Counter([*keys, *self.settings, "diverged", ""])
        for name, (path, part) in zip(keys, scalars, strict=True):
            whole = f"output {jax.tree_util.keystr(path, simple=True, separator='.')}".strip()
            columns[name if uses[name] == 1 else whole] = np.asarray(part)
        numbered = (f"loss_{i}".removesuffix("_1") for i in itertools.count(1))
        free = (name for name in numbered if name not in uses)
        for _, part in self._parts():
            if isinstance(part, History) and part.loss.ndim == 2:
                last = np.asarray(part.steps) - 1
                columns[next(free)] = np.asarray(part.loss)[range(len(self)), last]
        scores = {name: np.where(diverged, np.nan, column) for name, column in columns.items()}
        return scores | self.settings | {"diverged": diverged}

    def rank(self, by: str = "loss", highest: bool = False) -> list[int]:
        """The cases from best to worst by a column of `table`; diverged ones come last."""
        table = self.table()
        names.choice("column", by, table)
        return np.argsort(-table[by] if highest else table[by], kind="stable").tolist()

    def _parts(self) -> list[tuple[KeyPath, History | Array]]:
        return jax.tree.leaves_with_path(self.outputs, lambda part: isinstance(part, History))


def _case[T](
    case: Mapping[str, Data], data: tuple[object, ...], fn: Callable[..., T]
) -> tuple[T, Array]:
    """What `fn` returns, and whether each `Status` occurred inside it."""
    given = {name: value for name, value in case.items() if name != "seed"}
    with overhearing() as statuses:
        outputs = fn(jax.random.key(case["seed"]), *data, **given)
    seen = jnp.zeros(len(Status), bool)
    for status in statuses:
        # A run under the function's own jit or vmap has left a tracer that can no longer be used.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            seen |= (status.reshape(-1, 1) == jnp.arange(len(Status))).any(0)
    return outputs, seen


def sweep[T](
    fn: Callable[..., T],
    grid: Mapping[str, Sequence[float]],
    *data: object,
    seeds: Sequence[int] = (0,),
    chunk: int | None = None,
    mesh: Mesh | None = None,
) -> Sweep[T]:
    """Runs `fn(jax.random.key(seed), *data, **settings)` for every seed and point of `grid`.

    `fn` is traced, as by `jax.jit`, so the settings must be numbers that set no shape. Pass arrays
    and models as `data`, not in a closure: they are then shared by the cases, not compiled in.
    `chunk` is how many cases one device vmaps together; `mesh` spreads the cases over devices.
    Ctrl-C takes effect once those cases are done.
    """
    if not callable(fn) or not isinstance(grid, Mapping):
        raise ValueError('sweep takes a function and a dict, as in sweep(fn, {"l1": [0.1, 1]}, x)')
    if "seed" in grid:
        raise ValueError("seed is not a setting; pass seeds=")
    axes = {name: np.asarray(axis) for name, axis in {**grid, "seed": seeds}.items()}
    for name, axis in axes.items():
        if axis.ndim != 1 or not len(axis) or axis.dtype.kind not in "fiu":
            raise ValueError(
                f"{name} must be a list of numbers, got {axis}; loop over anything else in Python"
            )
    points = np.meshgrid(*axes.values(), indexing="ij")
    cases = {name: axis.ravel() for name, axis in zip(axes, points, strict=True)}
    data = tuple(
        arrays.array(a) if hasattr(a, "__array__") and not isinstance(a, jax.Array) else a
        for a in data
    )
    for i, array in enumerate(data):
        if isinstance(array, np.ndarray) and array.ndim == 2 and array.size:
            values.float32_holds(array, f"data[{i}]")
    chunk = chunk if chunk is None else settings.count("chunk", chunk)
    fn = fn.__wrapped__ if isinstance(fn, jax.stages.Wrapped) else fn  # type: ignore[attr-defined]
    # Every limit is an interval, so the grid's two corners show the trainers any value past one.
    for end in (np.min, np.max):
        corner = {name: jax.device_put(end(axis)) for name, axis in axes.items()}
        jax.eval_shape(functools.partial(_case, corner, fn=fn), data)
    outputs, statuses = map_cases(_case, cases, data, fn, mesh, chunk)
    seen = np.asarray(statuses)
    announce(Status.LEARNT_NOTHING * seen[:, Status.LEARNT_NOTHING], "in the sweep's cases ")
    return Sweep(cases, outputs, seen[:, Status.DIVERGED])
