import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import assert_close

import jaxae
from jaxae import Autoencoder, Dense, Objective
from jaxae.core import selection


@settings(max_examples=8)
@given(st.integers(1, 40), st.integers(0, 5000), st.sampled_from([1e-20, 1.0, 1e20]), st.booleans())
@example(3, 9000, 0.0, False)
def test_the_quick_selection_finds_the_largest(k, spare, scale, tied):
    a = np.random.default_rng(spare).normal(size=(9, k + spare)) - np.arange(9)[:, None]
    a = (scale * (a.round() if tied else a)).astype("f")
    indices = np.asarray(jax.jit(selection.largest, static_argnums=1)(a, k))
    assert all(len(set(row)) == k for row in indices)
    found = np.take_along_axis(a, indices, 1)
    np.testing.assert_allclose(found, -np.sort(-a)[:, :k], 1e-3, 1e-30)


def wide_problem():
    rng = np.random.default_rng(0)
    shapes = (128, 1024), 1024, (1024, 128), 128, (45, 128)
    w, b, back, c, x = (rng.normal(size=shape).astype("f") / 8 for shape in shapes)
    return Autoencoder(Dense(w, b, "top-k", 5), Dense(back, c, "linear")), x


def gradient(model, x):
    def loss(model, x):
        return jaxae.core.loss(jax.random.key(0), model, x, Objective(revival=0.0))

    return jax.value_and_grad(loss, (0, 1))(model, x)


@pytest.mark.parametrize("device", ["cpu", "tpu", "default"])
def test_each_devices_sparse_gradient_is_the_dense_one(monkeypatch, device):
    def chosen(*args, **branches):
        return branches.get(device, branches["default"])(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", chosen)
    model, x = wide_problem()
    w, b, back, c = (a.astype(float) for a in jax.tree.leaves(model))
    a = x @ w + b
    on = (a >= np.sort(a)[:, -5:-4]) & (a > 0)
    dz = ((a * on) @ back + c - x) / len(x)
    da = dz @ back.T * on
    expected = (dz**2).sum() * len(x) / 2, x.T @ da, da.sum(0), (a * on).T @ dz, dz.sum(0)
    found = jax.jit(lambda *args: gradient(*args))(model, x)
    assert_close(jax.tree.leaves(found), [*expected, da @ w.T - dz], 1e-5)


def test_only_the_encoders_product_is_dense():
    model, x = wide_problem()
    cost = jax.jit(gradient).lower(model, jnp.tile(x, (8, 1))).compile().cost_analysis()
    if jax.default_backend() != "tpu":
        assert 1 < cost["flops"] / (2 * 8 * x.size * 1024) < 2  # six, if all were dense
