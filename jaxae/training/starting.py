"""From a model, a loss, a solver and a sample of the data to the first state of a run."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae.core import models
from jaxae.core.batch import Loss, Scales, TrainingLoss
from jaxae.core.objective import Objective
from jaxae.core.own_loss import OwnLoss
from jaxae.core.pytrees import float_type
from jaxae.core.seeds import seed_of
from jaxae.data import settings, sources
from jaxae.data.arrays import Data, owned
from jaxae.data.compilation import marked, set_up, tracing
from jaxae.data.examples import Examples
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.data.tables import Table
from jaxae.solvers.adam import Adam
from jaxae.solvers.dictionaries import suited
from jaxae.solvers.optax import Optimizer, as_solver
from jaxae.solvers.protocol import Metrics, Plan, Solver, Survey
from jaxae.training import fingerprints, objectives, surveys
from jaxae.training.step import Context, State

JUDGED_ROWS = 512


class Task(NamedTuple):
    """What one run is to do, all of it checked."""

    seed: Array
    model: object
    objective: TrainingLoss
    solver: Solver
    source: Source
    validation: Source | None = None
    unlabelled: Source | None = None
    gaps: bool = False

    def weights(self) -> int:
        """How many are multiplied by each row; a tied matrix counts twice."""
        layers = models.layers_in(self.model)
        sizes = [np.size((layers[i - 1] if d.w is None else d).w) for i, d in enumerate(layers)]
        return sum(sizes) or sum(map(jnp.size, jax.tree.leaves(self.model)))

    def with_unlabelled(self, rows: Rows | None) -> "Task":
        if rows is None:
            return self
        if self.solver.plan(1, 1).batch_size is None:
            raise ValueError("unlabelled rows need a minibatch solver, such as Adam")
        features = self.source.head.features
        others = sources.opened(rows, features=features, gaps=self.gaps, name="unlabelled")
        others, loss = others.then(lambda table: table.with_target(None)), self.objective
        loss = loss.replace(pairs=True) if isinstance(loss, OwnLoss) else loss
        return self._replace(objective=loss, unlabelled=others)

    def sources(self) -> list[Source]:
        return [source for source in (self.source, self.unlabelled) if source is not None]

    def plan(self, rows: int | None = None) -> Plan:
        counts = [source.rows for source in self.sources()]
        most = None if None in counts else max(filter(None, counts))
        return suited(self.solver, self.model).plan(rows or most, self.weights())


class Start(NamedTuple):
    state: State[object]
    judged: Examples  # the rows that will show whether anything was learnt
    baseline: Array
    metrics: Metrics  # zeros


def start(task: Task, plan: Plan, rows: int | None) -> Start:
    head, model = task.source.head, owned(task.model)
    if task.gaps:
        sample, fill = head.sample_with_gaps(plan.sample_rows)
    else:
        sample, fill = head.sample(plan.sample_rows), None
    if task.unlabelled is not None:
        sample = sample.replace(unlabelled=task.unlabelled.head.sample(plan.sample_rows))
    checks = head.value_range, task.objective, settings.scheduled(task.objective, plan.steps)
    model = marked(
        _with_fill(model, fill), checks, task.validation and task.validation.head.value_range
    )
    numbers = head.value_range, float(rows or math.inf), head.mean_weight()
    context = Context(owned(task.objective), task.seed, *numbers, plan.hold, plan.precision)  # type: ignore[arg-type]
    solver = suited(task.solver, task.model).unscheduled()
    context = with_code(context, model, head, solver, task.unlabelled)
    state, baseline, metrics = _start(model, solver, context, sample, plan.steps)
    return Start(state, jax.tree.map(_judged_rows, sample), baseline, metrics)


def _judged_rows(column: Data) -> Data:
    return column[:JUDGED_ROWS] if np.ndim(column) else column


def with_code(
    context: Context,
    model: object,
    data: Table,
    solver: Solver | None = None,
    unlabelled: Source | None = None,
) -> Context:
    """Notes what the user's functions now compute.

    JAX traces a function once, and would miss a change to a global or an attribute that it reads.
    Checkpoints compare the same checksum.
    """
    if not fingerprints.has_own_code(model, context.objective, solver) or tracing(
        context, model, data, solver, unlabelled
    ):
        return context
    rows = data.sample(8).replace(unlabelled=unlabelled and unlabelled.head.sample(8))
    code = fingerprints.program(_exercise, context, model, rows, solver, np.int32(0))
    if data.examples.weight is not None and not _reads("weight", context, model, rows):
        raise ValueError(
            "sample_weight would be ignored, for this loss never reads batch.weight; average with "
            "batch.mean, or return one value a row"
        )
    if unlabelled is not None and not _reads("unlabelled", context, model, rows):
        raise ValueError("unlabelled would be ignored, for this loss never reads batch.unlabelled")
    return context.replace(code=code)


def _exercise(
    context: Context, model: object, rows: Examples, solver: Solver | None, step: Array
) -> object:
    """Runs every function that a user may have supplied."""
    batch = context.batch(rows, model, step)

    def function(model: object) -> tuple[Array, Metrics]:
        return surveys.measured(context.objective, model, batch)

    if solver is None:
        return function(model)
    value, metrics = function(model)
    survey = Survey({}, batch.target, Scales(1.0), step, metrics, lambda: value > 0)
    return solver.update(solver.init(model, survey), function)


def _reads(field: str, context: Context, model: object, rows: Examples) -> bool:
    """Whether the loss makes any use of that field of its batch."""
    batch = context.batch(rows, model, 0)
    traced = jax.make_jaxpr(lambda v: context.objective(model, batch.replace(**{field: v}))[0])
    program = traced(getattr(batch, field)).jaxpr
    used = {id(operand) for equation in program.eqns for operand in equation.invars}
    return any(id(given) in used for given in program.invars)


def _with_fill[T](model: T, fill: Data | None) -> T:
    """The fill belongs to the bottom layer, and to a model that was last trained with gaps."""

    def filled(part: object, fill: Data | None) -> object:
        return part.with_fill(fill) if hasattr(part, "with_fill") else part

    bottom, *upper = parts = models.as_stack(model)
    if parts[0] is model:
        return filled(model, fill)  # type: ignore[return-value]
    return type(model)([filled(bottom, fill), *(filled(part, None) for part in upper)])  # type: ignore[call-arg]


@set_up()
@jax.default_matmul_precision("highest")
def _start(
    model: object, solver: Solver, context: Context, sample: Examples, steps: int | Array
) -> tuple[State[object], Array, Metrics]:
    dtype = float_type(model)

    def firm(leaf: Array) -> Array:
        """Python's numbers have a weak type, which would change at the first step."""
        is_weak_float = jax.typeof(leaf).weak_type and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype if is_weak_float else leaf.dtype)

    model, solver, context, steps = jax.tree.map(firm, (model, solver, context, steps))
    batch = context.batch(sample, model, steps - 1)
    if prepared := getattr(context.objective, "prepared", None):
        context = context.replace(objective=prepared(model, batch))
    survey = surveys.survey(context.objective, model, batch, steps)
    variables = solver.init(model, survey)
    variables = jax.tree.map(lambda leaf: firm(jnp.asarray(leaf)), variables)
    zero = jnp.int32(0)
    form = sample.x.shape[1], sample.target is not None, sample.unlabelled is not None
    means = survey.metrics if getattr(context.objective, "finished", None) else None
    state = State[object](variables, solver, context, zero, zero, means, *form)
    return state, jnp.asarray(survey.scales.baseline, dtype), survey.metrics


