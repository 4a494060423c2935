import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxae
from jaxae import Adam, Dense
from jaxae.data import products

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's are rounded")


@pytest.fixture(autouse=True)
def as_if_the_cpu_gained(monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16", lambda: True)
    with jax.default_matmul_precision(None):
        yield


def test_a_large_layers_operands_are_rounded_and_no_others():
    x, w = np.random.default_rng(0).normal(size=(2, 256, 256)).astype("f")

    def outputs(w):
        layer = Dense(w, None, "linear")
        with jax.default_matmul_precision("highest"):
            asked = layer(x)
        return layer(x), asked, x @ w, layer(x[:8])

    rounded, *exact = products.narrowed(outputs, w)
    a, b = (each.astype(jnp.bfloat16).astype(float) for each in (x, w))
    np.testing.assert_allclose(rounded, a @ b, atol=1e-4)
    for found in exact:
        np.testing.assert_allclose(found, (x.astype(float) @ w)[: len(found)], atol=1e-4)


def test_training_is_as_good_on_data_with_a_large_offset_and_under_vmap(key):
    rng = np.random.default_rng(0)
    x = (1000 + rng.normal(size=(1024, 8)) @ rng.normal(size=(8, 256))).astype("f")
    model = jaxae.init(key, x, 128, activation="linear", output="linear")

    def train(key):
        return jaxae.fit(key, model, x, solver=Adam(steps=100, batch_size=256))[0]

    rounded, mapped = train(key), jax.vmap(train)(jnp.stack([key, key]))[0]
    with jax.default_matmul_precision("highest"):
        exact = train(key)
    assert (rounded.encoder.w != exact.encoder.w).any()
    worst = max(jaxae.loss(key, each, x) for each in (rounded, mapped))
    assert worst < jaxae.loss(key, exact, x) + 1e-4 * x.var(0).sum() / 2


def test_an_optax_optimizer_which_centres_nothing_keeps_float32(key):
    x = np.random.default_rng(0).random((256, 256), "f")
    model = jaxae.init(key, x, 256)
    programs = [
        str(jax.make_jaxpr(jaxae.step)(jaxae.init_state(key, model, x, solver=solver), x))
        for solver in (Adam(), optax.adam(0.01))
    ]
    assert ["bf16" in program for program in programs] == [True, False]
