"""Pieces that a researcher might write, with public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxae


class PReLU(struct.PyTreeNode):
    slope: jax.Array

    def __call__(self, a):
        return jnp.where(a > 0, a, self.slope * a)


class Sine(jaxae.Dense):
    frequency: float = jaxae.core.static(1.0)

    def activate(self, a):
        return jnp.sin(self.frequency * a)


class Bottleneck(struct.PyTreeNode):
    """Its layers are stored out of order, beside arrays that must not be trained."""

    down: jaxae.Dense
    up: jaxae.Dense
    gain: jax.Array
    order: jax.Array
    offset: jax.Array = jaxae.core.fixed(0.0)

    def __call__(self, x):
        return self.down(self.gain * self.up(x[:, self.order])) + self.offset


def bottleneck(key, x):
    start = jaxae.init(key, x, 8, activation="linear", output="linear")
    return Bottleneck(
        start.decoder, start.encoder, jnp.ones(8), jnp.arange(64), jnp.zeros(64) + x.std()
    )


def row_errors(model, batch):
    return ((model(batch.x) - batch.target) ** 2).sum(-1)


def pca_error(x, components=8):
    return (np.linalg.svd(x - x.mean(0), compute_uv=False)[components:] ** 2).sum() / len(x)
