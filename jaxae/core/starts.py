"""Starting weights."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import activations, names, outliers, seeds, selection, sparse
from jaxae.core.activations import Activation
from jaxae.core.models import Autoencoder, Dense
from jaxae.core.moments import aimed_at, moments, whitenings
from jaxae.core.pytrees import Range, Scalar, static
from jaxae.core.sparse import Sparse

HEAD_SCALE = 0.005  # the UFLDL tutorial's
# For dictionaries.
FITTED_ROWS = 512
BLUR, REPEAT_BLUR = 0.05, 0.7  # the length of the noise that is added to a unit row
LEAST_CORRELATION = 0.3  # a start that predicts nothing must still have codes of the right size


class Design(struct.PyTreeNode):
    """One autoencoder before it has weights; `init` describes the fields."""

    activation: str | Activation
    output: str | Activation
    hidden: int = static(1)
    tied: bool = static(False)
    k: int | None = static(None)
    from_data: bool = static(True)

    @property
    def units(self) -> tuple[Activation, Activation]:
        return names.activation(self.activation, self.k), names.activation(self.output)

    @property
    def is_dictionary(self) -> bool:
        plain = self.from_data and not self.tied and names.takes_k(self.activation)
        return plain and self.units[1] is activations.LINEAR


def autoencoder(
    seed: Array, design: Design, x: Array, target: Array | None, sparsity: Scalar
) -> Autoencoder:
    """One layer's start, from a sample of its inputs `x`, and of any other targets."""
    target = None if target is None else target.astype(x.dtype)
    if design.is_dictionary:
        return dictionary(seed, x, target, design.hidden, design.k or 0)
    target = x if target is None else target
    (features, outputs), hidden = (x.shape[1], target.shape[1]), design.hidden
    draws = 2 * seeds.uniform(seeds.derive(seed, jnp.arange(features + outputs)), hidden) - 1
    up, down = draws[:features].astype(x.dtype), draws[features:].T.astype(x.dtype)

    def layers(w: Array, b: Array, back: Array, bias: Array) -> Autoencoder:
        decoder = Dense(None if design.tied else back, bias, design.output)  # type: ignore[arg-type]
        return Autoencoder(Dense(w, b, design.activation, design.k), decoder)

    if not design.from_data:
        limit = (6 / (features + hidden + 1)) ** 0.5
        return layers(limit * up, jnp.zeros_like(up[0]), limit * down, jnp.zeros_like(down[0]))

    unit, output = design.units
    (mean, spread), (aim, reach) = moments(x), aimed_at(output, target)
    w = up / features**0.5 / spread[:, None]
    if design.tied and not (activations.saturates(unit) or activations.is_probability(output)):
        w = up * (3 / max(features, hidden)) ** 0.5  # W Wᵀ must be of order 1 at any scale
    resting = jnp.asarray(sparsity if activations.is_probability(unit) else 0, x.dtype)
    b = activations.inverse(unit, resting) - mean @ w
    back = down * reach * (0.5 / hidden) ** 0.5
    back = w.T if design.tied else back
    codes = unit(jnp.where(jnp.isnan(x), mean, x) @ w + b).mean(0)
    return layers(w, b, back, aim - codes @ back)


def head(seed: Array, features: int, classes: int, dtype: jnp.dtype, inputs: Range) -> Dense:
    """Small enough that the first logits are near zero, for inputs of any size."""
    w = HEAD_SCALE / jnp.abs(jnp.array([1, *inputs])).max()
    w *= seeds.normal(seeds.derive(seed, jnp.arange(features)), classes)
    return Dense(w.astype(dtype), jnp.zeros(classes, dtype), "linear")


def dictionary(
    seed: Array, x: Array, target: Array | None, latents: int, k: int, soft: bool = False
) -> Autoencoder:
    """A top-k dictionary whose decoder is made of the sample's own rows, whitened.

    Codes start lowered by half the typical k-th one, or for a `soft` threshold by all of it.
    """
    ball = outliers.ball(x)
    rows = ball.shrunk(x)
    whitening, half = whitenings(rows, (0.5, 0.25))
    white = jnp.dot(rows, whitening)
    chosen, blur = _distinct_rows(seed, white, outliers.repeats(x), latents)

    def directions(rows: Array, turn: int) -> Array:
        """A row that is taken twice, or is all zero, gets a direction of its own from the noise."""
        draws = seeds.derive(seeds.derive(seed, turn), jnp.arange(latents))
        noise = 2 * seeds.uniform(draws, rows.shape[1]).astype(x.dtype) - 1
        return _unit_rows(_unit_rows(rows[chosen]) + blur[:, None] * _unit_rows(noise))

    atoms = directions(white, 2)
    w, goal_ball, goal = jnp.dot(atoms, half).T, ball, rows
    if target is not None:
        goal_ball = outliers.ball(target)
        goal = goal_ball.shrunk(target)
        atoms = directions(jnp.dot(goal, whitenings(goal, (0.5,))[0]), 2)
    # The codes' scale comes by least squares, on rows that are not themselves in the decoder.
    others = jnp.argsort(jnp.zeros(len(x), bool).at[chosen].set(True))[:FITTED_ROWS]
    a = rows[others] @ w
    indices = selection.exactly_largest(a, k)
    values = selection.at(a, indices)
    cut = (1 if soft else 0.5) * values[:, -1].mean().clip(0)
    z = sparse.product(Sparse(values - cut, indices).rectified(), atoms)
    size, error = jnp.abs(z).max() + jnp.finfo(x.dtype).tiny, goal[others]
    mean, z = z.mean(0), (z - z.mean(0)) / size
    fit, most = (z * error).sum(), jnp.sqrt((error**2).sum() * (z**2).sum())
    scale = jnp.maximum(fit, LEAST_CORRELATION * most) / (z**2).sum() / size
    scale = jnp.where(scale > 0, scale, 1)
    encoder = Dense(scale * w, -scale * (cut + ball.centre @ w), names.TOP_K, k)
    return Autoencoder(encoder, Dense(atoms, goal_ball.centre - scale * mean, "linear"))


def _unit_rows(rows: Array) -> Array:
    rows /= jnp.abs(rows).max() + jnp.finfo(rows.dtype).tiny
    return rows / (jnp.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)


def _distinct_rows(seed: Array, white: Array, repeats: Array, count: int) -> tuple[Array, Array]:
    """Draws rows, unusual ones sooner and repeats last, and says how much to blur each."""
    white /= jnp.abs(white).max() + jnp.finfo(white.dtype).tiny
    waits = -jnp.log(seeds.uniform(seeds.derive(seed, 1), len(white)))
    waits /= (white**2).sum(1) ** 2 + 1e-20
    turns = jnp.arange(count)
    chosen = jnp.lexsort((waits, repeats))[turns % len(white)]
    blur = jnp.where(repeats[chosen] | (turns >= len(white)), REPEAT_BLUR, BLUR)
    return chosen, blur.astype(white.dtype)
