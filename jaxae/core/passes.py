"""The forward maths as a loss needs it: with each layer's workings, and sparse where it can be."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxae.core.models import Dense
from jaxae.core.sparse import Sparse


class Pass(NamedTuple):
    """One layer at work: its inputs, preactivations and outputs, and any that it `selected`."""

    layer: Dense
    x: Array
    a: Array
    h: Array
    kept: Sparse | None


def through(layers: Sequence[Dense], x: Array) -> list[Pass]:
    """For [rows, features]. Sparse codes reach the next layer as such.

    Under `jit`, their dense forms cost nothing unless they are used.
    """
    done: list[Pass] = []
    for layer in layers:
        below = done[-1].kept if done else None
        if (kept := layer.selected(x)) is not None:
            a, h = layer.preactivate(x), kept.rectified().dense(len(layer.b))
        elif below is not None:
            a, h = layer.from_sparse(below.rectified())
        else:
            a, h = layer.before_and_after(x)
        done.append(Pass(layer, x, a, h, kept))
        x = h
    return done
