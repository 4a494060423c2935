import numpy as np
import pytest
from reference import approx, assert_close

import jaxae
from jaxae import Objective
from jaxae.data import tables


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


def test_a_seldom_observed_column_is_filled_with_its_own_values(key):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(21_000, 5)).astype("f")
    sampled = tables.checked(np.arange(len(data))[:, None]).sample(4096).x
    unsampled = np.setdiff1d(range(len(data)), sampled)
    data[:, 2], known = np.nan, rng.choice(unsampled, 28)
    data[known, 2] = rng.normal(1000, 1, 28)
    objective, units = Objective(0.2, "missing"), {"activation": "relu", "output": "linear"}
    start = jaxae.init(key, data, (16, 16), gaps=True, **units)
    for model, _ in (
        jaxae.pretrain(key, data, 16, objective, **units),
        jaxae.fit(key, start, data, objective),
    ):
        assert float(model[0].fill[2]) == approx(np.nanmean(data[:, 2]), 1e-6)
        assert np.abs(jaxae.restore(model, data)[:, 2] - 1000).mean() < 3
    data[:, 2] = np.nan
    for call in (
        lambda: jaxae.pretrain(key, data, 16, objective, **units),
        lambda: jaxae.fit(key, start, data, objective),
    ):
        with pytest.raises(ValueError, match=r"column 2 .* NaN in every row"):
            call()
