"""How records hold names, functions and arrays that training leaves alone."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type Scalar = float | Array
type Schedule = Callable[[Array], Scalar]  # from the step, as optax's are
type Setting = Scalar | Schedule
type Range = tuple[Scalar, Scalar]


def static[T](default: T) -> T:
    """A field that sets a shape or selects code. Every other field is a leaf."""
    return dataclasses.field(default=default, metadata={"pytree_node": False})


def fixed[T](default: T) -> T:
    """A field of arrays that training leaves as they are."""
    return dataclasses.field(default=default, metadata={"fixed": True})


class Name(str):
    """A string that `jax.jit` takes as part of the structure."""

    text: str

    def __new__(cls, text: str) -> Self:
        name = super().__new__(cls, text)
        name.text = str(text)
        return name


# Unlike `register_static`, this is flattened without a call to Python, which one row would feel.
jax.tree_util.register_dataclass(Name, data_fields=[], meta_fields=["text"])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Function:
    """Likewise a function."""

    __wrapped__: Callable[..., object] = dataclasses.field(hash=False)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)


def as_node[T](value: T) -> T:
    """A name or plain function as a pytree without leaves, so one field takes those and pytrees."""
    if type(value) is str:
        return Name(str(value))  # type: ignore[return-value]
    if callable(value) and jax.tree_util.all_leaves([value]):
        return Function(value)  # type: ignore[return-value]
    return value


def hold_as_nodes(record: object) -> None:
    """For a record whose settings may be names, functions or schedules."""
    vars(record).update({name: as_node(value) for name, value in vars(record).items()})


def schedules(record: object) -> dict[str, Schedule]:
    """The numeric settings, of a record or an objective that it wraps, that are schedules."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    numeric = [field.name for field in fields if field.type in (Setting, Setting | None)]
    own = {name: value for name in numeric if callable(value := getattr(record, name))}
    return own | schedules(record.objective) if hasattr(record, "objective") else own


def at_step(setting: Setting, step: int | Array) -> Scalar:
    return setting(jnp.asarray(step)) if callable(setting) else setting


def is_off(setting: Setting | None) -> bool:
    """Whether a term can be left out of the program: its weight is None, or a literal zero."""
    return setting is None or (isinstance(setting, int | float) and setting == 0)


def private[T](array: T) -> T:
    """A NumPy array's copy. JAX reads its arguments late, by when a caller may have reused them."""
    return np.array(array) if isinstance(array, np.ndarray) else array  # type: ignore[return-value]


def _fixed_fields(node: object) -> list[str]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return [field.name for field in fields if field.metadata.get("fixed")]


def learnt[T](model: T) -> T:
    """`model` with None in place of what training leaves alone: `fixed` fields, and integers."""
    if names := _fixed_fields(model):
        model = dataclasses.replace(model, **dict.fromkeys(names))  # type: ignore[type-var]

    def keep(part: T) -> T | None:
        if _fixed_fields(part):
            return learnt(part)
        return part if jnp.issubdtype(jnp.result_type(part), jnp.floating) else None

    return jax.tree.map(keep, model, is_leaf=lambda n: n is not model and bool(_fixed_fields(n)))


def completed[T](part: T, whole: T) -> T:
    """`part`, with each None that `learnt` left replaced from `whole`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, part, whole, is_leaf=lambda n: n is None
    )


def float_type(model: object) -> np.dtype:
    """The type that a model computes in."""
    return jnp.result_type(*jax.tree.leaves(learnt(model)))
