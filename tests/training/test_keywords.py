"""`sample_weight`, `validation`, `callback` and `target`, on every trainer."""

import jax
import numpy as np
import pytest
from reference import approx, assert_close, assert_equal, may_learn_nothing

import jaxae
from jaxae import LBFGS, Adam, Objective, Status

SPARSE = Objective(sparsity_weight=1.0, weight_decay=1e-3)
NAMES = "fit", "pretrain", "fit_head", "finetune", "fit_layers", "fit_detector"


@pytest.fixture
def train(request, key, layer, stack, classifier):
    """Any trainer, as train(x, y, solver, held_out=(x, y), ...) -> (model, its last history)."""

    def run(x, y, solver, held_out=None, **options):
        rows, pair = ({"validation": part} for part in (held_out and held_out[0], held_out))
        match request.param:
            case "fit":
                return jaxae.fit(key, layer, x, SPARSE, solver, **rows, **options)
            case "pretrain":
                model, histories = jaxae.pretrain(
                    key, x, (16, 16), SPARSE, solver, **rows, **options
                )
                return model, histories[-1]
            case "fit_head":
                return jaxae.fit_head(key, stack, x, y, solver, num_classes=10, **pair, **options)
            case "finetune":
                return jaxae.finetune(key, classifier, x, y, solver, **pair, **options)
            case "fit_layers":
                rows = {"validation": held_out and held_out[0][None]}
                model, history = jaxae.fit_layers(
                    key, x[None], 16, SPARSE, solver, **rows, **options
                )
            case "fit_detector":
                model, history = jaxae.fit_detector(
                    key, x, (16,), (0.5,), solver, contamination=0, **rows, **options
                )
        return model, jax.tree.map(lambda leaf: leaf[-1], history)

    return run


every_trainer = pytest.mark.parametrize("train", NAMES, indirect=True)


@may_learn_nothing
@pytest.mark.parametrize("train", NAMES[:-1], indirect=True)
def test_whole_weights_train_as_repeated_rows_do(train, x, y):
    weight, solver = np.arange(len(x)) % 3, Adam(steps=20, batch_size=512)
    expected, _ = train(x.repeat(weight, 0), y.repeat(weight), solver)
    assert_close(train(x, y, solver, sample_weight=weight)[0], expected, 2e-3)


@every_trainer
def test_rows_that_weigh_nothing_have_no_effect(train, x, y):
    weight = np.arange(len(x)) % 2
    others = np.where(weight[:, None], x, 1 - x), np.where(weight, y, 0)
    results = [train(*rows, Adam(steps=200), sample_weight=weight) for rows in ((x, y), others)]
    assert_equal(*results)


