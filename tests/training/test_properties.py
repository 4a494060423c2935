import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_equal, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective
from jaxae.core.names import NOISES
from jaxae.data import chunks


@st.composite
def problems(draw, counts):
    shape = draw(counts), draw(st.integers(1, 9))
    data = np.random.default_rng(draw(st.integers(0, 99))).normal(size=shape) * 10
    x = np.abs(data).astype(draw(st.sampled_from(["f2", "f4", "f8", "u1", "i4"])))
    activation = draw(st.sampled_from(["sigmoid", "tanh", "relu", "silu", "linear", "top-k"]))
    tied = draw(st.booleans())
    if tied and activation in ("sigmoid", "tanh"):  # these need a scale near 1
        x = (x > 7).astype(x.dtype)
    model = jaxae.init(
        jax.random.key(0),
        x,
        draw(st.lists(st.integers(2, 6), min_size=1, max_size=3)),
        activation=activation,
        k=1 if activation == "top-k" else None,
        tied=tied,
        output="linear",
    )
    weight = st.sampled_from([0.0, 0.01, 0.5])
    objective = Objective(
        draw(weight),
        draw(st.sampled_from(sorted(NOISES))),
        sparsity_weight=draw(weight) * (activation == "sigmoid"),
        weight_decay=draw(weight),
        l1=draw(weight),
        contraction=draw(weight),
    )
    return x, model, objective


@settings(max_examples=8)
@given(problems(st.integers(1, 40)), st.sampled_from([Adam(steps=60), LBFGS(10)]))
@may_learn_nothing
def test_training_is_finite_and_saves_equal(tmp_path_factory, key, problem, solver):
    x, model, objective = problem
    trained, history = jaxae.fit(key, model, x, objective, solver)
    assert np.isfinite(history.loss[: history.steps]).all()
    assert np.isfinite(jaxae.reconstruct(trained, x)).all()
    path = tmp_path_factory.mktemp("model") / "model"
    jaxae.save(path, trained)
    assert_equal(jaxae.load(path), trained)


@settings(max_examples=5)
@given(problems(st.integers(257, 700)))
def test_chunked_equals_unchunked_and_vmapped_equals_looped(key, problem):
    x, model, objective = problem

    def measure(key):
        return jaxae.loss_terms(key, model, x, objective), jaxae.reconstruct(model, x)

    keys = jax.random.split(key)
    whole = [measure(key) for key in keys]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_ENTRIES", 1)
        assert_close(measure(keys[0]), whole[0], 1e-3)
        together = jax.jit(jax.vmap(measure))(keys)
    assert_close(together, jax.tree.map(lambda *leaves: np.stack(leaves), *whole), 1e-3)
