import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close

import jaxae
from jaxae import Adam
from jaxae.methods.signals.network import _anchors

NOISE = np.array([1e-7, 20, 0])


def sensors(count=2000, seed=0):
    """A tiny wave, a large one with an offset, and a gauge that mostly rests at zero."""
    rng = np.random.default_rng(seed)
    time = np.arange(count) + 1000 * seed
    rain = (rng.random(count) < 0.03) * rng.integers(1, 9, count)
    clean = np.c_[1e-6 * np.sin(time / 4), 1e9 + 200 * np.cos(time / 7), rain]
    return clean, clean + NOISE * rng.normal(size=clean.shape)


def with_runs(signal, length):
    return np.where((np.arange(len(signal))[:, None] + [40, 60, 80]) % 97 < length, np.nan, signal)


@pytest.fixture(scope="module")
def model():
    signal = with_runs(sensors()[1], 5)
    signal[::300, 0], signal[700:730, 1] = -9999, signal[699, 1]
    frame = pd.DataFrame(signal, columns=["tiny", "large", "rain"])
    return jaxae.fit_signal(jax.random.key(0), frame, 32, 24, Adam(steps=500, batch_size=32))[0]


@pytest.mark.parametrize(("length", "most"), [(1, 1), (12, 0.5)])
def test_gaps_are_filled_better_than_by_a_line_and_nothing_else_changes(model, length, most):
    clean, noisy = sensors(seed=1)
    gaps = np.isnan(gappy := with_runs(noisy, length))
    whole, line = jaxae.restore_signal(model, gappy), pd.DataFrame(gappy).interpolate().to_numpy()
    assert (whole[~gaps] == noisy[~gaps]).all()
    assert np.isnan(gappy).sum() == gaps.sum() > 0
    ours, theirs = (np.sqrt(((guess - clean) ** 2 * gaps).sum(0)) for guess in (whole, line))
    assert (ours[:2] < most * theirs[:2]).all()
    assert whole[:, 2].min() == 0


def test_the_noise_is_measured_and_removed(model):
    clean, noisy = sensors(seed=1)
    np.testing.assert_allclose(model.noise, NOISE, 0.15)
    errors = (jaxae.reconstruct_signal(model, noisy) - clean).std(0)
    assert (errors <= 0.6 * NOISE).all()


def test_a_spike_and_a_stuck_sensor_score_highest_in_their_own_channels(model):
    signal = sensors(seed=1)[1]
    signal[500, 0] += 2e-6
    signal[900:920, 1], signal[1500, 1] = signal[900, 1], -9999
    scores = np.asarray(jaxae.anomaly_score(model, signal, per_feature=True))
    assert scores[:, 0].argmax() == 500
    assert set(np.argsort(-scores[:, 1])[:21]) == {*range(900, 920), 1500}
    assert np.median(scores[:, 2]) < 1  # though it is still for far longer
    assert_close(jaxae.anomaly_score(model, signal), scores.sum(1))


def test_a_sensor_that_stuck_often_in_training_is_still_caught():
    signal = sensors()[1][:, :2]
    stuck = np.arange(100, 2000, 200)[:, None] + np.arange(30)
    signal[stuck, 0] = signal[stuck[:, :1], 0]
    model, _ = jaxae.fit_signal(jax.random.key(0), signal, 8, solver=Adam(steps=100))
    scores = np.asarray(jaxae.anomaly_score(model, signal))
    assert scores[stuck].min() > np.quantile(np.delete(scores, stuck), 0.99)


def test_frames_come_back_in_their_own_order_and_a_model_is_saved(model, tmp_path):
    gappy = with_runs(sensors(300)[1], 4)
    expected, index = jaxae.restore_signal(model, gappy), pd.date_range("2020", periods=300)
    frame = pd.DataFrame(gappy, index, ["tiny", "large", "rain"]).iloc[:, [1, 2, 0]]
    jaxae.save(tmp_path / "model", model)
    whole = jaxae.restore_signal(jaxae.load(tmp_path / "model"), frame)
    assert whole.index.equals(index)
    assert (whole.to_numpy() == expected[:, [1, 2, 0]]).all()
    assert (jaxae.restore_signal(model, pl.from_pandas(frame)).to_numpy() == whole).all().all()
    clean = jaxae.reconstruct_signal(model, gappy)
    assert (jaxae.reconstruct_signal(model, frame) == clean[:, [1, 2, 0]]).all()