@pytest.mark.parametrize("solver", [Adam(), LBFGS(200)], ids=["adam", "lbfgs"])
def test_very_uneven_weights_reach_their_optimum(key, layer, digits, solver):
    weight = np.where(np.arange(len(digits.x)) % 100, 1, 500)
    repeated = digits.x.repeat(weight, 0)
    weighed, _ = jaxae.fit(key, layer, digits.x, SPARSE, solver, sample_weight=weight)
    plain, _ = jaxae.fit(key, layer, repeated)
    best, _ = jaxae.fit(key, layer, repeated, SPARSE)
    ours, optimum, other = (jaxae.loss(key, m, repeated, SPARSE) for m in (weighed, best, plain))
    assert ours < 1.03 * optimum < 0.8 * other


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (np.ones(300), "one weight a row"),
        (-np.ones(301), "at least 0"),
        (np.zeros(301), "is 0"),
        (np.full(301, np.nan), "finite"),
    ],
)
def test_bad_weights(key, layer, x, weight, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit(key, layer, x, sample_weight=weight)


@may_learn_nothing
@every_trainer
def test_validation_stops_a_run_that_only_does_harm(train, x, y):
    held_out = (1 - x[:, ::-1]) ** 2, (y + 1) % 10
    _, history = train(x, y, Adam(steps=2000), held_out, patience=2)
    assert history.steps < 2000
    assert history.status in (Status.STOPPED_EARLY, Status.LEARNT_NOTHING)
    assert np.isfinite(history.validation[history.steps - 1])


@pytest.mark.parametrize("solver", [Adam(), LBFGS()], ids=["adam", "lbfgs"])
def test_an_autoencoder_that_overfits_returns_its_best_weights(key, layer, digits, solver):
    rows, held_out = digits.x[:40], digits.x[40:341]
    model, history = jaxae.fit(key, layer, rows, solver=solver, validation=held_out, patience=3)
    assert history.status == Status.STOPPED_EARLY
    assert float(jaxae.loss(key, model, held_out)) == approx(np.nanmin(history.validation), 1e-4)
    last, _ = jaxae.fit(key, layer, rows, solver=solver)
    assert jaxae.loss(key, model, held_out) < 0.9 * jaxae.loss(key, last, held_out)


@every_trainer
def test_a_callback_watches_and_stops(train, x, y):
    reports = []

    def callback(report):
        reports.append(report)
        return report.step >= 128 or report.step  # a number is no request to stop

    _, history = train(x, y, Adam(steps=200), (x, y), callback=callback)
    assert (history.steps, history.status) == (128, Status.STOPPED_BY_CALLBACK)
    first, last = reports[-2:]
    assert (first.step, last.step) == (64, 128)
    assert last.metrics.keys() == {"loss", "validation", *history.terms}
    assert last.metrics["loss"] == approx(history.loss[64:128].mean(), 1e-5)
    inputs = jaxae.encode(reports[1].model, x) if last.stage == "layer 2" else x
    assert jaxae.encode(last.model, inputs).ndim == 2


def test_a_stopped_run_returns_the_model_reported_and_can_go_on(tmp_path, key, layer, x):
    reports, solver = [], Adam(steps=200)
    model, _ = jaxae.fit(
        key,
        layer,
        x,
        SPARSE,
        solver,
        checkpoint=tmp_path,
        callback=lambda r: reports.append(r) or True,
    )
    assert_close(model, reports[0].model, 1e-5)
    assert_equal(
        *(jaxae.fit(key, layer, x, SPARSE, solver, checkpoint=c) for c in (tmp_path, None))
    )
    with pytest.raises(ValueError, match="callback cannot be run under jit"):
        jax.jit(lambda x: jaxae.fit(key, layer, x, callback=print))(x)


@pytest.mark.parametrize("solver", [Adam(), LBFGS()], ids=["adam", "lbfgs"])
def test_a_target_gives_least_squares(key, x, solver):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(7, 43, 6))
    target = 1000 * (inputs @ rng.normal(size=(6, 2)) + rng.normal(size=(7, 43, 2)))
    start = jaxae.init(key, inputs, 4, activation="linear", output="linear", target=target)
    model, _ = jaxae.fit(
        key, start, inputs, solver=solver, target=target, validation=(inputs, target)
    )
    design = np.c_[inputs.reshape(-1, 6), np.ones(301)]
    residuals = np.linalg.lstsq(design, target.reshape(-1, 2))[1].sum()
    assert float(jaxae.loss(key, model, inputs, target=target)) == approx(residuals / 602, 1e-3)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda x: x[1:], "301 rows but target has 300"),
        (lambda x: x[:, 0], "model has 64 outputs"),
        (lambda x: 2 * x, "target ranges from 0 to 2"),
        (lambda x: x * np.nan, "target has NaN"),
    ],
)
def test_bad_targets(key, layer, x, target, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit(key, layer, x, target=target(x))


def test_a_target_is_never_dropped_unnoticed(key, layer, x):
    with pytest.raises(ValueError, match="pass a target as target="):
        jaxae.fit(key, layer, (x, 1 - x))
    for validation in (x, [x, 1 - x]):
        with pytest.raises(ValueError, match=r"validation must be a tuple"):
            jaxae.fit(key, layer, x, target=1 - x, validation=validation)
    with pytest.raises(ValueError, match="each step needs"):
        jaxae.step(jaxae.init_state(key, layer, x, target=1 - x), x)


def test_rows_that_weigh_nothing_do_not_set_the_start(key, x):
    wild, weight = np.r_[x, np.full((20, 64), -9999)], np.arange(321) < 301
    assert_close(jaxae.init(key, wild, 16, sample_weight=weight), jaxae.init(key, x, 16))


def test_a_recipe_takes_validation_rows_in_the_datas_units(key, digits):
    x, y = 16 * digits.x + np.random.default_rng(0).normal(3, 1, digits.x.shape), digits.y
    data = jaxae.datasets.Dataset(x[:500], y[:500], x[500:900], y[500:900], None)
    recipe = jaxae.recipes.Recipe((16,), Objective(), {}, {}, {})
    metrics = jaxae.recipes.train(key, data, recipe, validation=(x[900:], y[900:])).metrics
    assert metrics["test_accuracy"] > 0.85
