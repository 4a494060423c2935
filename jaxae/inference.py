"""Running and measuring a model. Each function takes one row or many, and works under `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxae import checks, models, objectives, rows
from jaxae.batches import Batch, Table
from jaxae.compilation import tracing
from jaxae.models import Classifier, Model
from jaxae.noise import corrupted, derive, seed_of
from jaxae.objectives import Objective


def run(fn: Callable, model: Any, x: Any, width: int, gaps: bool = False, chunk: int = 0) -> Any:
    """`fn(model, x)` on a user's row or rows of `width` features, checked and in chunks."""
    array = checks.array(x)
    if array.ndim == 1 and len(array):
        return jax.tree.map(lambda out: out[0], run(fn, model, array[None], width, gaps, chunk))
    array = checks.table(array, width)
    if not checks.is_tracer(array):
        rows.require_finite(array, gaps, getattr(x, "columns", None))
    return rows.map_rows(fn, model, array, chunk)


def _run_upwards(fn: Callable, model: Any, x: Any, classifier: bool | None = None) -> Any:
    layers = checks.model(model, classifier=classifier)
    return run(fn, model, x, (layers[0] if layers else model.head).w.shape[0])


def _encode(model: Any, x: Array) -> Array:
    return models.forward(models.encoders(model), x)


def _codes(model: Any, x: Array) -> tuple[Array, ...]:
    return models.activations(models.encoders(model), x)


def _decode(model: Model, h: Array) -> Array:
    return models.forward(models.decoders(model), h)


def output(model: Any, x: Array) -> Array:
    return models.forward(models.unrolled(model), x)


def _predict(model: Classifier, x: Array) -> Array:
    scores = output(model, x)
    return jnp.where(jnp.isnan(scores).any(-1), -1, scores.argmax(-1))


def encode(model: Model | Classifier, x: Any) -> Array:
    """The top layer's codes, `h = s(x W + b)` through each encoder: [rows, hidden]."""
    return _run_upwards(_encode, model, x)


def codes(model: Model | Classifier, x: Any) -> tuple[Array, ...]:
    """The codes of every layer, from the bottom up."""
    return _run_upwards(_codes, model, x)


def decode(model: Model, h: Any) -> Array:
    """Rows from the top layer's codes, `z = s′(h W′ + b′)` through each decoder."""
    top = checks.model(model)[-1]
    return run(_decode, model, h, len(top.b))


def reconstruct(model: Model, x: Any) -> Array:
    """`decode(encode(x))`. For a model trained with corruption, this removes noise."""
    return _run_upwards(output, model, x, classifier=False)


def logits(classifier: Classifier, x: Any) -> Array:
    """Class scores, [rows, classes]; `jax.nn.softmax` makes them probabilities."""
    return _run_upwards(output, classifier, x, classifier=True)


def predict(classifier: Classifier, x: Any) -> Array:
    """The most likely class of each row; −1 where the scores are NaN, as for a diverged model."""
    return _run_upwards(_predict, classifier, x, classifier=True)


_corrupted = jax.jit(
    lambda seed, x, level, kind, ends: corrupted(
        derive(seed, jnp.arange(len(x))), rows.floats(x), level, kind, ends
    )[0],
    static_argnums=3,
)


def corrupt(key: Array, x: Any, level: Any, noise: str = "mask") -> Array:
    """A noisy copy of `x`, of any shape.

    With probability `level`, `"mask"` sets an entry to zero, `"salt_pepper"` to the lowest or
    highest value in `x`, and `"missing"` to NaN. `"gaussian"` adds noise of deviation `level`.
    """
    level, array = checks.number("corruption", level), checks.array(x)
    checks.corruption(level, noise)
    flat = array.reshape(-1, array.shape[-1]) if array.size and array.ndim else array
    flat, ends = rows.checked(flat, gaps=noise == "missing")
    seed = seed_of(checks.key(key))
    if rows.on_accelerator(flat) or tracing(seed, flat, level):
        return _corrupted(seed, rows.owned(rows.floats(flat)), level, noise, ends).reshape(
            array.shape
        )
    whole = rows.padded(np.asarray(flat), rows.power_of_two(len(flat)))
    result = np.asarray(_corrupted(seed, whole, level, noise, ends))[: len(flat)]
    return jax.device_put(result.reshape(array.shape))


def autoencoder_inputs(model: Model, x: Any, objective: Objective) -> tuple[Any, Objective, Any]:
    """The data, the objective and the data's range, checked against the model."""
    encoders, units = checks.model(model), models.stored(model)[-1].activation
    objective = objectives.checked(objective, [layer.activation for layer in encoders], units)
    x, ends = rows.checked(x, len(encoders[0].w), gaps=objective.noise == "missing")
    checks.output_range(ends, units)
    return x, objective, ends


def _activity(args: Any, batch: Batch) -> list[Array]:
    model, objective, ends = args
    return objectives.terms(model, objective, ends, batch)[1]


def _terms(args: Any, batch: Batch) -> dict[str, Array]:
    model, objective, ends, activity = args
    return objectives.terms(model, objective, ends, batch, activity)[0]


def loss_terms(
    key: Array, model: Model, x: Any, objective: Objective = Objective()
) -> dict[str, Array]:
    """Each weighted term of `loss`, by name, over all rows of `x`."""
    x, objective, ends = autoencoder_inputs(model, x, objective)
    seed, args = seed_of(checks.key(key)), (rows.owned(model), objective, ends)
    table = Table((x,), models.widest(model), tracing(seed, x, args), None)
    biases = [encoder.b for encoder in models.encoders(model)]
    scalars = dict.fromkeys(objectives.TERMS, np.zeros((), biases[0].dtype))
    with jax.default_matmul_precision("highest"):
        activity = table.mean(_activity, args, seed, like=biases)
        return table.mean(_terms, (*args, activity), seed, like=scalars)


def loss(key: Array, model: Model, x: Any, objective: Objective = Objective()) -> Array:
    """The objective over all rows of `x`, under the noise of `corrupt(key, x, ...)`."""
    return jnp.asarray(sum(loss_terms(key, model, x, objective).values()))
