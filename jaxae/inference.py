"""Running a model, checked and in chunks. Each function takes any leading axes, and jits."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxae.core import models, names, seeds
from jaxae.core.models import Classifier, Model, Regressor
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.pytrees import Range, Scalar
from jaxae.data import arrays, chunks, frames, networks, provenance, settings, tables, values
from jaxae.data.arrays import Data
from jaxae.data.compilation import marked
from jaxae.data.examples import Examples


def run[T, Result](
    fn: Callable[[T, Array], Result],
    model: T,
    x: ArrayLike,
    width: int,
    gaps: bool = False,
    chunk: int = 0,
    as_trained: bool = False,
) -> Result:
    """`fn(model, x)` on a user's row or rows of `width` features, checked and in chunks.

    They may have to be `as_trained`: in the columns and units of the model's training rows.
    """
    array = provenance.checked(model, x) if as_trained else arrays.array(x)
    rows = arrays.matrix(array[None] if array.ndim == 1 and len(array) else array, width)
    check = functools.partial(values.require_finite, gaps=gaps, columns=frames.names(x))
    result = chunks.map_rows(fn, model, rows, chunk, check)
    if array.ndim == 2:
        return result
    return jax.tree.map(
        lambda out: out.reshape(*array.shape[:-1], *out.shape[1:]) if array.ndim > 1 else out[0],
        result,
    )


def _on_inputs[T, Result](
    fn: Callable[[T, Array], Result], model: T, x: ArrayLike, classifier: bool | None
) -> Result:
    return run(fn, model, x, networks.features(model, classifier=classifier), as_trained=True)


def _codes(model: Model, x: Array) -> tuple[Array, ...]:
    return tuple(x := layer(x) for layer in models.encoders(model))


def _predict(model: Classifier, x: Array) -> Array:
    scores = models.output(model, x)
    if isinstance(model, Regressor):
        return scores[..., 0] if scores.shape[-1] == 1 else scores
    return jnp.where(jnp.isnan(scores).any(-1), -1, scores.argmax(-1))


def encode(model: Model, x: ArrayLike) -> Array:
    """The top layer's codes, `h = s(x W + b)` through each encoder: [..., hidden]."""
    return _on_inputs(models.encode, model, x, classifier=None)


def codes(model: Model, x: ArrayLike) -> tuple[Array, ...]:
    """The codes of every layer, from the bottom up."""
    return _on_inputs(_codes, model, x, classifier=None)


def decode(model: Model, h: ArrayLike) -> Array:
    """Rows from the top layer's codes, `z = s′(h W′ + b′)` through each decoder."""
    return run(models.decode, model, h, networks.encoders(model)[-1].w.shape[1])


def reconstruct(model: Model, x: ArrayLike) -> Array:
    """`decode(encode(x))`. For a model trained with corruption, this removes noise."""
    return _on_inputs(models.output, model, x, classifier=False)


def logits(classifier: Classifier, x: ArrayLike) -> Array:
    """Class scores, [..., classes]; `jax.nn.softmax` makes them probabilities."""
    return _on_inputs(models.output, classifier, x, classifier=True)


def predict(classifier: Classifier, x: ArrayLike) -> Array:
    """The most likely class of each row; −1 where the scores are NaN, as for a diverged model.

    For a `Regressor`, its targets: one number a row, or for several [..., targets].
    """
    return _on_inputs(_predict, classifier, x, classifier=True)


@jax.jit
def _corrupted(
    seed: Array, noise: Noise, level: Scalar, value_range: Range, rows: int, x: Data
) -> Array:
    return noise(Examples(x, count=rows).batch(seed, x.dtype, 0, value_range), level)[0]


def corrupt(
    key: Array, x: ArrayLike, level: Scalar, noise: str | Noise | RowNoise = "mask"
) -> Array:
    """A noisy copy of `x`, of any shape.

    With probability `level`, `"mask"` sets an entry to zero, `"salt_pepper"` to the lowest or
    highest value in `x`, `"swap"` to that column's value in another row, and `"missing"` to NaN.
    `"gaussian"` adds noise of deviation `level`; `"gaussian_gaps"` also lets the rows hold NaN.
    Your own `noise(key, row, level)` is given each row with a key of its own.
    """
    level, kind, array = settings.corruption(level, noise), names.noise(noise), arrays.array(x)
    flat = array.reshape(-1, array.shape[-1]) if array.size and array.ndim else array
    table, seed = tables.checked(flat, gaps=kind.leaves_gaps), seeds.seed_of(settings.key(key))
    args = seed, kind, level, table.value_range, table.rows
    noisy = chunks.map_padded(
        lambda rows: _corrupted(*args, rows), table.examples.x, array.shape, args
    )
    return marked(noisy, level)
