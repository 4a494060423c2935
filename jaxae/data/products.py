"""Rounding the operands of layers' matrix products to bfloat16, on a CPU that gains by it.

An accelerator does much the same by default. This edits a program after it has been differentiated,
so that the gradient's products are covered too, and the maths stays as it is written.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxae.core.sparse import LAYER_SCOPE
from jaxae.data.compilation import on_cpu

LEAST_SIDE, LEAST_PRODUCTS = 96, 2**23  # below either, the rounding costs what it saves


@functools.cache
def has_bfloat16() -> bool:
    """Whether the CPU has instructions for it."""
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "avx512_bf16" in cpu.read_text()


def narrowed[T, Result](fn: Callable[[T], Result], argument: T) -> Result:
    """`fn(argument)`. Products that ask for a precision, as by the caller's setting, keep it."""
    if not (on_cpu() and has_bfloat16()):
        return fn(argument)
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(argument)
    edited = program.jaxpr.replace(eqns=list(map(_narrowed, program.jaxpr.eqns)))
    results = jax.core.eval_jaxpr(edited, program.consts, *jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _narrowed(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "dot_general" or equation.params["precision"] is not None:
        return equation
    summed, (batched, _) = equation.params["dimension_numbers"]
    a, b = (cast(jax.core.ShapedArray, var.aval) for var in equation.invars)
    is_plain = not batched and all(v.ndim == 2 and v.dtype == jnp.float32 for v in (a, b))
    if not is_plain or LAYER_SCOPE not in str(equation.source_info.name_stack):
        return equation
    (i,), (j,) = summed
    sides = *a.shape, b.shape[1 - j]
    if min(sides) < LEAST_SIDE or math.prod(sides) < LEAST_PRODUCTS:
        return equation
    if i == 0 and jax.__version_info__ < (0, 12):  # it has no such kernel for a transposed `a`
        return equation
    (call,) = jax.make_jaxpr(lambda a, b: _product(a, b, (i, j)))(a, b).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@functools.partial(jax.jit, static_argnums=2)
def _product(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """Without the barriers, XLA would undo the rounding."""
    a, b = (jax.lax.optimization_barrier(operand.astype(jnp.bfloat16)) for operand in (a, b))
    return jnp.tensordot(a, b, axes, preferred_element_type=jnp.float32)
