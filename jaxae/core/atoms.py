"""A dictionary's start: its directions are drawn from the data."""

import jax.numpy as jnp
from jax import Array

from jaxae.core import names, outliers, seeds, sparse
from jaxae.core.models import Autoencoder, Dense
from jaxae.core.moments import at_most_one, whitenings, with_norms
from jaxae.core.sparse import Sparse

FITTED_ROWS = 512
BLUR, REPEAT_BLUR = 0.05, 0.7  # the length of the noise that is added to a unit row
LEAST_CORRELATION = 0.3  # a start that predicts nothing must still have codes of the right size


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
    values, indices = sparse.top(rows[others] @ w, k)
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
    return with_norms(at_most_one(rows), 1.0)


def _distinct_rows(seed: Array, white: Array, repeats: Array, count: int) -> tuple[Array, Array]:
    """Draws rows, unusual ones sooner and repeats last, and says how much to blur each."""
    waits = -jnp.log(seeds.uniform(seeds.derive(seed, 1), len(white)))
    waits /= (at_most_one(white) ** 2).sum(1) ** 2 + 1e-20
    turns = jnp.arange(count)
    chosen = jnp.lexsort((waits, repeats))[turns % len(white)]
    blur = jnp.where(repeats[chosen] | (turns >= len(white)), REPEAT_BLUR, BLUR)
    return chosen, blur.astype(white.dtype)
