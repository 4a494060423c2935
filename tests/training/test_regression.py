import jax
import numpy as np
import pytest
from reference import assert_close, assert_equal

import jaxae

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 5)).astype("f")
W = RNG.normal(size=(5, 2))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 0), (1e3, 1e5)])
def test_a_head_alone_is_least_squares_in_any_units(key, scale, offset):
    y = scale * (X @ W + np.random.default_rng(1).normal(size=(600, 2))) + offset
    model, _ = jaxae.fit_head(key, (), X, y, regression=True)
    design = np.c_[X, np.ones(600)]
    expected = design @ np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(jaxae.predict(model, X), expected, atol=0.05 * scale)


def test_finetuning_learns_a_curve_and_the_model_is_saved(key, tmp_path):
    y = 50 * np.abs(X[:, 0]) + 1000
    stack, _ = jaxae.pretrain(key, X, 16, activation="silu", output="linear")
    model, _ = jaxae.fit_head(key, stack, X[:500], y[:500], regression=True)
    model, history = jaxae.finetune(
        key, model, X[:400], y[:400], validation=(X[400:500], y[400:500])
    )
    assert (
        np.abs(jaxae.predict(model, X[500:]) - y[500:]).mean() < 0.3 * y.std()
    )  # the head alone: 0.6
    assert "squared_error" in history.terms
    jaxae.save(tmp_path / "model", model)
    assert_equal(jaxae.predict(jaxae.load(tmp_path / "model"), X), jaxae.predict(model, X))
    with pytest.raises(ValueError, match="no labels to smooth"):
        jaxae.finetune(key, model, X, y, label_smoothing=0.1)
    with pytest.raises(ValueError, match="y is missing"):
        jaxae.finetune(key, model, X)


def test_it_jits(key):
    def run(y):
        return jaxae.predict(jaxae.fit_head(key, (), X, y, regression=True)[0], X)

    assert_close(jax.jit(run)(X @ W), X @ W, 0.01)


def test_swap_noise_takes_entries_from_the_same_column(key):
    x = np.arange(300 * 4, dtype="f").reshape(300, 4)
    noisy = np.asarray(jaxae.corrupt(key, x, 0.3, "swap"))
    assert (noisy != x).mean() == pytest.approx(0.3, abs=0.04)
    assert (noisy % 4 == np.arange(4)).all()
    assert noisy[noisy != x].mean() == pytest.approx(x.mean(), rel=0.1)  # none is padding
