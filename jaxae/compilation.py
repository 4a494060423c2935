"""Knowing when we are traced, and compiling each program for the way it is used.

A whole run can take two seconds on a CPU and less on a GPU, so compilation is much of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxae.checks import is_tracer

# For programs that run once: these compile several times sooner, and run a little slower.
ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# For inner loops: use AVX-512 where there is any.
HOT = {"xla_cpu_prefer_vector_width": 512}
# Trying out generated kernels for each product takes several times longer than compiling.
_GPU = {"xla_gpu_enable_triton_gemm": False}

_probe = jax.jit(lambda: 0)


def tracing(*trees: Any) -> bool:
    """Whether we are under `jit`, or under `vmap` or `grad` over any of these values."""
    return any(map(is_tracer, jax.tree.leaves(trees))) or is_tracer(_probe())


def on_cpu() -> bool:
    return platform() == "cpu"


def platform() -> str:
    """Where programs run. `jax.default_backend` overlooks `jax.default_device`."""
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA drops options from one release to the next, and refuses those that it does not know."""
    try:
        _probe.lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jit(cpu_options: dict[str, Any], **jit_options: Any) -> Callable[[Callable], Callable]:
    """`jax.jit` with compiler options, which JAX allows on an outermost call only."""

    def decorate(fn: Callable) -> Callable:
        plain = jax.jit(fn, **jit_options)

        @functools.cache
        def tuned(platform: str) -> Callable:
            wanted = {"cpu": cpu_options, "gpu": _GPU}.get(platform, {})
            options = {name: value for name, value in wanted.items() if _is_known(name, value)}
            return jax.jit(fn, compiler_options=options, **jit_options) if options else plain

        @functools.wraps(fn)
        def call(*args: Any) -> Any:
            where = platform()
            bare = (where == "cpu" and not cpu_options) or tracing(args)
            return (plain if bare else tuned(where))(*args)

        return call

    return decorate
