"""Running one function on many independent cases, compiled once."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxae.data import chunks, sharding
from jaxae.data.arrays import owned
from jaxae.data.compilation import STEPS, jit, on_cpu, threads_agree, tracing

MAX_TOGETHER = 64
SMALL_BYTES = 2**21  # on a CPU, vmap gains only while all the cases' arrays stay in cache
THREADED_BYTES = 2**28  # for the cases that a CPU's cores run side by side
WORKSPACE_BYTES = 2**26  # allowed for what a case makes inside its loops


@jit(STEPS, static=(0, 1, 2, 3))
def _run[Case, Shared, Static, Result](
    fn: Callable[[Case, Shared, Static], Result],
    static: Static,
    vectorise: bool,
    mesh: Mesh | None,
    cases: Case,
    shared: Shared,
) -> Result:
    def local(cases: Case, shared: Shared) -> Result:
        def one(case: Case) -> Result:
            return fn(case, shared, static)

        return jax.vmap(one)(cases) if vectorise else jax.lax.map(one, cases)

    if mesh is None:
        return local(cases, shared)
    split, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
    )
    return jax.lax.with_sharding_constraint(sharded(cases, shared), sharding.spread(mesh, None))


def map_cases[Case, Shared, Static, Result](
    fn: Callable[[Case, Shared, Static], Result],
    cases: Case,
    shared: Shared,
    static: Static,
    mesh: Mesh | None = None,
    chunk: int | None = None,
) -> Result:
    """`fn(case, shared, static)` over the leading axis of `cases`.

    Each device vmaps `chunk` cases at a time. By default that is as many as fit, but on a CPU
    one unless they are small and many: there `vmap` saves only each operation's overhead, and
    cores do better with a chunk each than by sharing every operation.
    """
    mesh, count = sharding.auto_mesh(mesh), len(jax.tree.leaves(cases)[0])
    devices = 1 if mesh is None else mesh.size
    each = math.ceil(count / devices)

    def part(cases: Case, first: int, size: int) -> Case:
        index = np.arange(first, first + size * devices).clip(max=count - 1)
        return jax.tree.map(lambda leaf: leaf[index], cases)

    def all_at_once(cases: Case, shared: Shared) -> Result:
        results = _run(fn, static, not on_cpu(), mesh, part(cases, 0, each), shared)
        return jax.tree.map(lambda leaf: leaf[:count], results)

    if tracing(cases, shared):
        return sharding.with_auto_axes(all_at_once, *owned((cases, shared)))
    size = _bytes(fn, cases, shared, static)
    chunk = chunk or _fitting(size, each)
    chunk = math.ceil(each / math.ceil(each / chunk))  # equal chunks waste the least padding
    shared = sharding.replicated(shared, mesh)  # once, for every case

    def begun(first: int) -> Result:
        some = sharding.replicated(part(cases, first, chunk), mesh)
        with sharding.using(mesh):
            return _run(fn, static, chunk > 1, mesh, some, shared)

    def finished(first: int) -> Result:
        """Waiting lets Ctrl-C in, and frees the device's memory."""
        return jax.device_get(begun(first))

    firsts = range(0, count, chunk * devices)
    threads = min(os.cpu_count() or 1, THREADED_BYTES // (size * chunk))
    if threads > 1 and on_cpu() and mesh is None and threads_agree():
        leading = begun(0)  # or every thread would compile
        with ThreadPoolExecutor(threads) as pool:
            results = [leading, *pool.map(finished, firsts[1:])]
    else:
        results = list(map(finished, firsts))
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *results))


def _bytes[Case, Shared, Static](
    fn: Callable[[Case, Shared, Static], object], cases: Case, shared: Shared, static: Static
) -> int:
    """Of all the arrays that one case makes."""
    case = jax.eval_shape(lambda cases: jax.tree.map(lambda leaf: leaf[0], cases), cases)
    traced = jax.make_jaxpr(lambda case, shared: fn(case, shared, static))(case, shared)
    values = [variable.aval for equation in traced.eqns for variable in equation.outvars]
    return 1 + sum(getattr(value, "size", 0) * 4 for value in values)


def _fitting(size: int, count: int) -> int:
    """How many of `count` cases to vmap."""
    if on_cpu():
        return min(math.ceil(count / MAX_TOGETHER), MAX_TOGETHER) if size < SMALL_BYTES else 1
    return max(1, min(MAX_TOGETHER, chunks.device_bytes() // 2 // (size + WORKSPACE_BYTES)))
