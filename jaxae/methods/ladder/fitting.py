"""`fit_ladder`: its checks, its start, and the settings that come from the data."""

import itertools
from collections.abc import Sequence
from typing import Unpack, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import names, seeds
from jaxae.core.models import Classifier, Dense
from jaxae.core.pytrees import Scalar
from jaxae.data import arrays, provenance, settings, sources, tables
from jaxae.data.arrays import Data
from jaxae.data.compilation import set_up
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.data.tables import Table
from jaxae.inference import predict
from jaxae.methods.ladder import defaults
from jaxae.methods.ladder.neighbours import ratio_cut
from jaxae.methods.ladder.network import Curve, Ladder, LadderLoss, Lateral
from jaxae.methods.ladder.scaling import scaling_of
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged, overridden
from jaxae.solvers.optax import as_solver
from jaxae.training import objectives
from jaxae.training.history import History, Report
from jaxae.training.pilots import best_key
from jaxae.training.trainers import AnySolver, Keywords, fit

SAMPLE_ROWS, KNOWN_ROWS = 4096, 512
FEW = 0.25  # of the unlabelled rows: so few labelled ones add little to them


def fit_ladder(
    key: Array,
    x: Rows,
    y: Rows | None = None,
    unlabelled: Rows | None = None,
    solver: AnySolver = Adam(),
    *,
    hidden: int | Sequence[int] | None = None,
    corruption: Scalar | None = None,
    denoising: Scalar | None = None,
    consistency: Scalar | None = None,
    num_classes: int | None = None,
    **keywords: Unpack[Keywords],
) -> tuple[Classifier, History]:
    """A classifier from a few labels and many `unlabelled` rows, by a ladder network.

    Every layer learns to denoise itself while the classifier trains. The rows may be in any units,
    and `unlabelled` may include those of `x`. The result is an ordinary `Classifier`, whose
    prediction for a row depends on no other row. The `keywords` are those of every trainer.

    - `hidden`: by default three ReLU layers. The first is four times as wide as a row, within 128
      to 1,000, and the others each half the one below.
    - `solver`: any minibatch solver. `Adam` runs as `Averaged`, by default for a step of 256 rows
      for every two rows that there are, within 1,000 to 30,000.
    - `corruption`: the deviation of the input noise, relative to the rows' typical principal axis.
    - `denoising`, `consistency`: the weights of those terms, beside the labels' cross-entropy.
      These three are by default 0.38, 10 and 1.5 with few labels, and lower with many. Where
      the labelled classes overlap, the noise is up to twice that, and consistency fades to 0.
    """
    key = settings.key(key)
    for name in keywords:
        names.choice("keyword", name, Keywords.__annotations__)
    labelled = sources.opened(x, y, keywords.pop("sample_weight", None), target_name="y")
    features, classes = labelled.head.features, objectives.labels_of(labelled.head, num_classes)[1]
    needs = objectives.Needs(features, classes=classes, supervised=True)
    keywords["validation"] = needs.validation(keywords.get("validation"))
    labelled = rows = needs.opened(labelled).repeatable()
    labels_a_class = (labelled.rows or np.inf) / classes
    solver = _minibatch(solver, defaults.weights(labels_a_class)["decay"])
    if unlabelled is not None:
        rows = sources.opened(unlabelled, features=features, name="unlabelled")
        rows = _with_labelled(rows.repeatable() if solver.counts_epochs else rows, labelled)
    sizes = defaults.hidden(features) if hidden is None else settings.sizes(hidden)
    widths = features, *sizes, classes
    if solver.epochs is None and solver.steps is None:
        size = sum(a * b for a, b in itertools.pairwise(widths))
        solver = solver.replace(steps=defaults.steps(rows.rows, size))

    sample, known = rows.head.sample(SAMPLE_ROWS).x, labelled.head.sample(SAMPLE_ROWS)
    few, labels = known.x[:KNOWN_ROWS], cast(Data, known.target)
    # A column may vary only in a rare class, so some labelled rows join the sample.
    scaling = scaling_of(arrays.namespace(sample, few).concatenate([sample, few]))
    usual = defaults.weights(labels_a_class, defaults.overlap(scaling(few), labels[:KNOWN_ROWS]))  # type: ignore[arg-type]
    given = {"corruption": corruption, "denoising": denoising, "consistency": consistency}
    weights = {n: settings.number(n, usual[n] if v is None else v) for n, v in given.items()}
    prior = (labels[:, None] == np.arange(classes)).mean(0, dtype=sample.dtype)
    steps = solver.plan(rows.rows, 1).steps
    loss = LadderLoss(prior, scaling, sample, steps, **weights)  # type: ignore[arg-type]
    others = None if unlabelled is None else rows

    def trained(key: Array, **keywords: Unpack[Keywords]) -> tuple[Classifier, History]:
        start = _start(seeds.derive(seeds.seed_of(key), 0), prior, widths)
        model, history = fit(key, start, labelled, loss, solver, unlabelled=others, **keywords)
        return cast(Classifier, model), history

    def early_cut(key: Array) -> float:
        mesh, progress = keywords.get("mesh"), keywords.get("progress")
        pilot, _ = trained(key, callback=_has_settled, mesh=mesh, progress=progress)
        return ratio_cut(np.asarray(scaling(sample)), np.asarray(predict(pilot, sample)), classes)  # type: ignore[arg-type]

    repeats = isinstance(labelled, Table) and isinstance(others, Table)
    if repeats and defaults.needs_pilots(labels_a_class, steps):
        key = best_key(key, early_cut, (labelled, others, loss, solver), keywords.get("checkpoint"))
    model, history = trained(key, **keywords)
    provenance.record(None, model, labelled.head)
    provenance.record(model, model, rows.head)
    return model, history


