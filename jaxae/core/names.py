"""The one place where a name, or a plain function, becomes a value."""

from collections.abc import Callable, Collection, Mapping

from jaxae.core import activations, errors, noises
from jaxae.core.activations import Activation, JumpReLU, TopK
from jaxae.core.batch import TrainingLoss
from jaxae.core.errors import EntryError, Error
from jaxae.core.noises import Noise, RowNoise
from jaxae.core.own_loss import OwnLoss
from jaxae.core.pytrees import Name, as_node

TOP_K = "top-k"  # the one name that needs a number too
ACTIVATIONS = {
    "sigmoid": activations.SIGMOID,
    "tanh": activations.TANH,
    "hard_tanh": activations.HARD_TANH,
    "relu": activations.RELU,
    "silu": activations.SILU,
    "linear": activations.LINEAR,
}
NOISES = {
    "mask": noises.MASK,
    "missing": noises.MISSING,
    "salt_pepper": noises.SALT_PEPPER,
    "swap": noises.SWAP,
    "gaussian": noises.GAUSSIAN,
    "gaussian_gaps": noises.GAUSSIAN_GAPS,
}
ERRORS = {"squared": errors.SQUARED, "cross_entropy": errors.CROSS_ENTROPY}


def choice(kind: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {kind} {value!r}; choose one of {', '.join(options)}")


def _named[T](kind: str, name: object, table: Mapping[str, T]) -> T:
    choice(kind, name, table)
    return table[str(name)]


def activation(given: str | Activation, k: int | None = None) -> Activation:
    if callable(given):
        return given
    choice("activation", given, (*ACTIVATIONS, TOP_K))
    return TopK(k or 0) if takes_k(given) else ACTIVATIONS[given]


def title(unit: Activation) -> str:
    """For messages."""
    known = (name for name, built_in in ACTIVATIONS.items() if unit is built_in)
    return next(known, {TopK: TOP_K, JumpReLU: "JumpReLU"}.get(type(unit), "custom"))


def takes_k(given: str | Activation) -> bool:
    return given == TOP_K


def activation_field(given: str | Activation) -> str | Activation:
    """As a layer holds it. A built-in, or its bare function, is held by name, as files hold it."""
    if isinstance(given, Name):
        return given
    names = (name for name, unit in ACTIVATIONS.items() if given is unit or given is unit.function)
    return as_node(next(names, given))


def noise(given: str | Noise | RowNoise) -> Noise:
    if isinstance(given, Noise):
        return given
    return noises.row_by_row(as_node(given)) if callable(given) else _named("noise", given, NOISES)


def error(given: str | Error | EntryError) -> Error:
    if isinstance(given, Error):
        return given
    return Error(as_node(given)) if callable(given) else _named("error", given, ERRORS)


def loss(given: Callable[..., object]) -> TrainingLoss:
    if not callable(given) or isinstance(given, type):
        raise ValueError(
            "objective must be a jaxae.Objective, or a function loss(model, batch); "
            f"got {type(given).__name__}"
        )
    return given if isinstance(given, TrainingLoss) else OwnLoss(as_node(given))  # type: ignore[arg-type]
