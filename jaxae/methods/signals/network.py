"""A masked autoencoder for signals: it corrects a straight line across each gap."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import seeds
from jaxae.core.batch import Aux, Batch, Scales
from jaxae.core.models import Dense
from jaxae.core.pytrees import fixed

BANDS = 4
INPUTS, OUTPUTS = 6 + BANDS, 3 + 2 * BANDS  # for each channel
REACH = 6.0  # beyond so many units, a level has no more effect
GROWTH = 0.75  # the power of a gap's depth with which a line's error grows: from ½ to 1 or so
RUNS, SINGLES, OUTAGES = 2, 0.24, 0.25  # in a model's width; at most; of the runs
BALANCE = 0.45  # at 1 every cell counts alike, and at 0 by its squared error
CURVE_GAIN, CORRECTION_GAIN, SPREAD_WEIGHT = 6.0, 0.4, 0.2
FAR = 200.0  # a squared error of more than so many variances counts by its logarithm


class Guess(NamedTuple):
    """Each [rows, time, channels]; of use only where there is a gap."""

    mean: Array
    variance: Array
    unit: Array  # about a line's error there


class _Anchors(NamedTuple):
    """How many steps back and ahead the nearest observed samples are; infinite for none."""

    since: Array
    until: Array

    def line(self, values: Array) -> Array:
        """Straight across each gap; level with the last sample at an end, or else 0."""
        time = jnp.arange(values.shape[1])[:, None]

        def at(offset: Array) -> Array:
            place = (time + offset).clip(0, len(time) - 1).astype(int)
            found = jnp.take_along_axis(values, place, 1, mode="promise_in_bounds")
            return jnp.where(jnp.isinf(offset), 0, found)

        share = jnp.where(jnp.isinf(self.since), 1, self.since / (self.since + self.until).clip(1))
        return (1 - share) * at(-self.since) + share * at(self.until)


def _anchors(seen: Array) -> _Anchors:
    time = jnp.arange(seen.shape[1], dtype=jnp.float32)[:, None]
    before = jax.lax.cummax(jnp.where(seen, time, -jnp.inf), 1)
    after = jax.lax.cummin(jnp.where(seen, time, jnp.inf), 1, reverse=True)
    return _Anchors(time - before, after - time)


def _shifted(h: Array, steps: int) -> Array:
    return jax.lax.pad(h, jnp.zeros((), h.dtype), [(0, 0, 0), (steps, -steps, 0), (0, 0, 0)])


def _bands(line: Array) -> Array:
    """[rows, time, bands, channels]: what each doubling of the smoothing takes away."""
    smooth = [line]
    for reach in (2**i for i in range(BANDS)):
        wide = jnp.pad(smooth[-1], ((0, 0), (reach, reach), (0, 0)), "edge")
        smooth.append(smooth[-1] / 2 + (wide[:, : -2 * reach] + wide[:, 2 * reach :]) / 4)
    return -jnp.diff(jnp.stack(smooth, 2), axis=2)


class Masked(struct.PyTreeNode):
    """The same layers at every time step. Block i also reads the steps 2ⁱ before and after.

    `step` is each channel's usual change from one sample to the next.
    """

    first: Dense
    blocks: tuple[Dense, ...]
    last: Dense
    step: Array = fixed(None)  # type: ignore[assignment]

    @property
    def width(self) -> int:
        """Of the stretch that bears on one time step."""
        return 2 ** (len(self.blocks) + 1)

    def __call__(self, x: Array) -> Guess:
        """`x` is [rows, time, channels], with NaN for a gap."""
        line = (anchors := _anchors(~jnp.isnan(x))).line(x)
        since, until = (jnp.minimum(distance, self.width / 2) for distance in anchors)
        change = jnp.arcsinh(jnp.diff(line, axis=1, prepend=line[:, :1]) / self.step)
        depth = 2 * since * until / (since + until + 1e-6)
        distances = [jnp.log(1 + distance) / 2 for distance in (since, until, depth)]
        details = jnp.arcsinh(2 * (bands := _bands(line) / self.step))
        inputs = [
            line.clip(-REACH, REACH),
            change,
            details.reshape(*x.shape[:2], -1),
            jnp.isnan(x),
            *distances,
        ]
        h = self.first(jnp.concatenate(inputs, -1).reshape(-1, INPUTS * x.shape[2]))
        for i, block in enumerate(self.blocks):
            units = jax.nn.silu(h).reshape(*x.shape[:2], -1)
            near = jnp.concatenate([_shifted(units, 2**i), units, _shifted(units, -(2**i))], -1)
            h += block(near.reshape(len(h), -1))
        outputs = self.last(h).reshape(*x.shape[:2], OUTPUTS, -1)
        curve, correction, doubt = (outputs[:, :, i] for i in range(3))
        # Gains on the bands can average noise away from the first step.
        bands = self.step * jnp.tanh(bands)  # or they would amplify a jump
        along, across = ((gains * bands).sum(2) for gains in jnp.split(outputs[:, :, 3:], 2, 2))
        unit = jnp.minimum(self.step * jnp.maximum(depth, 1) ** GROWTH, 1)
        # A curve, such as the daily cycle, need not know where the gap is: its own line is removed.
        curve = jnp.minimum(CURVE_GAIN * self.step, 1) * curve + along
        mean = line + curve - anchors.line(curve) + across + CORRECTION_GAIN * unit * correction
        return Guess(mean, unit**2 * jnp.exp(doubt.clip(-9, 9)), unit)


class Runs(struct.PyTreeNode):
    """Hides runs of samples, in one channel or in all, and some single ones. The loss is on those.

    A row is a window. Noise of deviation `added` is first put on each channel.
    """

    added: Array

    gaps = ignores_padding = True

    def _hidden(self, batch: Batch, shape: tuple[int, ...], longest: float) -> Array:
        rows, width, channels = shape
        runs = round(RUNS * width / (2 * longest))
        draws = seeds.uniform(seeds.derive(batch.seeds, 1), 3 * runs * channels)
        place, size, chance = draws.reshape(rows, 3, runs, 1, channels).swapaxes(0, 1)
        is_outage = chance[..., :1] < OUTAGES
        place, size = (jnp.where(is_outage, a[..., :1], a) for a in (place, size))
        length = jnp.ceil(longest**size**1.3)
        start = jnp.floor(place * (width + length) - length)
        time = jnp.arange(width)[:, None]
        in_runs = ((time >= start) & (time < start + length)).any(1)
        share, singles = jnp.split(seeds.uniform(batch.seeds, width * channels + 1), [1], 1)
        return in_runs | (singles < SINGLES * share).reshape(shape)

    def __call__(self, model: Masked, batch: Batch, pooled: object = None) -> tuple[Array, Aux]:
        x = batch.x.reshape(len(batch.x), -1, len(self.added))
        x += self.added * seeds.normal(seeds.derive(batch.seeds, 0), x[0].size).reshape(x.shape)
        hidden = self._hidden(batch, x.shape, model.width / 2)
        guess, scored = model(jnp.where(hidden, jnp.nan, x)), hidden & ~jnp.isnan(x)
        squares, still = (guess.mean - jnp.nan_to_num(x)) ** 2, jax.lax.stop_gradient

        def surprise(squares: Array, variance: Array) -> Array:
            return FAR * jnp.log(1 + squares / (FAR * variance))

        def mean(values: Array) -> Array:
            return batch.mean((values * scored).mean((1, 2)))

        relative = guess.variance / guess.unit**2
        error = still(relative) ** (1 - BALANCE) * surprise(squares, still(guess.variance))
        spread = surprise(still(squares), guess.variance) + jnp.log(relative)
        terms = {"squared": mean(error), "spread": SPREAD_WEIGHT * mean(spread)}
        return terms["squared"] + terms["spread"], Aux(terms)

    def scales(self, model: Masked, batch: Batch) -> Scales:
        model(batch.x.reshape(len(batch.x), -1, len(self.added)))
        return Scales(1.0)

    def for_validation(self) -> Self:
        return self

    def beats_a_constant(self, model: Masked, batch: Batch) -> Array:
        """Where nothing can be foreseen, a line or a constant is the right fill."""
        return jnp.asarray(True)
