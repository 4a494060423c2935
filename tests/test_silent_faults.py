"""Results that could be wrong and yet look fine."""

import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import approx, assert_equal, unexplained
from sklearn.metrics import roc_auc_score

import jaxae
from jaxae import LBFGS, Adam, Objective, Status, compilation, rows


@pytest.mark.parametrize("count", [1, 255, 256, 5000])
def test_no_call_reads_an_array_after_it_returns(key, layer, classifier, x, count):
    busy, data = jnp.ones((1000, 1000)), np.resize(x, (count, 64))
    calls = [
        lambda m, x: jaxae.encode(m, x),
        lambda m, x: jaxae.restore(m, x),
        lambda m, x: jaxae.anomaly_score(m, x),
        lambda m, x: jaxae.logits(classifier, x),
        lambda m, x: jaxae.loss(key, m, x),
        lambda m, x: jaxae.map_layers(reconstruction, m, x),
        lambda m, x: jax.vmap(lambda s: jaxae.corrupt(key, x, s))(np.float32([0.1])),
        lambda m, x: jax.vmap(lambda k: jaxae.loss(k, m, x))(key[None]),
    ]
    for call in calls:
        expected, model = jax.device_get(call(layer, data)), jax.tree.map(aligned, layer)
        buffer, _ = aligned(data), busy @ busy  # keeps the device at work, so that it reads late
        result = call(model, buffer)
        for array in (buffer, *jax.tree.leaves(model)):
            array[:] = 0
        assert_equal(result, expected)


def aligned(array):
    """A copy that JAX on a CPU will use in place."""
    copy = rows.empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def reconstruction(layer, x):
    return jaxae.reconstruct(layer, x)


@pytest.mark.parametrize("scale", [1e-3, 255])
def test_tied_weights_train_or_ask_for_scaling(key, x, scale):
    for trainer in (
        jaxae.init,
        jaxae.pretrain,
        lambda k, x, *a, **o: jaxae.fit_layers(k, x[None], *a, **o),
    ):
        with pytest.raises(ValueError, match="scale x"):
            trainer(key, x * scale, 32, tied=True, output="linear")
    stack, _ = jaxae.pretrain(key, x * scale, 32, tied=True, activation="relu", output="relu")
    assert unexplained(stack, x * scale) < 0.1


@pytest.mark.parametrize("solver", [Adam(), LBFGS(60)], ids=["adam", "lbfgs"])
def test_a_run_no_better_than_the_mean_says_so(key, layer, x, y, solver):
    with pytest.warns(UserWarning, match="learnt nothing.*weight_decay"):
        model, history = jaxae.fit(key, layer, x, Objective(weight_decay=1), solver)
    assert history.status == Status.LEARNT_NOTHING
    assert unexplained(model, x) > 0.99
    with pytest.warns(UserWarning, match=r"\(head\) learnt nothing"):
        assert jaxae.fit_head(key, model, x, y, solver)[1].status == Status.LEARNT_NOTHING


def test_sweeps_and_layers_name_the_cases_that_learnt_nothing(key, layer, x):
    def run(key, x, decay):
        return jaxae.fit(key, layer, x, Objective(weight_decay=decay), Adam(steps=200))[0]

    with pytest.warns(UserWarning, match=r"cases \[1\] learnt nothing"):
        assert not jaxae.sweep(run, {"decay": [0, 1]}, x).diverged.any()
    with pytest.warns(UserWarning, match=r"xs\[1\] learnt nothing"):
        jaxae.fit_layers(key, np.stack([x, x / 1000]), 8, Objective(weight_decay=1e-3))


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


def test_a_column_that_float32_would_flatten_is_refused(key, layer, x, y):
    data = x.astype(float)
    data[:, 5] += 1.7e9
    for call in (
        lambda: jaxae.pretrain(key, data, 8, output="linear"),
        lambda: jaxae.fit_head(key, (), data, y),
        lambda: jaxae.fit_head(key, layer, data, y),
        lambda: jaxae.sweep(jaxae.fit_detector, {}, data),
    ):
        with pytest.raises(ValueError, match=r"column 5 .* subtract its mean"):
            call()
    data[:, 5] = 1.7e9 + 1e6 * x[:, 5]  # months of seconds
    data[:, 6] = 1 - 1e-9 * x[:, 6]  # nothing, beside the other columns
    jaxae.init(key, data, 8)


@pytest.mark.usefixtures("float64")
def test_float64_trains_with_a_large_offset(key, x):
    data = x.astype(float) + 1e6
    assert unexplained(jaxae.pretrain(key, data, 32, output="linear")[0], data) < 0.05


def test_a_seldom_observed_column_is_filled_with_its_own_values(key):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(21_000, 5)).astype("f")
    unsampled = np.setdiff1d(range(len(data)), rows.sample(np.arange(len(data))[:, None], 4096))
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


@pytest.mark.parametrize(
    "settings",
    [{"sparsity_weight": 3.0}, {"corruption": 30.0}, {"weight_decay": -1.0}],
    ids=str,
)
def test_what_a_plain_loss_refuses_is_nan_when_traced(key, x, settings):
    model, objective = jaxae.init(key, x, 16, activation="relu"), Objective(**settings)
    with pytest.raises(ValueError, match=next(iter(settings))):
        jaxae.loss(key, model, x, objective)
    value, gradient = jax.jit(jax.value_and_grad(jaxae.loss, 1))(key, model, x, objective)
    assert np.isnan(value)
    assert np.isnan(gradient.encoder.w).any()


def test_multi_label_targets_are_not_told_to_take_an_argmax(key, x, y):
    with pytest.raises(ValueError, match="one head for each column"):
        jaxae.fit_head(key, (), x, np.c_[y > 4, y % 2])


def test_pytorch_tensors(layer, x):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)  # sixteenths are exact
    assert_equal(jaxae.encode(layer, tensor), jaxae.encode(layer, x))


def test_an_option_that_xla_has_dropped_is_left_out():
    assert compilation.jit({"xla_since_dropped": True} | compilation.HOT)(jnp.negative)(1) == -1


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
