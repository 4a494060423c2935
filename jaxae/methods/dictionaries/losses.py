"""Losses that keep `k` latents on in the mean over rows, with no penalty to choose.

Each batch is cut at the level that leaves that many on. A penalty's weight would then do nothing
but hold the cut still, so it is found as a Lagrange multiplier: whatever cancels the gradient that
moves all the latents together. The cut's running mean goes into the finished model.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxae.core import penalties, seeds, selection, sparse
from jaxae.core.activations import JumpReLU
from jaxae.core.batch import Aux, Batch, Scales
from jaxae.core.errors import SQUARED
from jaxae.core.models import Autoencoder
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Scalar, static
from jaxae.core.sparse import Sparse

BISECTIONS = 24
BANDWIDTH = 0.25  # of JumpReLU's smoothed step, as a share of the typical threshold
NESTED = (1 / 16, 1 / 4)  # Matryoshka's inner dictionaries, as shares of the latents
CROWDED_ROWS = 4
EASING = 0.7  # the share of the run over which the rows' own cuts give way to the batch's

# From a batch, how far each entry is above its level, and that level, to the codes.
type Gate = Callable[[Batch, Array, Array], Array]


def _balanced(batch: Batch, values: Array, where: Array) -> Array:
    """The same values, with the gradient's mean over the entries `where` taken out of it."""
    mean = batch.mean((where * values).sum(1)) / (batch.mean(where.sum(1)) + 1e-30)
    return values - (mean - stop_gradient(mean))


def _batch_top_k(batch: Batch, above: Array, level: Array) -> Array:
    return jnp.where(above > 0, jax.nn.relu(above + level), 0)


def _jump_relu(batch: Batch, above: Array, level: Array) -> Array:
    """Each level is learnt through a ramp in place of the step, against an L0 penalty."""
    a = jax.nn.relu(above + stop_gradient(level))
    width = stop_gradient(BANDWIDTH * batch.mean(jnp.abs(level).mean(1))) + 1e-30
    near = (jnp.abs(above) < width / 2).astype(a.dtype)
    ramp = _balanced(batch, -level / width, near)
    return a * ((above > 0) + near * (ramp - stop_gradient(ramp)))


def _l1(batch: Batch, above: Array, level: Array) -> Array:
    on = (above > 0).astype(above.dtype)
    return on * _balanced(batch, above, on)


GATES: dict[str, Gate] = {
    "batch-top-k": _batch_top_k,
    "matryoshka": _batch_top_k,
    "jump-relu": _jump_relu,
    "l1": _l1,
}


def _cut(batch: Batch, values: Array, k: int) -> Array:
    """The level above which the mean row has `k` entries."""

    def halved(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        few = batch.mean((values > middle).sum(1, values.dtype)) < k * batch.weight.sum()
        return jnp.where(few, ends[0], middle), jnp.where(few, middle, ends[1])

    kth = values[:, k - 1]  # the cut is no higher than the highest of these
    low, high = values.min(), jnp.where(batch.weight > 0, kth, -jnp.inf).max()
    return jax.lax.fori_loop(0, BISECTIONS, halved, (low, high))[0]


class Thresholded(struct.PyTreeNode):
    """The squared error of a dictionary whose encoder has the activation `JumpReLU`.

    A row's few largest entries are its slots, and only those are decoded. At first each row has
    its own cut, as in top-k, so that weak latents get rows to learn from.
    """

    plain: Objective
    kind: str = static("batch-top-k")
    k: int = static(1)
    steps: Scalar = 1

    ignores_padding = True

    def __call__(
        self, model: Autoencoder, batch: Batch, pooled: object = None
    ) -> tuple[Array, Aux]:
        batch, threshold = self.plain.tempered(batch), _threshold(model)
        threshold = threshold if self.kind == "jump-relu" else stop_gradient(threshold)
        latents, slots = len(threshold), min(len(threshold), 3 * self.k + 16)
        x, w, b = model.encoder.operands(batch.x)
        lowered = x, w, b - stop_gradient(threshold)
        scores, indices = sparse.selected(*lowered, lambda a: selection.largest(a, slots))
        known = stop_gradient(scores)
        cut = _cut(batch, known, self.k)
        by_row = jnp.maximum(1 - batch.step / (EASING * self.steps), 0).astype(cut.dtype)
        cuts = cut + by_row * (known[:, min(self.k, slots - 1), None] - cut)
        codes = Sparse(GATES[self.kind](batch, scores - cuts, threshold[indices] + cuts), indices)

        def errors_of(codes: Sparse) -> Array:
            return SQUARED(*model.decoder.from_sparse(codes), batch.target).sum(1)

        errors, usage = errors_of(codes), penalties.usage(batch, codes, latents, None)
        gap = penalties.revival(batch, x @ w + lowered[2], b - threshold, known, cut, usage, errors)
        terms = {
            "reconstruction": batch.mean(errors),
            "revival": batch.now(self.plain.revival) * gap,
        }
        if self.kind == "matryoshka":
            terms["nested"] = len(NESTED) * batch.mean(errors_of(_nested(batch, codes, latents)))
        if slots < latents:
            terms["overflow"] = _overflow(batch, lowered, known, cut)
        return jnp.stack([*terms.values()]).sum(), Aux(terms, {"cut": cut})

    def finished(self, model: Autoencoder, means: dict[str, Array]) -> Autoencoder:
        encoder, level = model.encoder, _threshold(model) + means["cut"]
        if self.kind == "l1":
            return model.replace(encoder=encoder.replace(b=encoder.b - level, activation="relu"))
        return model.replace(encoder=encoder.replace(activation=JumpReLU(jax.nn.relu(level))))

    def prepared(self, model: Autoencoder, sample: Batch) -> Self:
        """The sample comes as the run's last batch."""
        return self.replace(plain=self.plain.prepared(model, sample), steps=sample.step + 1)

    def scales(self, model: Autoencoder, batch: Batch) -> Scales:
        return self.plain.scales(model, batch)

    def for_validation(self) -> Objective:
        return self.plain

    def beats_a_constant(self, model: Autoencoder, batch: Batch) -> Array:
        return self.plain.beats_a_constant(model, batch)


def _threshold(model: Autoencoder) -> Array:
    assert isinstance(model.encoder.unit, JumpReLU)
    return model.encoder.unit.threshold


def _nested(batch: Batch, codes: Sparse, latents: int) -> Sparse:
    """Each row keeps one inner dictionary's latents, at random: one decoding stands for all."""
    widths = jnp.array([max(1, round(share * latents)) for share in NESTED])
    kept = codes.indices < widths[seeds.derive(batch.seeds, 0) % len(NESTED), None]
    return codes._replace(values=codes.values * kept)


def _overflow(batch: Batch, operands: tuple[Array, ...], scores: Array, cut: Array) -> Array:
    """In the most crowded rows, the squares of the next entries, which would be on in use."""
    (x, w, b), slots = operands, scores.shape[1]
    crowding = jnp.where(batch.weight > 0, scores[:, -1], -jnp.inf)
    rows = selection.exactly_largest(crowding, min(CROWDED_ROWS, len(x)))

    def following(a: Array) -> Array:
        return selection.exactly_largest(a, min(2 * slots, len(b)))[:, slots:]

    excess = jax.nn.relu(sparse.selected(x[rows], w, b, following).values - cut)
    return batch.weight[rows] @ (excess**2).sum(1) / 2
