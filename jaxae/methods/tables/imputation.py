"""Training several `Imputer`s on a table's cells, and filling gaps with them."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import seeds
from jaxae.data import arrays, chunks, tables
from jaxae.data.chunks import STEADY
from jaxae.data.columns import Columns
from jaxae.methods.tables import censoring, linear, runs
from jaxae.methods.tables.factors import Factors, fit_factors
from jaxae.methods.tables.imputer import Guess, Imputer, Masking, log_bump
from jaxae.methods.tables.knots import Knots, fit_knots
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged
from jaxae.training.ensembles import TOGETHER
from jaxae.training.history import History
from jaxae.training.initialisation import drawn_layer
from jaxae.training.starting import Task

MOST_BINS, ALL_BINS, BLOCKS = 16, 2048, 2
HELD_OUT, HELD_OUT_ROWS = 0.04, 4096  # that share of the cells, in up to so many rows
FEWEST_CELLS = 10  # a column with fewer spares none
BATCH_SIZE, RATE, DECAY = 256, 0.008, 0.1
TURNS = 8
LARGE_ROWS, LARGE_BATCH = 2**15, 1024  # from so many, one member with no dropout does best
ENOUGH_STEPS, MOST_MEMBERS = 1400, 6  # members that stop early leave time for more
PROBES, PROBED_CELLS = 16, 2**16  # passes over so many cells, each with other columns hidden


def known_cells(columns: Columns, cells: np.ndarray) -> np.ndarray:
    """With gaps for wild values and unseen categories too, since they tell the model nothing."""
    return np.where((cells < 0) & ~columns.is_number, np.nan, columns.tamed(cells))


def _start(
    rng: np.random.Generator, knots: Knots, precision: np.ndarray | Factors | None, hidden: int
) -> Imputer:
    """It begins with each column's own distribution, and the linear fill."""
    columns, width = len(knots.is_number), len(knots.at)
    layer = functools.partial(drawn_layer, rng)
    blocks = [(layer(hidden, hidden, 1, "silu"), layer(hidden, hidden, 0.7)) for _ in range(BLOCKS)]
    gained = np.zeros(columns) if precision is None else precision.diagonal().clip(1) - 1
    b = np.log(np.r_[knots.usual + 1e-3, np.ones(columns), gained + 0.1], dtype="f")
    last = layer(hidden, len(b), 0.01).replace(b=b)
    return Imputer(layer(width + 2 * columns, hidden, 2), tuple(blocks), last, knots, precision)  # type: ignore[arg-type]