def _has_settled(report: Report) -> bool:
    return report.step >= defaults.PILOT_STEPS


def _with_labelled(rows: Source, labelled: Source) -> Source:
    """The rows to denoise. Joining two tables copies them, but then neither is much the larger."""
    if not (isinstance(rows, Table) and isinstance(labelled, Table)):
        return rows
    if labelled.rows < FEW * rows.rows:
        return rows
    provenance.same_kind(labelled, rows, "unlabelled")
    (x, weight), others = (labelled.examples.x, labelled.examples.weight), rows.examples.x
    xp = arrays.namespace(x, weight, others)
    weight = None if weight is None else xp.concatenate([weight, np.ones(len(others))])
    joined = tables.checked(xp.concatenate([x, others]), None, weight)
    return joined.replace(names=labelled.names or rows.names)


def _minibatch(given: AnySolver, decay: Scalar) -> Adam:
    if type(given) is Adam:
        given = overridden(Averaged(learning_rate=defaults.RATE, decay=decay), given)
    if not isinstance(solver := as_solver(given), Adam):
        raise ValueError("a ladder normalises each minibatch; use Adam or an optax optimizer")
    return solver.replace(batch_size=solver.batch_size or defaults.BATCH_SIZE)


@set_up(2)
def _start(seed: Array, prior: Data, widths: tuple[int, ...]) -> Ladder:
    def matrix(draw: int, inputs: int, outputs: int) -> Array:
        rows = seeds.derive(seeds.derive(seed, draw), jnp.arange(inputs))
        return ((seeds.uniform(rows, outputs) - 0.5) * (12 / inputs) ** 0.5).astype(prior.dtype)

    def flat(width: int) -> Curve:
        zero = jnp.zeros(width, prior.dtype)
        return Curve(zero, zero + 1, zero, zero, zero)

    pairs = list(enumerate(itertools.pairwise(widths)))
    *encoders, head = (
        Dense(matrix(2 * i, a, b), jnp.zeros(b, prior.dtype), "relu") for i, (a, b) in pairs
    )
    return Ladder(
        (*encoders, head.replace(activation="linear")),
        jnp.ones_like(prior),
        tuple(Dense(matrix(2 * i + 1, b, a), None, "linear") for i, (a, b) in pairs),  # type: ignore[arg-type]
        tuple(Lateral(flat(width), flat(width)) for width in widths),
    )
