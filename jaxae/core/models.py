"""The models, as pytrees, and their forward maths. Rows are examples; weights are [in, out]."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxae.core import activations, names, sparse
from jaxae.core.activations import Activation
from jaxae.core.pytrees import fixed, private, static
from jaxae.core.sparse import Sparse

# From (x, w) to some (x′, w′, b′) for which x′ w′ + b′ = x w + b.
type Operands = Callable[[Array, Array], tuple[Array, Array, Array]]


class Dense(struct.PyTreeNode):
    """One layer, `s(x W + b)`.

    `activation` is `"sigmoid"`, `"tanh"`, `"hard_tanh"`, `"relu"`, `"silu"`, `"linear"`, or
    `"top-k"`, which keeps the `k` largest ReLU units of each row; or a function; or a callable
    pytree, whose arrays are learnt. `w` is None in a tied decoder, and `b` in a head without bias.
    A subclass may add fields, and override `preactivate` or `activate`.
    """

    w: Array
    b: Array
    activation: str | Activation = "sigmoid"
    k: int | None = static(None)

    def __post_init__(self) -> None:
        vars(self)["activation"] = names.activation_field(self.activation)

    def operands(self, x: Array) -> tuple[Array, Array, Array]:
        if operands := vars(self).get("_operands"):
            return operands(x, self.w)
        return private(x), private(self.w), private(self.b)

    def preactivate(self, x: Array) -> Array:
        x, w, b = self.operands(x)
        with jax.named_scope(sparse.LAYER_SCOPE):
            return x @ w if b is None else x @ w + b

    def activate(self, a: Array) -> Array:
        return names.activation(self.activation, self.k)(a)

    def __call__(self, x: Array) -> Array:
        return self.activate(self.preactivate(x))

    def before_and_after(self, x: Array) -> tuple[Array, Array]:
        """The preactivations and the outputs, from one product unless a subclass must be called."""
        a = self.preactivate(x)
        return a, self.activate(a) if type(self).__call__ is Dense.__call__ else self(x)

    def selected(self, x: Array) -> Sparse | None:
        """The preactivations of the units that are kept, if the activation can say which."""
        select = activations.selector(self.unit)
        if select is None or not self.is_affine or self.b is None:
            return None
        return sparse.selected(*self.operands(x), select)

    def from_sparse(self, codes: Sparse) -> tuple[Array, Array]:
        """`before_and_after`, for sparse inputs."""
        if not self.is_affine or self.b is None:
            return self.before_and_after(codes.dense(len(self.w)))
        a = sparse.product(codes, private(self.w)) + private(self.b)
        return a, self.activate(a)

    @property
    def is_affine(self) -> bool:
        """Whether the activation is sure to be given x W + b."""
        return (type(self).preactivate, type(self).__call__) == (Dense.preactivate, Dense.__call__)

    @property
    def unit(self) -> Activation:
        """The activation as a value. Of a subclass's own, nothing is assumed."""
        inherited = (type(self).activate, type(self).__call__) == (Dense.activate, Dense.__call__)
        return names.activation(self.activation, self.k) if inherited else self.activate

    def computed_by(self, operands: Operands | None) -> Self:
        """The same layer, with another way to find x W + b: a solver's, which centres x first.

        That is no field, so any changed copy of the layer is back to plain maths, and still right.
        """
        layer = self.replace()
        vars(layer)["_operands"] = operands
        return layer


class Network(Protocol):
    """What `encode`, `decode` and `Objective` need of a model. A tuple of them is stacked."""

    @property
    def encoders(self) -> Sequence[Dense]: ...

    @property
    def decoders(self) -> Sequence[Dense]: ...


class Autoencoder(struct.PyTreeNode):
    """An encoder and its decoder. When they are tied, `decoder.w` is None.

    `fill` holds what the encoder sees in place of a missing entry; training with
    `noise="missing"` sets it. With a leading axis, as from `fit_layers`, `model[i]` is one model.
    """

    encoder: Dense
    decoder: Dense
    fill: Array | None = fixed(None)

    @property
    def encoders(self) -> tuple[Dense]:
        return (self.encoder,)

    @property
    def decoders(self) -> tuple[Dense]:
        """The decoder with a matrix of its own: the encoder's, transposed, when tied."""
        if self.decoder.w is not None:
            return (self.decoder,)
        tied = self.decoder.replace(w=self.encoder.w.T)
        return (tied.computed_by(vars(self.decoder).get("_operands")),)

    def with_fill(self, fill: Array | None) -> Self:
        return self.replace(fill=fill)

    def __getitem__(self, index: int) -> Self:
        if self.encoder.b.ndim == 1:
            raise TypeError("this is one Autoencoder, with no leading axis to index")
        if not -len(self.encoder.b) <= index < len(self.encoder.b):  # JAX would clamp it
            raise IndexError(f"there are {len(self.encoder.b)} models here, so no model[{index}]")
        return jax.tree.map(lambda leaf: leaf[index], self)


