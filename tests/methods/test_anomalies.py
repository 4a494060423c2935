import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from messy import people, with_gaps
from reference import approx, assert_close
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score

import jaxae
from jaxae import Adam, Objective, core
from jaxae.methods.anomalies.thresholds import below_the_gross
from jaxae.sklearn import AutoencoderDetector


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


def related(count, seed=0):
    """Four columns that follow one cause."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 1)) + 0.3 * rng.normal(size=(count, 4))


def test_a_lone_gross_row_is_the_oddest_and_the_promised_share_is_flagged():
    x = load_wine().data
    x[7] += 5 * x.std(0)
    flagged = []
    for seed in range(2):
        estimator = AutoencoderDetector(random_state=seed)
        flagged.append(set(np.flatnonzero(estimator.fit_predict(x) == -1)))
        assert estimator.score_samples(x).argmin() == 7
        assert len(flagged[-1]) == int(0.05 * 179)
    assert len(flagged[0] & flagged[1]) >= 5


@pytest.mark.parametrize(("count", "odd"), [(100, 1), (100, 12), (3000, 300)])
def test_every_gross_outlier_is_flagged_though_there_are_more_than_the_rate(count, odd):
    x = related(count)
    steps = np.random.default_rng(1).normal(size=(odd, 4))
    x[:odd] += 40 * steps / np.linalg.norm(steps, axis=1, keepdims=True)
    flags = AutoencoderDetector(random_state=0).fit_predict(x) == -1
    assert flags[:odd].all()
    assert flags[odd:].mean() <= 0.05


def test_a_cluster_of_anomalies_is_found_unless_the_rows_are_said_to_be_clean(key):
    x = related(1000)
    x[:60] = [2, -2, 2, -2] + 0.2 * x[:60]
    aucs = [
        roc_auc_score(np.arange(1000) < 60, jaxae.anomaly_score(detector, x))
        for detector, _ in (jaxae.fit_detector(key, x, contamination=c) for c in (None, 0.06, 0))
    ]
    assert aucs[0] > 0.94
    assert aucs[1] > 0.97
    assert aucs[2] < 0.7
    assert (AutoencoderDetector(contamination=0.06).fit_predict(x) == -1).sum() == 60
    with pytest.raises(ValueError, match="contamination must be from 0"):
        jaxae.fit_detector(key, x, contamination=5)


def test_training_rows_of_a_small_wide_table_score_as_new_ones_do():
    x, new = np.random.default_rng(0).normal(size=(2, 400, 30))
    estimator = AutoencoderDetector(0.2, random_state=0).fit(x[:120])
    assert (estimator.predict(x[:120]) == -1).mean() == pytest.approx(0.2, abs=0.01)
    assert 0.08 < (estimator.predict(new) == -1).mean() < 0.27
    rounded = estimator.score_samples(x[:120].astype("f"))
    np.testing.assert_allclose(rounded, estimator.score_samples(x[:120]), 1e-3)


def test_common_repeated_rows_raise_no_alarm():
    x = np.eye(4)[np.random.default_rng(0).choice(4, 1000, p=[0.85, 0.05, 0.05, 0.05])]
    estimator = AutoencoderDetector(random_state=0).fit(x)
    assert (estimator.predict(x) == -1).mean() <= 0.05
    assert estimator.predict([[1, 1, 0, 1]]) == -1


@pytest.fixture(scope="module")
def detector():
    return jaxae.fit_detector(jax.random.key(0), people(1000))[0]


@pytest.mark.parametrize("deviations", [-5, 5, 100, 1e6])
@pytest.mark.parametrize("name", ["height", "mass"])
def test_the_faulty_column_is_named_with_its_expected_value(detector, name, deviations):
    truth = people(200, seed=1)
    faulty = truth.assign(**{name: truth[name] + deviations * truth[name].std()})
    why, place = jaxae.anomaly_score(detector, faulty, per_feature=True), [*truth].index(name)
    assert (why.argmax(1) == place).mean() > 0.97
    expected = jaxae.expected_values(detector, faulty)[:, place].astype(float)
    assert np.abs(expected - truth[name]).mean() < 0.3 * truth[name].std()


def test_two_faults_and_a_wrong_category_are_named(detector):
    truth = people(200, seed=1)
    faulty = truth.assign(height=-9999.0, visits=truth.visits + 500)
    why = np.asarray(jaxae.anomaly_score(detector, faulty, per_feature=True))
    assert (np.sort(why.argsort(1)[:, -2:]) == [0, 2]).all()
    faulty = truth.assign(town="Atlantis")
    assert (jaxae.anomaly_score(detector, faulty, per_feature=True).argmax(1) == 4).mean() > 0.9
    assert (jaxae.expected_values(detector, faulty)[truth.zone == 20, 4] == "Lima").all()


def test_the_plots_show_the_alarms_and_the_reason(detector):
    row = people(3).assign(height=999.0)
    figure = jaxae.plots.explanation(detector, row[:1], 3)
    assert figure.axes[0].get_yticklabels()[-1].get_text().startswith("height: 999, expected 1")
    figure = jaxae.plots.scores([1, 2, 30, 1], 5)
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[2, 30]]
    with pytest.raises(ValueError, match="one row"):
        jaxae.plots.explanation(detector, row)


def test_a_detector_trains_and_scores_under_jit(key):
    def scores(x):
        return jaxae.anomaly_score(jaxae.fit_detector(key, x, (8,), solver=Adam(steps=30))[0], x)

    x = related(101).astype("f")
    np.testing.assert_allclose(jax.jit(scores)(x), scores(x), 0.02)


@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize("share", [0, 0.25])
def test_a_trimmed_loss_is_the_mean_over_the_best_rows(key, layer, digits, rows, share):
    x = digits.x[:rows]
    errors = np.sort(((np.asarray(jaxae.reconstruct(layer, x)) - x) ** 2).sum(1) / 2)
    loss = jaxae.loss(key, layer, x, core.Trimmed(Objective(), share))
    assert float(loss) == approx(errors[: round(rows * (1 - share))].mean(), 1e-5)


def test_trimmed_pretraining_leaves_an_outlier_unlearnt(key):
    x = related(100)
    x[0] = 6, -6, 6, -6
    options = {"activation": "relu", "output": "linear"}
    plain, trimmed = (
        jaxae.anomaly_score(jaxae.pretrain(key, x, 32, loss, **options)[0], x)
        for loss in (Objective(0.5, "gaussian"), core.Trimmed(Objective(0.5, "gaussian")))
    )
    assert plain[0] < 1 < 30 < trimmed[0]
    with pytest.raises(ValueError, match="share must be at least 0 and below 1"):
        jaxae.pretrain(key, x, 32, core.Trimmed(Objective(), 10), **options)


@pytest.mark.parametrize(("value", "contamination"), [(-9999, None), (30, None), (-9999, 0.02)])
def test_identical_gross_rows_are_flagged_though_they_tie(value, contamination):
    x = related(1000)
    x[:100] = value * np.array([1, 1, -1, 1])
    flags = AutoencoderDetector(random_state=0, contamination=contamination).fit_predict(x) == -1
    assert flags[:100].all()
    assert flags[100:].mean() < 0.01


@pytest.mark.parametrize("odd", [100, 180])
def test_part_of_a_column_in_other_units(odd):
    truth = (3.5 + related(1000)).clip(0.1)  # the smallest faulty values leave no wide gap
    x = truth.copy()
    x[:odd, 2] *= 1000
    estimator = AutoencoderDetector(random_state=0).fit(x)
    assert (estimator.predict(x[:odd]) == -1).all()
    assert (estimator.feature_scores(x[:odd]).argmax(1) == 2).all()
    assert np.abs(estimator.expected_values(x[:odd]) - truth[:odd])[:, 2].mean() < 0.4


def test_a_fault_is_named_among_many_columns_though_it_is_no_extreme_value(key):
    rng = np.random.default_rng(0)
    x = (rng.laplace(size=(1100, 30)) + np.zeros((20, 1, 1))).swapaxes(0, 1).reshape(1100, 600)
    x += 0.05 * rng.normal(size=x.shape)
    detector, _ = jaxae.fit_detector(key, x[:1000], (8,), solver=Adam(steps=30))
    x[1000:, 7] += 2
    assert (jaxae.anomaly_score(detector, x[1000:], per_feature=True).argmax(1) == 7).all()


def test_a_long_tail_is_seldom_taken_for_a_separate_group():
    scores = np.random.default_rng(0).pareto(1, (500, 100))
    shares = [(each > below_the_gross(each)).mean() for each in scores]
    assert np.mean(np.array(shares) > 0.05) < 0.01


def test_two_distant_kinds_of_row_are_both_normal():
    x = related(1000)
    x[:300, 0] += 40
    assert (AutoencoderDetector(random_state=0).fit_predict(x) == -1).mean() <= 0.05