def init_state[T](
    key: Array,
    model: T,
    sample: Rows,
    objective: Loss[T] | Objective = Objective(),
    solver: Solver | Optimizer = Adam(),
    *,
    target: Rows | None = None,
    unlabelled: Rows | None = None,
    sample_weight: Rows | None = None,
    rows: int | None = None,
) -> State[T]:
    """The first state for a loop of your own over `step`, as `fit` would start it.

    `sample` is the data, or a thousand or so typical rows of it; the solver takes its coordinates
    from them. In that case say how many `rows` there are in all: it sets the length of a run in
    epochs, and the KL term's correction for a minibatch. Give the length of your loop as
    `Adam(steps=...)`, since the rate falls to nearly zero over those steps. With a sample of
    `unlabelled` rows, each step takes some too.
    """
    seed, solver = seed_of(settings.key(key)), as_solver(solver)
    loss, needs = objectives.for_model(objective, model)
    objectives.require_use_of(unlabelled, loss)
    source = needs.opened(sample, target, sample_weight)
    task = Task(seed, model, loss, solver, source, gaps=needs.gaps).with_unlabelled(unlabelled)
    rows = None if rows is None else settings.count("rows", rows)
    return start(task, task.plan(rows), rows or source.rows).state  # type: ignore[return-value]
