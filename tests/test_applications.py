import importlib
import sys

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_equal
from sklearn.metrics import roc_auc_score

import jaxae
from jaxae import Adam, Objective


def table(count, seed=0):
    """Two related columns of scale 1e-9 and 1e9, a rare binary one, and a constant."""
    rng = np.random.default_rng(seed)
    t = rng.normal(size=count)
    related = t + 0.05 * rng.normal(size=count)
    return np.c_[1e-9 * t, 1e9 * related, rng.random(count) < 0.03, np.full(count, 7.0)]


@pytest.mark.parametrize("glitch", [False, True])
def test_the_detector_finds_broken_relations_in_any_units(key, glitch):
    normal, new, odd = table(500), table(500, 1), table(500, 2)
    odd[:, 0] = odd[::-1, 0]  # each column alone looks as it did
    normal[0, 0] = 1.0 if glitch else normal[0, 0]
    detector, _ = jaxae.fit_detector(key, normal)
    scores = np.r_[jaxae.anomaly_score(detector, new), jaxae.anomaly_score(detector, odd)]
    assert roc_auc_score(np.arange(1000) >= 500, scores) > 0.85
    assert jaxae.anomaly_score(detector, new[3]) == scores[3]
    new[:2, 3] = 9, 1e30
    why = jaxae.anomaly_score(detector, new[:2], per_feature=True)
    assert np.isfinite(why).all()
    assert why[0].argmax() == 3
    assert_close(why.sum(1), jaxae.anomaly_score(detector, new[:2]))


def test_an_autoencoders_score_is_its_squared_error(stack, x):
    assert_close(jaxae.anomaly_score(stack, x), ((jaxae.reconstruct(stack, x) - x) ** 2).sum(1))


@given(st.integers(100, 400), st.sampled_from([0.01, 0.05, 0.3]))
def test_the_threshold_holds_its_rate_on_a_left_out_row(count, rate):
    scores = np.random.default_rng(count).normal(size=count)
    alarms = sum(
        scores[i] > jaxae.anomaly_threshold(np.delete(scores, i), rate) for i in range(count)
    )
    assert rate * count - 1 < alarms <= rate * count + 1e-9


def test_too_few_rows_for_the_rate():
    with pytest.raises(ValueError, match="at least 99 normal rows"):
        jaxae.anomaly_threshold(np.arange(98), 0.01)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_restore_after_training_on_data_with_gaps(key, digits, dtype):
    truth = (digits.x.astype(float) + 10.1).astype(dtype)
    gaps = np.random.default_rng(0).random(truth.shape) < 0.2
    gappy = np.where(gaps, np.nan, truth)
    objective = Objective(0.2, "missing", emphasis=5)
    model, _ = jaxae.pretrain(key, gappy, 64, objective, activation="relu", output="linear")
    restored = np.asarray(jaxae.restore(model, gappy))
    np.testing.assert_array_equal(restored[~gaps], truth[~gaps])
    assert ((restored - truth)[gaps] ** 2).mean() < 0.5 * truth.var(0).mean()


@pytest.mark.parametrize(("length", "step"), [(1, None), (5, 16), (16, 3), (40_001, None)])
def test_windows_cover_a_signal_of_any_length(length, step):
    identity = jaxae.Autoencoder(
        *[jaxae.Dense(np.eye(16, dtype="f"), np.zeros(16, "f"), "linear")] * 2
    )
    signal = np.random.default_rng(0).normal(size=length)
    assert_close(jaxae.reconstruct_signal(identity, signal, step), signal)


def test_a_signal_is_denoised(key):
    clean = np.sin(np.arange(3000) / 5)
    noisy = clean + np.random.default_rng(0).normal(0, 0.3, 3000)
    frames, objective = jaxae.windows(clean, 64), Objective(0.3, "gaussian")
    model, _ = jaxae.pretrain(key, frames, 64, objective, activation="relu", output="linear")
    assert ((jaxae.reconstruct_signal(model, noisy) - clean) ** 2).mean() < 0.1 * 0.3**2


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


def test_pictures_show_the_model(key, layer, x):
    (tile,) = jaxae.plots.filters(layer, count=1).axes[0].images
    strongest = layer.encoder.w[:, np.linalg.norm(layer.encoder.w, axis=0).argmax()]
    assert np.corrcoef(tile.get_array().ravel(), strongest)[0, 1] > 0.999
    figure = jaxae.plots.reconstructions(layer, x, jaxae.corrupt(key, x, 0.3, "missing"), count=1)
    assert [a.get_title("left") for a in figure.axes] == ["input", "corrupted", "reconstruction"]
    assert_close(np.array(figure.axes[0].images[0].get_array()), x[0].reshape(8, 8) / x[0].max())
    history = jaxae.fit(key, layer, x)[1]
    figure = jaxae.plots.learning_curves(history)
    assert_close(figure.axes[0].lines[0].get_ydata(), history.loss)
    assert figure._repr_png_().startswith(b"\x89PNG")
