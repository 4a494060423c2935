"""`init`, and the checked description of each layer that it shares with `pretrain`."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import activations, names, seeds, starts
from jaxae.core.activations import Activation
from jaxae.core.models import Autoencoder, Dense, Stack
from jaxae.core.pytrees import Scalar
from jaxae.core.starts import Design
from jaxae.data import networks, settings, sources
from jaxae.data.arrays import Data, owned
from jaxae.data.compilation import set_up
from jaxae.data.sources import Rows

SAMPLE_ROWS = 1024
type Units = str | Activation | Sequence[str | Activation]  # one, or one a layer


class InitOptions(TypedDict, total=False):
    tied: bool
    activation: Units
    output: Units
    k: int | None
    sparsity: Scalar | None
    start: str


def init(
    key: Array,
    x: Rows,
    hidden: int | Sequence[int],
    *,
    tied: bool = False,
    activation: Units = "sigmoid",
    output: Units = "sigmoid",
    k: int | None = None,
    sparsity: Scalar = 0.5,
    start: str = "data",
    gaps: bool = False,
    target: Rows | None = None,
    sample_weight: Rows | None = None,
) -> Autoencoder | Stack:
    """An untrained `Autoencoder` with `hidden` units, or for several sizes a stack of them.

    `activation` is a name, a function or a callable pytree (see `Dense`), or one a layer;
    `"top-k"` also needs `k`. `output` is the activation of the reconstruction: use `"linear"` for
    data outside [0, 1]. A stack's inner decoders mirror its encoders, unless `output` gives one
    activation a layer. With a `target`, the last decoder is made for that instead of `x`.
    Pass any `sample_weight` here too, so that rows which do not count do not set the start.

    With `start="data"`, weights are scaled to `x`, sigmoid units begin near the mean activation
    `sparsity`, and the output near the mean of `x`. With `start="textbook"`, weights are uniform
    in ±√(6 / (in + out + 1)) and biases are zero. `gaps` allows NaN in `x`, for `noise="missing"`.
    Of a stream it reads the first 4,096 rows, which a generator will not give again.
    """
    seed, sparsity = seeds.seed_of(settings.key(key)), settings.number("sparsity", sparsity)
    options = InitOptions(tied=tied, activation=activation, output=output, k=k, start=start)
    planned = designs(hidden, options, mirrors=lambda unit: not activations.is_sparse(unit))
    table = sources.opened(x, target, sample_weight, gaps=gaps).head
    size = max(map(sample_rows, planned))
    sample, means = table.sample_with_gaps(size) if gaps else (table.sample(size), None)
    inputs, goal = sample.x, None if target is None else sample.target
    goal = None if goal is None else goal.reshape(size, -1)
    if tied and goal is not None and goal.shape != inputs.shape:
        raise ValueError("tied weights need a target as wide as x; use tied=False")
    networks.suits_a_tie(planned[0], inputs, table.value_range)
    stack: list[Autoencoder] = []
    for depth, design in enumerate(planned):
        if stack:
            whole = (
                inputs
                if means is None or depth > 1
                else jnp.where(jnp.isnan(inputs), means, inputs)
            )
            inputs, goal = stack[-1].encoder(jnp.asarray(whole)), None
        stack.append(layer(seeds.derive(seed, depth), owned(design), inputs, goal, sparsity))
    return tuple(stack) if np.ndim(hidden) else stack[0]


def dictionary_rows(latents: int) -> int:
    """A dictionary starts as a choice of the rows themselves."""
    return max(4 * SAMPLE_ROWS, 2 * latents)


def sample_rows(design: Design) -> int:
    return dictionary_rows(design.hidden) if design.is_dictionary else SAMPLE_ROWS


def designs(
    hidden: int | Sequence[int],
    options: InitOptions,
    mirrors: Callable[[Activation], bool] = activations.saturates,
) -> list[Design]:
    """An upper decoder repeats the activation below it if it `mirrors` that, or else is linear."""
    for name in options:
        names.choice("option", name, InitOptions.__annotations__)
    sizes = settings.sizes(hidden)
    start, k, output = (
        options.get("start", "data"),
        options.get("k"),
        options.get("output", "sigmoid"),
    )
    names.choice("start", start, ("data", "textbook"))
    units = _fields("activation", options.get("activation", "sigmoid"), len(sizes))
    if any(map(names.takes_k, units)) != (k is not None):
        raise ValueError('activation="top-k" and k go together; give both, or neither')
    if type(output) not in (list, tuple):
        upper = [unit if mirrors(names.activation(unit)) else "linear" for unit in units[:-1]]
        output = [output, *upper]  # type: ignore[list-item]
    result = []
    for size, unit, out in zip(sizes, units, _fields("output", output, len(sizes)), strict=True):
        if not callable(out):
            names.choice("output", out, names.ACTIVATIONS)
        kept = settings.count("k", k) if names.takes_k(unit) else None
        if kept is not None and kept > size:
            raise ValueError(f"k is {k} but the layer has {size} units; lower k")
        design = Design(unit, out, size, bool(options.get("tied")), kept, start == "data")
        result.append(_keeps_shapes(design))
    return result


def _fields(name: str, units: Units, depth: int) -> list[str | Activation]:
    return [names.activation_field(unit) for unit in settings.per_layer(name, units, depth)]  # type: ignore[arg-type]


def _keeps_shapes(design: Design) -> Design:
    unit = design.units[0]
    if names.title(unit) == "custom":
        a = jax.ShapeDtypeStruct((2, design.hidden), jnp.float32)
        try:
            found = jax.eval_shape(lambda a: unit(a), a).shape
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the activation fails on a layer of {design.hidden} units ({error}); if it has "
                "parameters for each unit, give one activation a layer"
            ) from error
        if found != a.shape:
            raise ValueError(f"an activation must keep its input's shape, {a.shape}; got {found}")
    return design


@set_up()
@jax.default_matmul_precision("highest")
def layer(
    seed: Array, design: Design, x: Data, target: Data | None, sparsity: Scalar
) -> Autoencoder:
    x, target = jax.tree.map(jnp.asarray, (x, target))
    return starts.autoencoder(seed, design, x, target, sparsity)


def drawn_layer(
    rng: np.random.Generator, inputs: int, outputs: int, gain: float, activation: str = "linear"
) -> Dense:
    """For inputs that are standardised already. On the host, which compiles nothing."""
    w = gain / inputs**0.5 * rng.standard_normal((inputs, outputs), np.float32)
    return Dense(w, np.zeros(outputs, "f"), activation)  # type: ignore[arg-type]


head = set_up(1, 2, 3)(starts.head)