def _split(
    rng: np.random.Generator, cells: np.ndarray, weight: np.ndarray | None
) -> tuple[tables.Table, tables.Table | None]:
    """The rows less some cells, and the task of guessing those."""
    rows, training = rng.permutation(len(cells))[:HELD_OUT_ROWS], cells.copy()
    held = rng.random((len(rows), cells.shape[1])) < HELD_OUT
    held &= ~np.isnan(cells[rows]) & ((~np.isnan(cells)).sum(0) >= FEWEST_CELLS)
    training[rows] = np.where(held, np.nan, cells[rows])
    copies = np.arange(len(cells) * -(-BATCH_SIZE // len(cells))) % len(cells)  # each masked anew

    def table(chosen: np.ndarray, target: np.ndarray | None) -> tables.Table:
        weights = None if weight is None else weight[chosen]
        return tables.checked(training[chosen], target, weights, gaps=True)

    rows, target = rows[held.any(1)], np.where(held, cells[rows], np.nan)[held.any(1)]
    return table(copies, None), table(rows, target) if len(rows) else None


def fit_imputer(
    rng: np.random.Generator,
    columns: Columns,
    cells: np.ndarray,
    weight: np.ndarray | None,
    hidden: int,
    members: int | None,
    solver: Adam,
) -> Imputer:
    """Members on a leading axis, from `known_cells`. Each stops early by cells of its own."""
    knots = fit_knots(columns, cells, max(1, min(MOST_BINS, ALL_BINS // cells.shape[1])), weight)
    numbers = np.where(columns.is_number, runs.sample(cells, weight), 0)
    is_wide = cells.shape[1] > linear.MOST_COLUMNS
    precision = fit_factors(rng, numbers) if is_wide else linear.fit_precision(numbers)
    is_large = len(cells) >= LARGE_ROWS
    usual = Averaged(None, LARGE_BATCH if is_large else BATCH_SIZE, RATE, decay=DECAY)
    solver = runs.planned(solver, len(cells), usual)
    loss = Masking(dropout=0.0) if is_large else Masking()

    def trained(count: int) -> list[tuple[object, History]]:
        starts = (_start(rng, knots, precision, hidden) for _ in range(count))
        tasks = [
            Task(runs.seed_from(rng), start, loss, solver, *_split(rng, cells, weight))
            for start in starts
        ]
        return runs.trained(tasks, "imputer")

    done = trained(members or (1 if is_large else TOGETHER))
    while not (members or is_large or is_wide) and len(done) < MOST_MEMBERS:
        if sum(int(history.steps) for _, history in done) >= ENOUGH_STEPS:
            break
        done += trained(TOGETHER)
    ensemble = cast(Imputer, arrays.stacked([model for model, _ in done]))
    tilts = _tilts(rng, ensemble, knots, cells)
    return ensemble.replace(tilts=jax.device_put(np.tile(tilts, (len(done), 1))))


def _tilts(
    rng: np.random.Generator, members: Imputer, knots: Knots, cells: np.ndarray
) -> np.ndarray:
    width = cells.shape[1]
    if not 1 < width <= linear.MOST_COLUMNS:
        return np.zeros(width, "f")
    cells = cells[rng.permutation(len(cells))[: PROBED_CELLS // min(width, PROBES)]]
    expected, groups = np.zeros_like(cells), np.arange(width) % PROBES
    for group in np.unique(groups[np.isnan(cells).any(0) & knots.is_number]):
        found = chunks.map_rows(_ranks, members, np.where(groups == group, np.nan, cells), STEADY)
        expected[:, groups == group] = np.asarray(found)[:, groups == group]
    return censoring.tilts(knots, cells, expected)


def _pooled(members: Imputer, cells: Array) -> tuple[Knots, Array, Guess]:
    """The knots, and for missing cells the members' mean shares and the mean of their guesses."""
    guesses = jax.lax.map(lambda member: member(cells), members)
    knots = jax.tree.map(lambda leaf: leaf[0], members.knots)
    shares, guess = jnp.exp(guesses.log_shares).mean(0), jax.tree.map(lambda a: a.mean(0), guesses)
    if members.tilts is None:
        return knots, shares, guess
    shares *= jnp.exp(members.tilts[0, knots.owner] * knots.rank)[:, None]
    shares /= knots.spread(knots.totals(shares))
    binned = knots.totals(shares * knots.at[:, None])
    return knots, shares, guess._replace(binned=binned, direct=guess.direct + binned - guess.binned)


def _ranks(members: Imputer, cells: Array) -> Array:
    knots, shares, _ = _pooled(members, cells)
    return knots.totals(shares * knots.rank[:, None]).T


def _best(members: Imputer, cells: Array) -> Array:
    knots, shares, guess = _pooled(members, cells)
    mean = (guess.binned + guess.direct) / 2
    return jnp.where(knots.is_number, mean.T, knots.at[knots.highest(shares).T])


def best_fills(members: Imputer, cells: np.ndarray) -> np.ndarray:
    """For each cell, a number's mean or a category's mode."""
    return np.asarray(chunks.map_rows(_best, members, cells, STEADY))


def _drawn(members: Imputer, x: Array) -> Array:
    """`x` is a row's cells, then a whole number that seeds its draw."""
    (knots, shares, guess), seed = _pooled(members, x[:, :-1]), x[:, -1].astype(jnp.uint32)
    waits = -jnp.log(seeds.uniform(seeds.derive(seed, 0), len(knots.at)))
    examples = knots.examples[knots.highest(shares / waits.T).T]  # [rows, columns, 16]
    narrowness, direct = guess.narrowness.T[..., None], guess.direct.T[..., None]
    chances = jnp.exp(log_bump(narrowness, examples - direct))
    waits = -jnp.log(seeds.uniform(seeds.derive(seed, 1), examples[0].size)).reshape(chances.shape)
    return jnp.take_along_axis(examples, (chances / waits).argmax(2, keepdims=True), 2)[..., 0]


def drawn_fills(rng: np.random.Generator, members: Imputer, cells: np.ndarray) -> np.ndarray:
    """A row's gaps are drawn in turns, each given those before, so that they agree."""
    turns = np.where(np.isnan(cells), rng.random(cells.shape), 1).argsort(1).argsort(1) % TURNS
    cells = cells.copy()
    for turn in range(TURNS):
        due = np.isnan(cells) & (turns == turn)
        if (rows := due.any(1)).any():
            x = np.c_[cells[rows], rng.integers(2**24, size=rows.sum()).astype("f")]
            cells[due] = np.asarray(chunks.map_rows(_drawn, members, x, STEADY))[due[rows]]
    return cells