class Classifier(struct.PyTreeNode):
    """Encoders under a linear head, whose outputs are the logits of a softmax."""

    encoders: tuple[Dense, ...]
    head: Dense

    @property
    def decoders(self) -> tuple[Dense]:
        return (self.head,)


class Regressor(Classifier):
    """Encoders under a linear head, whose outputs are the targets themselves."""


type Stack = tuple[Autoencoder, ...]
type Model = Network | Sequence[Network]


def as_stack[T](model: T | Sequence[T]) -> tuple[T, ...]:
    return tuple(model) if type(model) in (tuple, list) else (model,)  # type: ignore[arg-type,return-value]


def encoders(model: Model) -> tuple[Dense, ...]:
    return tuple([layer for part in as_stack(model) for layer in part.encoders])


def decoders(model: Model) -> tuple[Dense, ...]:
    """From the top down."""
    return tuple(layer for part in reversed(as_stack(model)) for layer in part.decoders)


def unrolled(model: Model) -> tuple[Dense, ...]:
    """Every layer from input to output."""
    return encoders(model) + decoders(model)


def forward(layers: Sequence[Dense], x: Array) -> Array:
    for layer in layers:
        x = layer(x)
    return x


def encode(model: Model, x: Array) -> Array:
    """The top layer's codes, [..., features] -> [..., hidden]."""
    return forward(encoders(model), x)


def decode(model: Model, h: Array) -> Array:
    """The output for the top layer's codes, [..., hidden] -> [..., features]."""
    return forward(decoders(model), h)


def output(model: Model, x: Array) -> Array:
    """An autoencoder's reconstruction, or a classifier's logits."""
    return forward(unrolled(model), x)


def fill_of(model: Model) -> Array | None:
    return getattr(as_stack(model)[0], "fill", None)


def fill_gaps(model: Model, x: Array) -> Array:
    """`x` with its NaN entries set to the model's `fill`, or to zero as masking noise sets them."""
    fill = fill_of(model)
    return jnp.where(jnp.isnan(x), 0 if fill is None else fill, x)


def _is_layer(node: object) -> bool:
    return isinstance(node, Dense)


def layers_in(model: object) -> list[Dense]:
    """Every `Dense` in any pytree, as stored: a tied decoder follows its encoder, with no `w`."""
    return list(filter(_is_layer, jax.tree.leaves(model, _is_layer)))


def with_layers[T](model: T, layers: Sequence[Dense]) -> T:
    """The inverse of `layers_in`."""
    each = iter(layers)
    return jax.tree.map(lambda n: next(each) if _is_layer(n) else n, model, is_leaf=_is_layer)


def is_dictionary(model: object) -> bool:
    """Whether it is a sparse encoder under an untied, linear decoder; or a dict of such."""
    if isinstance(model, dict):
        return bool(model) and all(map(is_dictionary, model.values()))
    if type(model) is not Autoencoder:
        return False
    encoder, decoder = model.encoder, model.decoder
    plain = all(
        type(d) is Dense and d.w is not None and d.b is not None for d in (encoder, decoder)
    )
    return plain and activations.is_sparse(encoder.unit) and decoder.unit is activations.LINEAR


def tapped[T](model: T) -> tuple[T, dict[int, Array]]:
    """The same model, and a dict that it fills with each layer's first input, as they run."""
    inputs: dict[int, Array] = {}

    def tap(i: int, layer: Dense) -> Dense:
        def operands(x: Array, w: Array) -> tuple[Array, Array, Array]:
            inputs.setdefault(i, x)
            return x, w, layer.b

        return layer.computed_by(operands)

    return with_layers(model, [tap(*each) for each in enumerate(layers_in(model))]), inputs


def matrix_of(layers: Sequence[Dense], i: int) -> Array:
    """The matrix that one of `layers_in` uses, even if it is tied."""
    return layers[i - 1].w.T if layers[i].w is None else layers[i].w


def as_outputs(target: Array, width: int) -> Array | None:
    """The targets as [rows, width], if they look like the outputs of a layer so wide."""
    if target.ndim == 1 and jnp.issubdtype(target.dtype, jnp.floating):  # not labels
        target = target[:, None]
    return target if target.shape[1:] == (width,) else None
