"""Running one function on many independent cases, compiled once."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxae import rows
from jaxae.batches import auto_mesh, replicated, spread, with_auto_axes
from jaxae.compilation import HOT, jit, on_cpu, tracing

MAX_TOGETHER = 64
SMALL_BYTES = 2**21


@jit(HOT, static_argnums=(0, 1, 2, 3))
def _run(fn: Callable, options: Any, vectorise: bool, mesh: Any, cases: Any, shared: Any) -> Any:
    def local(cases: Any, shared: Any) -> Any:
        def one(case: Any) -> Any:
            return fn(case, shared, options)

        return jax.vmap(one)(cases) if vectorise else jax.lax.map(one, cases)

    if mesh is None:
        return local(cases, shared)
    split, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
    )
    return jax.lax.with_sharding_constraint(sharded(cases, shared), spread(mesh, None))


def map_cases(
    fn: Callable, cases: Any, shared: Any, options: Any = None, mesh: Any = None, chunk: Any = None
) -> Any:
    """`fn(case, shared, options)` over the leading axis of `cases`; `options` is static.

    Each device vmaps `chunk` cases at a time. By default that is as many as fit, but on a CPU
    one unless they are small: there `vmap` saves only each operation's overhead.
    """
    mesh = auto_mesh(mesh)
    if tracing(cases, shared):
        return with_auto_axes(
            lambda *args: _map_cases(fn, *args, options, mesh, chunk), *rows.owned((cases, shared))
        )
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        results = _map_cases(fn, cases, shared, options, mesh, chunk)
    return jax.device_put(results)


def _map_cases(fn: Callable, cases: Any, shared: Any, options: Any, mesh: Any, chunk: Any) -> Any:
    count = len(jax.tree.leaves(cases)[0])
    devices = 1 if mesh is None else mesh.size
    each = math.ceil(count / devices)
    if tracing(cases, shared):
        size, vectorise = each * devices, not on_cpu()
    else:
        shared = replicated(shared, mesh)  # once, for every case
        chunk = chunk or _fitting(fn, cases, shared, options)
        chunk = math.ceil(each / math.ceil(each / chunk))  # equal chunks waste the least padding
        size, vectorise = chunk * devices, chunk > 1
    parts = []
    for first in range(0, count, size):
        part = _take(cases, np.arange(first, first + size).clip(max=count - 1))
        part = part if tracing(part, shared) else replicated(part, mesh)
        parts.append(_run(fn, options, vectorise, mesh, part, shared))
        if not tracing(parts[-1]):  # waiting lets Ctrl-C in, and frees the device's memory
            parts[-1] = jax.device_get(parts[-1])
    if tracing(parts):
        return jax.tree.map(lambda leaf: leaf[:count], parts[0])
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def _take(cases: Any, index: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], cases)


def _fitting(fn: Callable, cases: Any, shared: Any, options: Any) -> int:
    """How many cases to vmap, judged by all the arrays that one case makes."""
    case = jax.eval_shape(lambda cases: jax.tree.map(lambda leaf: leaf[0], cases), cases)
    traced = jax.make_jaxpr(lambda case, shared: fn(case, shared, options))(case, shared)
    values = [variable.aval for equation in traced.eqns for variable in equation.outvars]
    size = sum(getattr(value, "size", 0) * 4 for value in values)
    if on_cpu():
        return MAX_TOGETHER if size < SMALL_BYTES else 1
    return max(1, min(MAX_TOGETHER, rows.device_bytes() // 2 // (size + 2**26)))
