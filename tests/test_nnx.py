import importlib
import sys

import jax
import optax
import pytest
from reference import assert_close, assert_equal

import jaxae
from jaxae import Adam, Objective


def test_nnx_modules_match_train_and_stay_tied(key, classifier, x):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind new jax releases
    assert_close(jaxae.nnx.to_nnx(classifier)(x), jaxae.logits(classifier, x))
    tied, _ = jaxae.fit(
        key, jaxae.init(key, x, 16, tied=True), x, Objective(0.1, "missing"), Adam(1)
    )
    module = jaxae.nnx.to_nnx(tied)
    assert_close((module(x), module.encode(x)), (jaxae.reconstruct(tied, x), jaxae.encode(tied, x)))
    assert len(jax.tree.leaves(nnx.state(module, nnx.Param))) == 3
    optimizer = nnx.Optimizer(module, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda m: ((m(x) - x) ** 2).mean())(module))

    for _ in range(30):
        step(module, optimizer)
    assert jaxae.loss(key, module.to_model(), x) < 0.8 * jaxae.loss(key, tied, x)
    assert_equal(module.to_model().fill, tied.fill)


def test_an_nnx_that_does_not_import_is_explained(monkeypatch):
    monkeypatch.delattr("flax.nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delitem(sys.modules, "jaxae.nnx", raising=False)
    with pytest.raises(ImportError, match="pip install -U flax"):
        importlib.import_module("jaxae.nnx")