def test_any_length_and_any_gaps(model):
    signal = sensors(700)[1]
    assert (jaxae.restore_signal(model, signal) == signal).all()
    assert jaxae.anomaly_score(model, signal[:1]).shape == (1,)
    signal[:, 0], signal[:300], signal[-5:] = np.nan, np.nan, np.nan
    whole = jaxae.restore_signal(model, signal)
    assert np.abs(whole[:, 0]).max() < 1.5e-6
    assert np.abs(whole[:250, 1] - 1e9).max() < 150


def test_one_channel_learnt_clean_removes_a_given_noise(key):
    clean = np.sin(np.arange(1000) / 5, dtype="f")
    noisy = clean + np.random.default_rng(0).normal(0, 0.3, 1000)
    model, _ = jaxae.fit_signal(key, pd.Series(clean), 16, 16, Adam(steps=200), noise=0.3)
    assert (jaxae.reconstruct_signal(model, noisy) - clean).std() < 0.15
    clean[9] = np.nan
    assert jaxae.restore_signal(model, clean).dtype == np.float32


@pytest.mark.parametrize(
    ("signal", "options", "message"),
    [
        (np.ones((3, 500)), {}, r"must be \[time, channels\]"),
        (np.ones((50, 2, 2)), {}, r"\[time\] or \[time, channels\]"),
        (np.c_[np.ones(99), np.full(99, np.nan)], {}, "column 1 is NaN in every row"),
        (pd.DataFrame({"wind": ["NW"] * 99}), {}, "'wind'.* must hold numbers"),
        (np.ones((99, 2)), {"noise": [1, 2, 3]}, "noise must be a deviation"),
    ],
)
def test_a_mistake_is_named(key, signal, options, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit_signal(key, signal, **options)


@given(st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
def test_the_line_is_numpys(seen):
    values, time = np.random.default_rng(0).normal(size=12).astype("f"), np.arange(12)
    line = _anchors(np.reshape(seen, (1, 12, 1))).line(
        np.where(seen, values, np.nan)[None, :, None]
    )
    assert_close(line.ravel(), np.interp(time, time[seen], values[seen]))


def test_windows_of_several_channels():
    signal = np.random.default_rng(0).normal(size=(100, 2))
    rows = jaxae.windows(signal, 8, 3)
    assert rows.shape == (31, 16)
    assert (rows[2] == signal[6:14].ravel()).all()
    assert np.shares_memory(rows, signal)
    identity = jaxae.Autoencoder(
        *[jaxae.Dense(np.eye(16, dtype="f"), np.zeros(16, "f"), "linear")] * 2
    )
    assert_close(jaxae.reconstruct_signal(identity, signal), signal)
    with pytest.raises(ValueError, match="no window of a signal"):
        jaxae.reconstruct_signal(identity, np.ones((100, 3)))


def test_half_missing_and_a_late_change_of_level(key):
    rng, time = np.random.default_rng(0), np.arange(3000)
    clean = np.sin(time / 4) + 50 * (time >= 2860)
    gaps = rng.random(3000) < 0.5
    index = pd.date_range("2020", periods=3000, freq="h")
    signal = pd.Series(np.where(gaps, np.nan, clean + rng.normal(0, 0.1, 3000)), index, name="flow")
    model, _ = jaxae.fit_signal(key, signal, 64, 16, Adam(steps=300))
    assert float(model.noise[0]) == pytest.approx(0.1, rel=0.25)
    whole = jaxae.restore_signal(model, signal)
    assert (whole.name, whole.index.equals(index)) == ("flow", True)
    ours, line = ((guess - clean)[gaps][10:1300].std() for guess in (whole, signal.interpolate()))
    assert ours < 0.8 * line
    assert np.abs(whole - clean)[2880:].mean() < 0.4
    with pytest.raises(ValueError, match="not evenly sampled after 2020-01-01 04"):
        jaxae.restore_signal(model, signal.drop(index[5:9]))
