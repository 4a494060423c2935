"""Training several `Imputer`s on a table's cells, and filling gaps with them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import seeds
from jaxae.core.models import Dense
from jaxae.data import arrays, chunks, tables
from jaxae.data.columns import Columns
from jaxae.methods.tables import linear, runs
from jaxae.methods.tables.imputer import Guess, Imputer, Masking, log_bump
from jaxae.methods.tables.knots import Knots, fit_knots
from jaxae.solvers.adam import Adam
from jaxae.training.starting import Task

MOST_BINS, ALL_BINS, BLOCKS = 16, 2048, 2
HELD_OUT, HELD_OUT_ROWS = 0.04, 4096  # that share of the cells, in up to so many rows
FEWEST_CELLS = 10  # a column with fewer spares none
BATCH_SIZE, RATE, DECAY = 256, 0.008, 0.1
TURNS = 8
FILLED_TOGETHER = 256  # one shape, so that a fill never depends on the other rows


def known_cells(columns: Columns, cells: np.ndarray) -> np.ndarray:
    """With gaps for wild values and unseen categories too, since they tell the model nothing."""
    return np.where((cells < 0) & ~columns.is_number, np.nan, columns.tamed(cells))


def _start(
    rng: np.random.Generator, knots: Knots, precision: np.ndarray | None, hidden: int
) -> Imputer:
    """It begins with each column's own distribution, and the linear fill."""
    columns, width = len(knots.is_number), len(knots.at)

    def layer(inputs: int, outputs: int, gain: float, activation: str = "linear") -> Dense:
        w = gain / inputs**0.5 * rng.standard_normal((inputs, outputs), np.float32)
        return Dense(w, np.zeros(outputs, "f"), activation)  # type: ignore[arg-type]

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
    members: int,
    solver: Adam,
) -> Imputer:
    """Members on a leading axis, from `known_cells`. Each stops early by cells of its own."""
    knots = fit_knots(columns, cells, max(1, min(MOST_BINS, ALL_BINS // cells.shape[1])), weight)
    precision = linear.fit_precision(np.where(columns.is_number, runs.sample(cells, weight), 0))
    solver, trained = runs.planned(solver, len(cells), BATCH_SIZE, RATE, DECAY), []
    for _ in range(members):
        start = _start(rng, knots, precision, hidden)
        task = Task(runs.seed_from(rng), start, Masking(), solver, *_split(rng, cells, weight))
        trained.append(runs.trained(task, "imputer")[0])
    return arrays.stacked(trained)  # type: ignore[return-value]


def _pooled(members: Imputer, cells: Array) -> tuple[Knots, Array, Guess]:
    """The knots, the members' mean shares, and the mean of the rest of their guesses."""
    guess = jax.vmap(lambda member: member(cells))(members)
    knots = jax.tree.map(lambda leaf: leaf[0], members.knots)
    return knots, jnp.exp(guess.log_shares).mean(0), jax.tree.map(lambda a: a.mean(0), guess)


def _best(members: Imputer, cells: Array) -> Array:
    knots, shares, guess = _pooled(members, cells)
    mean = (guess.binned + guess.direct) / 2
    return jnp.where(knots.is_number, mean, knots.at[knots.highest(shares)])


def best_fills(members: Imputer, cells: np.ndarray) -> np.ndarray:
    """For each cell, a number's mean or a category's mode."""
    return np.asarray(chunks.map_rows(_best, members, cells, FILLED_TOGETHER))


def _drawn(members: Imputer, x: Array) -> Array:
    """`x` is a row's cells, then a whole number that seeds its draw."""
    (knots, shares, guess), seed = _pooled(members, x[:, :-1]), x[:, -1].astype(jnp.uint32)
    waits = -jnp.log(seeds.uniform(seeds.derive(seed, 0), len(knots.at)))
    examples = knots.examples[knots.highest(shares / waits)]  # [rows, columns, 16]
    chances = jnp.exp(log_bump(guess.narrowness[..., None], examples - guess.direct[..., None]))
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
            cells[due] = np.asarray(chunks.map_rows(_drawn, members, x, FILLED_TOGETHER))[due[rows]]
    return cells
