"""`fit_dictionary`: a start and a loss for the one training loop."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxae.core import activations, atoms, names
from jaxae.core.activations import JumpReLU
from jaxae.core.models import Autoencoder
from jaxae.core.objective import Objective
from jaxae.core.seeds import derive, seed_of
from jaxae.data import settings
from jaxae.data.arrays import Data
from jaxae.data.compilation import required, set_up
from jaxae.data.sources import Rows
from jaxae.data.tables import Table
from jaxae.methods.dictionaries.layers import SideBySide
from jaxae.methods.dictionaries.losses import GATES, Thresholded
from jaxae.solvers.adam import Adam
from jaxae.solvers.optax import as_solver
from jaxae.training.history import Callback, History
from jaxae.training.initialisation import dictionary_rows
from jaxae.training.objectives import Needs, Output, Validation
from jaxae.training.run import Options, train
from jaxae.training.starting import Task
from jaxae.training.trainers import AnySolver, Devices, Folder

LARGEST = 1e15


def fit_dictionary(
    key: Array,
    x: Rows,
    latents: int,
    *,
    k: int,
    kind: str = names.TOP_K,
    solver: AnySolver = Adam(),
    target: Rows | None = None,
    layers: int | None = None,
    sample_weight: Rows | None = None,
    validation: Validation | None = None,
    patience: int = 10,
    callback: Callback | None = None,
    mesh: Devices = None,
    checkpoint: Folder | None = None,
    progress: bool | None = None,
) -> tuple[Autoencoder, History]:
    """A sparse dictionary of `latents` unit directions, of which a row uses `k`.

    `x` is [..., features] in units from 1e-15 to 1e15: an array, a memmap, or a stream. Give a
    generator the length of the run, as `Adam(steps=..., batch_size=...)`. With a `target`, or a
    stream of `(x, target)`, the result is a transcoder. Mask padding with a `sample_weight` of 0.
    A few huge rows count as usual ones. The other keywords are those of `fit`.

    | `kind` | A row has | The encoder's activation |
    |---|---|---|
    | `"top-k"` | at most `k` latents on | `"top-k"` |
    | `"batch-top-k"` | `k` on average | `JumpReLU`, with one threshold |
    | `"matryoshka"` | the same; the first 1/16 and 1/4 also work alone | the same |
    | `"jump-relu"` | `k` on average, under an L0 penalty | `JumpReLU`, learnt for each latent |
    | `"l1"` | `k` on average, under an L1 penalty | `"relu"` |

    With `layers=n`, `x` and any target are [..., n, features], so that one pass of a network
    feeds them all. The model then has a leading axis, and `model[i]` is layer i's dictionary.
    """
    seed, solver = seed_of(settings.key(key)), as_solver(solver)
    names.choice("kind", kind, (names.TOP_K, *GATES))
    if settings.count("k", k) > settings.count("latents", latents):
        raise ValueError(f"k is {k} but there are only {latents} latents; lower k")
    if solver.plan(1, 1).batch_size is None:
        raise ValueError("a dictionary trains on minibatches; use Adam() or an optax optimizer")
    needs = Needs(axes=() if layers is None else (settings.count("layers", layers),))
    source = needs.opened(x, target, sample_weight)
    given = source.head.examples.target
    if given is not None and given.ndim != 2:
        raise ValueError(
            "a transcoder's target must be a row of numbers for each row of x. If a stream gives "
            "x with labels or tokens, drop them: (x for x, _ in stream)"
        )
    features = source.head.features
    output = Output(activations.LINEAR, features if given is None else given.shape[1])
    needs = needs._replace(features=features, output=output)
    source, held_out = needs.opened(source), needs.validation(validation, like=source)
    source = source.repeatable() if solver.counts_epochs else source

    source = source.then(_within_reach)
    size, count = dictionary_rows(latents), layers or 1
    sample = source.leading(size).sample(size)
    model = {}
    for i in range(count):
        columns = sample.map(lambda a, i=i: a.reshape(size, count, -1)[:, i])  # type: ignore[misc]
        model[i] = _start(
            derive(seed, 1 + i), columns.x, columns.target, int(latents), int(k), kind
        )
    plain = Objective(weight_decay=None)  # type: ignore[arg-type]
    loss = plain if kind == names.TOP_K else Thresholded(plain, kind, int(k))
    start, objective = (model[0], loss) if layers is None else (model, SideBySide((loss,) * count))
    task = Task(derive(seed, 0), start, names.loss(objective), solver, source, held_out)
    options = Options("dictionary", patience, callback, mesh, checkpoint, progress)
    return train(task, options._replace(model_from_data=True))  # type: ignore[return-value]


def _within_reach(table: Table) -> Table:
    low, high = table.value_range
    size = jnp.maximum(-low, high) if isinstance(low, jax.Array) else max(-low, high)
    value_range = required(
        (size <= LARGEST) & ((size >= 1 / LARGEST) | (size == 0)),
        table.value_range,
        lambda: f"x reaches {size:.3g}, but its squares must fit float32; scale it nearer to 1",
    )
    return table.replace(value_range=value_range)


@set_up(3, 4, 5)
@jax.default_matmul_precision("highest")
def _start(
    seed: Array, x: Data, target: Data | None, latents: int, k: int, kind: str
) -> Autoencoder:
    x = jnp.asarray(x)
    target = None if target is None else jnp.asarray(target, x.dtype)
    model = atoms.dictionary(seed, x, target, latents, k, soft=kind == "l1")
    if kind == names.TOP_K:
        return model
    unit = JumpReLU(jnp.zeros_like(model.encoder.b))
    return model.replace(encoder=model.encoder.replace(activation=unit, k=None))
