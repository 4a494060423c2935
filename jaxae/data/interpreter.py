"""Running a traced program in NumPy. A small one is over long before it could be compiled."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxae.data.primitives import RULES

# Counted in entries of a simple operation. So many take about as long as compiling does.
MOST_WORK = 2**28
OVERHEAD, PRODUCTS_AN_ENTRY = 2**13, 32  # of an operation; and multiplications, in a matrix product
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

type Values = Sequence[np.ndarray]


class Script(NamedTuple):
    run: Callable[..., Values]
    work: float


class _Line(NamedTuple):
    equation: JaxprEqn
    script: Script
    last_uses: set[Var]


def script_of(program: ClosedJaxpr) -> Script:
    """The program as a function of NumPy arrays. Its work is infinite if that cannot be done."""
    jaxpr, lines = program.jaxpr, list(_needed_lines(program))[::-1]

    def run(*inputs: object) -> Values:
        known: dict[Var, np.ndarray] = {}

        def read(var: Var | Literal) -> np.ndarray:
            return _typed(var.val, var) if isinstance(var, Literal) else known[var]

        def write(variables: Sequence[Var], values: Sequence[object]) -> None:
            known.update(zip(variables, map(_typed, values, variables), strict=True))

        write([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs])
        for equation, script, last_uses in lines:
            write(equation.outvars, script.run(*map(read, equation.invars)))
            for var in last_uses:
                del known[var]
        return list(map(read, jaxpr.outvars))

    is_plain = all(map(_is_plain, [*jaxpr.constvars, *jaxpr.invars]))
    return Script(run, sum(line.script.work for line in lines) if is_plain else math.inf)


def _needed_lines(program: ClosedJaxpr) -> Iterator[_Line]:
    """From the last to the first."""
    needed = {var for var in program.jaxpr.outvars if not isinstance(var, Literal)}
    for equation in reversed(program.jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            read = {var for var in equation.invars if not isinstance(var, Literal)}
            yield _Line(equation, _script_for(equation), read - needed)
            needed |= read


def _script_for(equation: JaxprEqn) -> Script:
    name, params = equation.primitive.name, equation.params
    variables = [*equation.invars, *equation.outvars]
    if name in CALLS:
        return script_of(params[CALLS[name]])
    if name not in RULES or not all(map(_is_plain, variables)):
        return Script(list, math.inf)
    sizes = [math.prod(var.aval.shape) for var in variables]  # type: ignore[attr-defined]
    products = math.prod(sizes) ** 0.5 if name == "dot_general" else 0
    rule = functools.partial(RULES[name], **params)
    several = equation.primitive.multiple_results
    work = OVERHEAD + max(sizes) + products / PRODUCTS_AN_ENTRY
    return Script(rule if several else lambda *args: [rule(*args)], work)  # type: ignore[arg-type]


def _is_plain(var: Var | Literal) -> bool:
    """NumPy has no keys, and would add up 16-bit floats in another way."""
    dtype = getattr(var.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.char in "fd")


def _typed(value: object, var: Var | Literal) -> np.ndarray:
    return np.asarray(value, var.aval.dtype)  # type: ignore[attr-defined]
