"""Spreading work over the devices of a mesh."""

import contextlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxae.data.compilation import is_tracer


def auto_mesh(mesh: Mesh | None) -> Mesh | None:
    """A user's mesh, of any shape and axis types, with every axis left to the compiler."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a Mesh, as from jax.make_mesh, got {type(mesh).__name__}")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)


def mesh_of(x: object) -> Mesh | None:
    """The mesh that a user's array is already spread over, if any."""
    if isinstance(x, jax.Array) and not is_tracer(x) and len(x.devices()) > 1:
        return getattr(x.sharding, "mesh", None)
    return None


def using(mesh: Mesh | None) -> contextlib.AbstractContextManager[object]:
    """Outside a trace: our mesh, in place of any that the caller has set."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def with_auto_axes[T](fn: Callable[..., T], *args: object) -> T:
    """A traced `fn(*args)`, with the Explicit axes of a surrounding `jax.set_mesh` made Auto."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        fn = jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())
    return fn(*args)


def spread(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Split along `axis` over all the devices, or with None replicated."""
    return NamedSharding(
        mesh, PartitionSpec(*(() if axis is None else (*[None] * axis, mesh.axis_names)))
    )


def divisible(size: int, mesh: Mesh | None) -> int:
    devices = 1 if mesh is None else mesh.size
    return math.ceil(size / devices) * devices


def replicated[T](tree: T, mesh: Mesh | None) -> T:
    """`tree` on every device. Across processes, `device_put` would gather and compare it."""
    if mesh is None:
        return jax.device_put(tree)
    whole = spread(mesh, None)

    def place(leaf: Array) -> Array:
        if is_key(leaf):
            data = place(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, whole, host.__getitem__)

    local = whole.is_fully_addressable or any(map(is_tracer, jax.tree.leaves(tree)))
    return jax.device_put(tree, whole) if local else jax.tree.map(place, tree)


def released[T](tree: T, mesh: Mesh | None) -> T:
    """Replicated arrays as ordinary ones, tied to no mesh."""
    return tree if mesh is None else jax.device_put(jax.device_get(tree))


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
