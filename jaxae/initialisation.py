"""Starting weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae import checks, models, noise, rows
from jaxae.compilation import ONCE, jit
from jaxae.coordinates import moments
from jaxae.models import Autoencoder, Dense

SAMPLE_ROWS = 1024


class Shape(NamedTuple):
    hidden: int
    tied: bool
    activation: str
    output: str
    k: int | None
    start: str


def init(
    key: Array,
    x: Any,
    hidden: int | Sequence[int],
    *,
    tied: bool = False,
    activation: str | Sequence[str] = "sigmoid",
    output: str | Sequence[str] = "sigmoid",
    k: int | None = None,
    sparsity: Any = 0.5,
    start: str = "data",
    gaps: bool = False,
) -> Any:
    """An untrained `Autoencoder` with `hidden` units, or for several sizes a stack of them.

    `activation` is one name or one a layer; `"top-k"` also needs `k`. `output` is the activation
    of the reconstruction: use `"linear"` for data outside [0, 1]. A stack's inner decoders mirror
    its encoders, unless `output` names one activation a layer.

    With `start="data"`, weights are scaled to `x`, sigmoid units begin near the mean activation
    `sparsity`, and the output near the mean of `x`. With `start="textbook"`, weights are uniform
    in ±√(6 / (in + out + 1)) and biases are zero. `gaps` allows NaN in `x`, for `noise="missing"`.
    """
    seed = noise.seed_of(checks.key(key))
    x, ends = rows.checked(x, gaps=gaps)
    means = rows.column_means(x) if gaps else None
    x = rows.sample_with_gaps(x, SAMPLE_ROWS, means) if gaps else rows.sample(x, SAMPLE_ROWS)
    stack: list[Autoencoder] = []
    mirrored = ("sigmoid", "tanh", "relu", "silu")
    for depth, shape in enumerate(shapes(hidden, mirrored, tied, activation, output, k, start)):
        if shape.tied and not depth:
            checks.tied_scale(x, ends, shape.activation, shape.output)
        if gaps and depth == 1:
            x = jnp.where(jnp.isnan(x), means, x).astype(x.dtype)
        x = stack[-1].encoder(x) if stack else x
        stack.append(
            layer(noise.derive(seed, depth), x, checks.number("sparsity", sparsity), shape)
        )
    return tuple(stack) if np.ndim(hidden) else stack[0]


def per_layer(name: str, value: Any, depth: int) -> list[Any]:
    """One value for each layer, from one for all or a sequence."""
    values = list(value) if type(value) in (list, tuple) else [value] * depth
    if len(values) != depth:
        raise ValueError(
            f"{name} has {len(values)} entries for {depth} layers; give one, or one each"
        )
    return values


def shapes(
    hidden: Any,
    mirrored: tuple[str, ...] = ("sigmoid", "tanh"),
    /,
    tied: bool = False,
    activation: Any = "sigmoid",
    output: Any = "sigmoid",
    k: int | None = None,
    start: str = "data",
    **unknown: Any,
) -> list[Shape]:
    """The static description of each layer, checked.

    An upper decoder repeats the activation below it if that is `mirrored`, and is otherwise linear.
    """
    for name in unknown:
        checks.choice("option", name, ("tied", "activation", "output", "k", "sparsity", "start"))
    sizes = list(hidden) if np.ndim(hidden) else [hidden]
    if not sizes:
        raise ValueError("hidden is empty; give at least one layer size, such as (200,)")
    checks.choice("start", start, ("data", "textbook"))
    names = per_layer("activation", activation, len(sizes))
    if ("top-k" in names) != (k is not None):
        raise ValueError('activation="top-k" and k go together; give both, or neither')
    if isinstance(output, str):
        output = [output] + [name if name in mirrored else "linear" for name in names[:-1]]
    result = []
    for size, name, out in zip(sizes, names, per_layer("output", output, len(sizes)), strict=True):
        checks.choice("activation", name, models.ACTIVATIONS)
        checks.choice("output", out, [unit for unit in models.ACTIVATIONS if unit != "top-k"])
        size, kept = checks.count("hidden", size), checks.count("k", k) if name == "top-k" else None
        if kept is not None and kept > size:
            raise ValueError(f"k is {k} but the layer has {size} units; lower k")
        result.append(Shape(size, bool(tied), name, out, kept, start))
    return result


@jit(ONCE, static_argnums=3)
@jax.default_matmul_precision("highest")
def layer(seed: Array, x: Array, sparsity: Any, shape: Shape) -> Autoencoder:
    """One layer's start, from a sample `x` of its inputs."""
    hidden, tied, activation, output, k, start = shape
    features = x.shape[1]
    draws = noise.uniform(noise.derive(seed, jnp.arange(2 * features)), hidden).astype(x.dtype)
    up, down = 2 * draws[:features] - 1, 2 * draws[features:].T - 1
    if start == "textbook":
        limit = (6 / (features + hidden + 1)) ** 0.5
        encoder = Dense(limit * up, jnp.zeros(hidden, x.dtype), activation, k)
        decoder = Dense(None if tied else limit * down, jnp.zeros(features, x.dtype), output)
        return Autoencoder(encoder, decoder)

    mean, spread = moments(x)
    w = up / features**0.5 / spread[:, None]
    if tied and output != "sigmoid" and activation not in ("sigmoid", "tanh"):
        w = up * (3 / max(features, hidden)) ** 0.5  # W Wᵀ must be of order 1 at any scale
    rest = _inverse(activation, jnp.asarray(sparsity if activation == "sigmoid" else 0, x.dtype))
    encoder = Dense(w, rest - mean @ w, activation, k)
    unit = 1 if output in ("sigmoid", "tanh") else spread
    back = w.T if tied else down * unit * (0.5 / hidden) ** 0.5
    codes = encoder(jnp.where(jnp.isnan(x), mean, x)).mean(0)
    bias = _inverse(output, mean) - codes @ back
    return Autoencoder(encoder, Dense(None if tied else back, bias, output))


def _inverse(activation: str, value: Array) -> Array:
    """A preactivation that gives about `value`, short of saturation."""
    if activation == "sigmoid":
        return jax.scipy.special.logit(jnp.clip(value, 0.002, 0.998))
    return jnp.arctanh(jnp.clip(value, -0.99, 0.99)) if activation == "tanh" else value


@jit(ONCE, static_argnums=(1, 2, 3))
def head(seed: Array, features: int, classes: int, dtype: Any) -> Dense:
    w = 0.005 * noise.normal(noise.derive(seed, jnp.arange(features)), classes)
    return Dense(w.astype(dtype), jnp.zeros(classes, dtype), "linear")
