import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import approx, assert_close, assert_equal

import jaxae
from jaxae import Objective, core

SPARSE = Objective(sparsity_weight=3.0, weight_decay=1e-3)


@pytest.mark.parametrize("shape", [(64,), (300, 64), (10, 30, 64), (2, 5, 30, 64)], ids=str)
def test_the_core_and_the_checked_functions_agree_on_any_leading_axes(key, stack, x, shape):
    rows = np.resize(x, shape)
    flat, objective = rows.reshape(-1, 64), SPARSE.replace(corruption=0.2)
    codes = np.reshape(jaxae.encode(stack, flat), (*shape[:-1], 16))
    for functions in (core, jaxae):
        assert_close(functions.encode(stack, rows), codes)
        assert_close(functions.decode(stack, codes), jaxae.reconstruct(stack, flat).reshape(shape))
        assert_equal(
            functions.corrupt(key, rows, 0.3), jaxae.corrupt(key, flat, 0.3).reshape(shape)
        )
        value = functions.loss(key, stack, np.atleast_2d(rows), objective)
        assert float(value) == approx(jaxae.loss(key, stack, flat, objective), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_core_keeps_the_dtype_given(key, layer, x, dtype):
    model, rows = jax.tree.map(lambda a: a.astype(dtype), (layer, x))
    results = core.encode(model, rows), core.corrupt(key, rows, 0.1, "gaussian")
    value, gradient = jax.value_and_grad(core.loss, 1)(key, model, rows, SPARSE)
    assert {a.dtype for a in jax.tree.leaves((results, value, gradient))} == {np.dtype(dtype)}
    assert float(value) == approx(core.loss(key, layer, x, SPARSE), 0.02)


def test_the_cores_gradient_is_a_short_straight_program(key, layer, x):
    program = jax.make_jaxpr(jax.grad(lambda model: core.loss(key, model, x)))(layer)
    assert len(program.eqns) < 45
    assert not {"scan", "while", "cond"} & set(str(program).replace("[", " ").split())


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([40, 700]))
def test_whole_weights_equal_repeated_rows(key, layer, digits, seed, count):
    """Of a fixed total, so that one program serves; 700 rows take several chunks."""
    x = digits.x[:count]
    weight = np.random.default_rng(seed).permutation(np.arange(count) % 4)
    objective = SPARSE.replace(l1=0.1, contraction=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxae.data.chunks.CHUNK_ENTRIES", 1)
        for loss in (core.loss, jaxae.loss):
            both = jax.jit(jax.value_and_grad(loss, 1))
            repeated = both(key, layer, x.repeat(weight, 0), objective)
            assert_close(both(key, layer, x, objective, sample_weight=weight), repeated, 2e-5)
        plain = jaxae.loss(key, layer, x, objective, sample_weight=weight)
        assert float(plain) == approx(repeated[0], 1e-5)


def test_chunks_that_weigh_nothing_count_for_nothing(monkeypatch, key, layer, digits):
    monkeypatch.setattr("jaxae.data.chunks.CHUNK_ENTRIES", 1)
    weight = np.arange(len(digits.x)) // 300 == 2
    value = jaxae.loss(key, layer, digits.x, SPARSE, sample_weight=weight)
    assert float(value) == approx(jaxae.loss(key, layer, digits.x[weight], SPARSE), 1e-5)


def test_own_noise_and_error_equal_their_formulas(key, layer, x):
    def noise(key, row, level):
        return row + level * jax.random.laplace(key, row.shape)

    noisy = np.asarray(jaxae.corrupt(key, x, 0.5, noise))
    assert float(np.abs(noisy - x).mean()) == approx(0.5, 0.03)
    assert abs(np.corrcoef((noisy - x)[1:].ravel(), (noisy - x)[:-1].ravel())[0, 1]) < 0.03
    objective = Objective(0.5, noise, error=lambda z, target: jnp.abs(z - target))
    expected = np.abs(jaxae.reconstruct(layer, noisy) - x).sum(1).mean()
    for loss in (core.loss, jaxae.loss):
        assert float(loss(key, layer, x, objective)) == approx(expected, 1e-5)


def test_a_schedule_is_read_at_the_step_given(key, layer, x):
    objective = Objective(corruption=lambda step: step / 100, l1=lambda step: step / 10)
    expected = jaxae.loss(key, layer, x, Objective(0.25, l1=2.5))
    for loss in (core.loss, jaxae.loss):
        assert float(loss(key, layer, x, objective, step=25)) == approx(expected, 1e-5)
    with pytest.raises(ValueError, match="corruption is a schedule"):
        jaxae.loss(key, layer, x, objective)
