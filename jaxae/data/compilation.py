"""Knowing when we are traced, and compiling each program for the way it is used.

A whole run can take two seconds on a CPU and less on a GPU, so compilation is much of it.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.data.interpreter import MOST_WORK, Script, script_of

type Options = Mapping[str, int | str]

# For a `SetUp` that NumPy cannot run: these compile sooner, and their elementwise work is slower.
ONCE: Options = {"xla_backend_optimization_level": 0}
# For inner loops: use AVX-512 where there is any.
HOT: Options = {"xla_cpu_prefer_vector_width": 512}
# For a loop over steps: each scalar that is lifted out of it would be a kernel more to compile.
STEPS: Options = {**HOT, "xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
# Trying out kernels for each product and reduction takes several times longer than compiling.
_GPU: Options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

_probe = jax.jit(lambda: 0)


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def tracing(*trees: object) -> bool:
    """Whether we are under `jit`, or under `vmap` or `grad` over any of these values."""
    return any(map(is_tracer, jax.tree.leaves(trees))) or is_tracer(_probe())


def when[T](condition: bool | Array, compute: Callable[[], T], otherwise: T) -> T:
    """`lax.cond` when traced; else a plain `if`, so that `compute` may stream data."""
    if is_tracer(condition):
        return jax.lax.cond(condition, compute, lambda: otherwise)
    return compute() if condition else otherwise


def required[T](condition: bool | np.bool_ | Array, value: T, message: Callable[[], str]) -> T:
    """`value`, if it passes a check. A traced check cannot raise, so it makes `value` NaN."""
    if is_tracer(condition):
        return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.nan), value)
    if not condition:
        raise ValueError(message())
    return value


def marked[T](tree: T, *checked: object) -> T:
    """`tree`, with NaN for its floats if `required` has marked a mistake in anything `checked`."""
    marks = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(checked) if is_tracer(leaf)]
    return spoilt(tree, jnp.array(marks).any()) if marks else tree


def spoilt[T](tree: T, condition: Array) -> T:
    """`tree` times NaN where `condition` holds, which spoils its gradient too."""
    factor = jnp.where(condition, jnp.nan, 1)
    return jax.tree.map(
        lambda a: a * factor if jnp.issubdtype(jnp.result_type(a), jnp.floating) else a, tree
    )


def platform() -> str:
    """Where programs run. `jax.default_backend` overlooks `jax.default_device`."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return device if isinstance(device, str) else device.platform


def on_cpu() -> bool:
    return platform() == "cpu"


def threads_agree() -> bool:
    """Whether another thread would compute as this one does: JAX's contexts hold in only one."""

    def settings() -> object:
        return jax.config.values, jax.sharding.get_abstract_mesh()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(settings).result() == settings()


@functools.cache
def _is_known(name: str, value: int | str) -> bool:
    """XLA drops options from one release to the next, and refuses those that it does not know."""
    try:
        _probe.lower().compile({name: value})  # type: ignore[dict-item]
    except jax.errors.JaxRuntimeError:
        return False
    return True


class Program[**P, T]:
    """`jax.jit` with compiler options, which JAX allows on an outermost call only."""

    def __init__(
        self,
        fn: Callable[P, T],
        cpu_options: Options,
        static: tuple[int, ...],
        donated: tuple[int, ...],
    ):
        self._jit = functools.partial(jax.jit, fn, static_argnums=static, donate_argnums=donated)
        self._plain, self._cpu_options = self._jit(), cpu_options
        self._tuned: dict[str, jax.stages.Wrapped] = {}
        self._compiling: threading.Thread | None = None
        self._expected = collections.deque[tuple[object, ...]](maxlen=32)
        functools.update_wrapper(self, fn)

    def _for(self, args: tuple[object, ...]) -> jax.stages.Wrapped:
        where = platform()
        if (where == "cpu" and not self._cpu_options) or tracing(args):
            return self._plain
        if where not in self._tuned:
            wanted = {"cpu": self._cpu_options, "gpu": _GPU}.get(where, {})
            options = {name: value for name, value in wanted.items() if _is_known(name, value)}
            self._tuned[where] = self._jit(compiler_options=options)
        return self._tuned[where]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._compiling is not None:
            self._compiling.join()
        return self._for(args)(*args, **kwargs)

    def expect(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Compiles for arguments like these on another core, while the caller goes on."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        if (signature := (structure, *map(jax.typeof, leaves))) in self._expected:
            return
        self._expected.append(signature)
        lowered = self._for(args).lower(*args, **kwargs)
        (thread := threading.Thread(target=lowered.compile)).start()
        self._compiling = thread


class SetUp[**P, T](Program[P, T]):
    """A program that runs about once, and so is left to NumPy, unless it is large or unusual."""

    def __init__(self, fn: Callable[P, T], static: tuple[int, ...]):
        super().__init__(fn, ONCE, static, ())
        self._static = static
        self._scripts = weakref.WeakKeyDictionary[object, Script]()

    def _on_host(self, args: tuple[object, ...]) -> Callable[[], T] | None:
        leaves = jax.tree.leaves([arg for i, arg in enumerate(args) if i not in self._static])
        if tracing(leaves) or not jax.sharding.get_abstract_mesh().empty:
            return None
        if any(getattr(leaf, "committed", False) for leaf in leaves):  # results must go there too
            return None
        traced = self._plain.trace(*args)
        if (script := self._scripts.get(traced.jaxpr)) is None:
            script = self._scripts[traced.jaxpr] = script_of(traced.jaxpr)

        def run() -> T:
            with np.errstate(all="ignore"):
                results = [np.array(result) for result in script.run(*leaves)]
            return jax.tree.unflatten(jax.tree.structure(traced.out_info), jax.device_put(results))

        return run if script.work <= MOST_WORK else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        run = None if kwargs else self._on_host(args)
        return run() if run else super().__call__(*args, **kwargs)

    def expect(self, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._on_host(args):
            super().expect(*args, **kwargs)


def set_up[**P, T](*static: int) -> Callable[[Callable[P, T]], SetUp[P, T]]:
    return lambda fn: SetUp(fn, static)


def jit[**P, T](
    cpu_options: Options, static: tuple[int, ...] = (), donated: tuple[int, ...] = ()
) -> Callable[[Callable[P, T]], Program[P, T]]:
    return lambda fn: Program(fn, cpu_options, static, donated)
