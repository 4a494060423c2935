"""What a dictionary does on some data. Each function reads it a chunk at a time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae import inference
from jaxae.core import models, outliers, selection, sparse
from jaxae.core.activations import TopK
from jaxae.core.batch import Batch
from jaxae.core.models import Autoencoder
from jaxae.core.outliers import Usual
from jaxae.core.pytrees import float_type
from jaxae.core.sparse import Sparse
from jaxae.data import arrays, averages, networks, settings, sources
from jaxae.data.compilation import set_up
from jaxae.data.examples import Examples
from jaxae.data.sources import Rows
from jaxae.training.objectives import Needs, Output

SAMPLE_ROWS = 4096
DENSE = 0.1  # a latent that is on in more of the rows than this


def _features(model: Autoencoder) -> int:
    features = networks.features(model)
    if len(models.encoders(model)) != 1:
        raise ValueError("a dictionary has one encoder; for a stack, pass one layer and its inputs")
    return features


def _batch(model: Autoencoder, chunk: Examples) -> Batch:
    return chunk.batch(jnp.uint32(0), float_type(model), 0, (0, 0))


def _largest(model: Autoencoder, x: Array, slots: int) -> Sparse:
    (encoder,) = models.encoders(model)
    if isinstance(unit := encoder.unit, TopK) and slots <= unit.k:  # with no dense codes
        return sparse.top(encoder.preactivate(x), slots).rectified()
    indices = selection.exactly_largest(jnp.abs(h := encoder(x)), slots)
    return Sparse(selection.at(h, indices), indices)


@functools.cache
def _with_slots(slots: int) -> functools.partial[Sparse]:
    """The same function each time, so that it is compiled once."""
    return functools.partial(_largest, slots=slots)


def _counts(model: Autoencoder, x: Array) -> Array:
    return (models.encode(model, x) != 0).sum(-1)


def encode_sparse(model: Autoencoder, x: Rows, *, slots: int | None = None) -> Sparse:
    """The codes as `(values, indices)`, each [..., slots], from the largest down.

    There are `k` slots for top-k, and otherwise as many as the busiest row needs; a row's spare
    slots hold zeros. To keep only the largest few, or to call this under `jit`, give `slots`.
    A stream's rows are joined in their order. For a memmap, a large result is a memmap too.
    """
    features, (encoder,) = _features(model), models.encoders(model)
    if sources.is_stream(x):
        return _joined([encode_sparse(model, x, slots=slots) for x in _pieces(model, x)])
    if slots is None and isinstance(encoder.unit, TopK):
        slots = encoder.unit.k
    if slots is not None:
        slots = min(settings.count("slots", slots), len(encoder.b))
        return inference.run(_with_slots(slots), model, x, features)  # type: ignore[arg-type]
    counts = inference.run(_counts, model, x, features)  # type: ignore[arg-type]
    most = arrays.on_host(counts, "x", "without slots=, the result's shape depends on x").max()
    return encode_sparse(model, x, slots=-(-max(most, 1) // 16) * 16)  # a few sizes serve all


def _pieces(model: Autoencoder, x: Rows) -> Iterator[arrays.Data]:
    source = sources.in_order(x, features=_features(model))
    for chunk in sources.chunked(source, model).chunks():
        yield chunk.x[: chunk.rows]


def _joined(parts: list[Sparse]) -> Sparse:
    width = max(part.values.shape[1] for part in parts)

    def widened(a: Array) -> np.ndarray:
        return np.pad(a, ((0, 0), (0, width - a.shape[1])))

    return jax.tree.map(lambda *each: jax.device_put(np.concatenate([*map(widened, each)])), *parts)


class _Means(NamedTuple):
    """Each is [2, ...]: over all the rows, and over them with zero for the huge ones."""

    counted: Array
    error: Array
    offset: Array  # of the targets, from a centre near their mean
    square: Array  # likewise
    on: Array


@jax.default_matmul_precision("highest")
def _means(fitted: tuple[Autoencoder, Usual], chunk: Examples) -> _Means:
    model, usual = fitted
    batch = _batch(model, chunk)
    (encoder,), (decoder,) = models.encoders(model), models.decoders(model)
    if isinstance(encoder.unit, TopK):
        codes = _largest(model, batch.x, encoder.unit.k)
        z, h = decoder.from_sparse(codes)[1], codes.dense(len(encoder.b))
    else:
        z = decoder(h := encoder(batch.x))
    offset, errors = batch.target - usual.of_target.centre, ((z - batch.target) ** 2).sum(1)
    weights = jnp.stack([batch.weight, batch.weight * (usual.weights(batch) == 1)])
    by_row = jnp.ones_like(errors), errors, offset, (offset**2).sum(1), h != 0
    return _Means(*(weights @ values for values in by_row))


@set_up()
@jax.default_matmul_precision("highest")
def _usual(model: Autoencoder, sample: Examples) -> Usual:
    return outliers.usual(_batch(model, sample))


@set_up()
def _summary(means: _Means) -> dict[str, Array]:
    # So many are not a few: a stream's first rows were unlike the rest.
    usual_share = means.counted[1] / means.counted[0]
    which = (usual_share >= outliers.USUAL_SHARE).astype(int)
    _, error, offset, square, frequencies = (mean[which] / means.counted[which] for mean in means)
    variance = square - (offset**2).sum()
    return {
        "explained_variance": jnp.where(variance > 1e-5 * square, 1 - error / variance, jnp.nan),
        "l0": frequencies.sum(),
        "dead": (frequencies == 0).mean(),
        "dense": (frequencies > DENSE).mean(),
        "frequencies": frequencies,
        "huge_rows": which * (1 - usual_share),
    }


def dictionary_metrics(
    model: Autoencoder, x: Rows, *, target: Rows | None = None, sample_weight: Rows | None = None
) -> dict[str, Array]:
    """How well a dictionary explains `x`, or a transcoder its `target`, and with which latents.

    - `explained_variance`: 1 less the squared error over the variance, both summed over features.
    - `l0`: the mean number of latents that are on in a row.
    - `frequencies`: [latents], the share of the rows in which each is on.
    - `dead`, `dense`: the share of the latents that are on in no row, and in over a tenth of them.
    - `huge_rows`: the share of the rows that the figures above leave out, since they would swamp
      the variance. They are over four times as far from the centre as three distinct rows in four,
      and at most a quarter of the rows. A stream's first 4,096 rows set that distance.
    """
    features, decoder = _features(model), models.decoders(model)[0]
    needs = Needs(features, output=Output(decoder.unit, decoder.w.shape[1]))
    source = needs.opened(sources.in_order(x, target, sample_weight, features=features))
    model = arrays.owned(model)
    fitted = model, _usual(model, source.head.sample(SAMPLE_ROWS))
    return _summary(averages.mean(_means, fitted, sources.chunked(source, model)))


@jax.jit
@jax.default_matmul_precision("highest")
def _strongest(best: Sparse, model: Autoencoder, chunk: Examples) -> Sparse:
    batch = _batch(model, chunk)
    h = jnp.where(batch.weight[:, None] > 0, models.encode(model, batch.x), 0)
    h *= chunk.weights(h.dtype)[1] > 0  # or a chunk that weighs nothing would share alike
    # The earlier rows come first and win ties, so a zero never takes the place of "none".
    values, count = jnp.concatenate([best.values, h.T], 1), best.values.shape[1]
    place = selection.exactly_largest(values, count)
    earlier = selection.at(best.indices, jnp.minimum(place, count - 1))
    rows = jnp.where(place < count, earlier, chunk.first + place - count)
    return Sparse(selection.at(values, place), rows.astype(best.indices.dtype))


def top_examples(
    model: Autoencoder, x: Rows, count: int = 10, *, sample_weight: Rows | None = None
) -> Sparse:
    """Each latent's `count` largest codes and their rows: `(values, indices)`, [latents, count].

    Rows are numbered as in `x.reshape(-1, features)`, and on through a stream's arrays. Where a
    latent is on in fewer rows, the rest are 0 and −1. Rows of no `sample_weight` are passed over.
    """
    source = sources.in_order(x, None, sample_weight, features=_features(model))
    shape = len(models.encoders(model)[0].b), settings.count("count", count)
    best = Sparse(jnp.zeros(shape, float_type(model)), jnp.full(shape, -1, jnp.int32))
    model = arrays.owned(model)
    for chunk in sources.chunked(source, model).chunks():
        # Waiting keeps the host from reading ahead without limit.
        best = _strongest(jax.block_until_ready(best), model, chunk)
    return best
