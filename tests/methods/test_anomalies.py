import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from messy import people, with_gaps
from reference import assert_close
from sklearn.metrics import roc_auc_score

import jaxae
from jaxae import Adam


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


@pytest.mark.parametrize("dtype", [float, np.int64])
def test_the_detector_sees_through_a_large_offset(tmp_path, key, dtype):
    rng = np.random.default_rng(0)
    t = rng.normal(size=(1000, 1))
    data = (20 * t + rng.normal(size=(1000, 3))).astype(dtype)
    data[-100:, 0] += 12
    data[:, 0] += 1_700_000_037
    jaxae.save(tmp_path / "model", jaxae.fit_detector(key, data[:500], solver=Adam(steps=300))[0])
    detector = jaxae.load(tmp_path / "model")
    scores = jaxae.anomaly_score(detector, data[500:])
    assert roc_auc_score(np.arange(500) >= 400, scores) > 0.99
    assert jaxae.anomaly_score(detector, data[500]) == scores[0]


INTERRUPTED = """
import signal, jax, numpy as np, jaxae
signal.signal(signal.SIGINT, signal.default_int_handler)
def notice(name, _, fun_name="", **details):
    if "backend_compile" in name and "_run" in fun_name:
        print("training", flush=True)
jax.monitoring.register_event_duration_secs_listener(notice)
x, solver = np.random.default_rng(0).random((500, 64)), jaxae.Adam(steps=10**7)
try:
    jaxae.fit_detector(jax.random.key(0), x, solver=solver)
except KeyboardInterrupt:
    (jax.numpy.ones((500, 500)) @ jax.numpy.ones((500, 500))).block_until_ready()
"""


def test_ctrl_c_stops_a_detector():
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline()
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.wait(120) == 0  # the whole run would take hours
        finally:
            child.kill()


def test_a_frame_with_sentinels_gaps_and_categories(key):
    table, new = with_gaps(people(1000), 0.05), people(300, seed=1)
    table = table.assign(height=table.height.mask(np.arange(1000) < 15, -9999))
    detector, _ = jaxae.fit_detector(key, table, solver=Adam(steps=600))
    usual = jaxae.anomaly_score(detector, new)
    assert_close(jaxae.anomaly_score(detector, new.iloc[:, ::-1]), usual)
    for change in ({"height": new.height + 15}, {"zone": 30 - new.zone.astype(int)}):
        assert np.median(jaxae.anomaly_score(detector, new.assign(**change))) > np.quantile(
            usual, 0.95
        )
    why = jaxae.anomaly_score(detector, new.assign(mass=np.nan), per_feature=True)
    assert why.shape == new.shape
    assert (why.sum(1) > np.quantile(usual, 0.95)).mean() < 0.08


def test_a_weighted_threshold_flags_that_share_of_the_weight():
    scores, weight = np.arange(1000.0), np.repeat([1, 9], 500)
    threshold = jaxae.anomaly_threshold(scores, 0.09, sample_weight=weight)
    assert weight[scores > threshold].sum() / weight.sum() == pytest.approx(0.09, abs=0.003)
