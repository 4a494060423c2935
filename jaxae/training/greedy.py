"""One layer of greedy pretraining: its checked plan, its start and its run."""

from collections.abc import Callable, Sequence

from flax import struct
from jax import Array

from jaxae.core import models
from jaxae.core.batch import Loss, TrainingLoss
from jaxae.core.models import Autoencoder
from jaxae.core.objective import Objective
from jaxae.core.pytrees import Scalar, static
from jaxae.core.starts import Design
from jaxae.data import networks, provenance, settings
from jaxae.data.arrays import owned
from jaxae.data.protocols import Source
from jaxae.data.sources import Rows
from jaxae.solvers.optax import Optimizer, as_solver
from jaxae.solvers.protocol import Solver
from jaxae.training import initialisation, objectives
from jaxae.training.history import History
from jaxae.training.initialisation import SAMPLE_ROWS, InitOptions
from jaxae.training.objectives import Needs, Output, Validation
from jaxae.training.run import Options, train
from jaxae.training.starting import Task

LayerLoss = Objective | Loss[Autoencoder]


class Layer(struct.PyTreeNode):
    design: Design
    objective: TrainingLoss
    solver: Solver
    sparsity: Scalar  # the mean activation that sigmoid units start at
    gaps: bool = static(False)

    def opened(
        self, x: Rows, weight: Rows | None, validation: Validation | None, name: str = "x"
    ) -> tuple[Source, Source | None]:
        """The first layer's data, without any labels."""
        source = (
            Needs(gaps=self.gaps).opened(x, None, weight, name).then(lambda t: t.with_target(None))
        )
        head = source.head
        held_out = Needs(head.features, self.gaps).validation(validation)
        networks.covers(self.design.units[1], head.value_range, name)
        if self.design.tied:
            networks.suits_a_tie(self.design, head.sample(SAMPLE_ROWS).x, head.value_range)
        return source, held_out and held_out.then(lambda table: table.with_target(None))

    def trained(
        self, seeds: tuple[Array, Array], source: Source, held_out: Source | None, options: Options
    ) -> tuple[Autoencoder, History]:
        needs = Needs(gaps=self.gaps, output=Output(self.design.units[1], source.head.features))
        source, held_out = needs.opened(source), needs.validation(held_out)
        head = source.leading(size := initialisation.sample_rows(self.design))
        x = (head.sample_with_gaps(size)[0] if self.gaps else head.sample(size)).x
        model = initialisation.layer(seeds[0], owned(self.design), x, None, self.sparsity)
        task = Task(seeds[1], model, self.objective, self.solver, source, held_out, gaps=self.gaps)
        return train(task, options._replace(model_from_data=True))  # type: ignore[return-value]


def planned(
    hidden: int | Sequence[int],
    objective: LayerLoss | Sequence[LayerLoss],
    solver: Solver | Optimizer | Sequence[Solver | Optimizer],
    options: InitOptions,
) -> list[Layer]:
    """Every layer's settings, so that a mistake in any is reported before any training."""
    designs = initialisation.designs(hidden, options)
    layers: list[Layer] = []
    solvers = settings.per_layer("solver", solver, len(designs))
    goals = settings.per_layer("objective", objective, len(designs))
    for design, goal, each in zip(designs, goals, solvers, strict=True):
        adapts = bool(layers) and goal is objective
        loss, resting, gaps = objectives.for_design(goal, design, adapts)  # type: ignore[arg-type]
        if (sparsity := options.get("sparsity")) is not None:
            resting = settings.number("sparsity", sparsity)
        layers.append(Layer(design, loss, as_solver(each), resting, gaps))
    return layers


def codes(layer: Autoencoder, x: Array) -> Array:
    return layer.encoder(x if layer.fill is None else models.fill_gaps(layer, x))


def through[T](fn: Callable[[T, Array], Array], model: T, source: Source) -> Source:
    """The source of `fn(model, x)`."""
    provenance.check_names(model, source.head.names)
    return source.then(lambda table: table.mapped(fn, model))
