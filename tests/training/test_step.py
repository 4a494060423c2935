import jax
import numpy as np
import optax
import pytest
from reference import assert_close, assert_equal, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective
from jaxae.data import chunks

OBJECTIVE = Objective(0.2, sparsity_weight=1.0, weight_decay=1e-3)


@may_learn_nothing
@pytest.mark.parametrize(
    "solver",
    [Adam(steps=30, batch_size=301), LBFGS(30), jaxae.Optax(None, 301, None, 30, optax.adam(0.01))],
    ids=["adam", "lbfgs", "optax"],
)
def test_a_scan_over_step_equals_fit_on_full_batches(key, layer, x, solver):
    expected, history = jaxae.fit(key, layer, x, OBJECTIVE, solver)
    state = jaxae.init_state(key, layer, x, OBJECTIVE, solver)
    state, metrics = jax.lax.scan(jaxae.step, state, np.stack([x] * 30))
    assert state.step == 30
    assert_close(state.model, expected, 2e-3)
    assert_close(metrics, {"loss": history.loss, **history.terms}, 1e-3)


def test_a_scan_over_step_equals_fit_on_a_stream_of_the_same_batches(key, layer, digits):
    rng, solver = np.random.default_rng(0), Adam(steps=100, batch_size=32)
    x = digits.x[rng.integers(len(digits.x), size=(100, 32))]
    batches = x, x[..., ::-1], rng.random((100, 32))
    stream = jaxae.Stream(zip(*batches, strict=True), buffer_rows=0)
    expected, history = jaxae.fit(key, layer, stream, OBJECTIVE, solver)
    known = {"target": batches[1], "sample_weight": batches[2], "rows": 10**9}
    state = jaxae.init_state(key, layer, x, OBJECTIVE, solver, **known)
    state, metrics = jax.lax.scan(jaxae.step, state, batches)
    assert_close((state.model, metrics["loss"]), (expected, history.loss))


def test_step_is_pure_and_compiles_once(compilations, key, layer, x):
    start = jaxae.init_state(key, layer, x, OBJECTIVE, Adam(steps=5))
    assert_close(start.model, layer, 1e-5)
    state, _ = first = jaxae.step(start, x[:32])
    buffer = chunks.empty((32, 64), "f")
    with compilations() as seen:
        buffer[:] = x[:32]
        again = jaxae.step(start, buffer)
        buffer[:] = 0
        for _ in range(50):  # past the planned steps, where the rate must not turn negative
            state, metrics = jaxae.step(state, x[:32].reshape(4, 8, 64))
    assert not seen
    assert_equal(again, first)
    assert metrics["loss"] < 0.7 * first[1]["loss"]
    with pytest.raises(ValueError, match="63 features"):
        jaxae.step(state, x[:, 1:])
