import ast
import inspect

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from reference import approx, assert_close, assert_equal, may_learn_nothing
from scipy.special import expit, log_softmax, softmax
from sklearn.neighbors import kneighbors_graph

import jaxae
from jaxae import Adam, Status
from jaxae.core import Batch
from jaxae.data import tables
from jaxae.methods.ladder import fitting, network, scaling
from jaxae.methods.ladder.neighbours import ratio_cut
from jaxae.training import pilots

SHORT = Adam(steps=400, learning_rate=0.02)


def some_of_each(y, count):
    order = np.random.default_rng(0).permutation(len(y))
    return np.concatenate([order[y[order] == label][:count] for label in np.unique(y)])


def accuracy(model, x, y):
    return (np.asarray(jaxae.predict(model, x)) == y).mean()


@pytest.fixture(scope="module")
def few(digits):
    known = some_of_each(digits.y, 5)
    return digits.x[known], digits.y[known]


@pytest.fixture(scope="module")
def trained(key, digits, few):
    return jaxae.fit_ladder(key, *few, digits.x, SHORT, hidden=(64, 32))


def test_unlabelled_rows_halve_the_error(key, digits, few):
    model, history = jaxae.fit_ladder(key, *few, digits.x)
    alone, _ = jaxae.fit_head(key, (), *few)
    ours, linear = (1 - accuracy(m, digits.x_test, digits.y_test) for m in (model, alone))
    assert ours < 0.5 * linear
    assert history.status == Status.FINISHED
    np.testing.assert_allclose(sum(history.terms.values()), history.loss, rtol=1e-5)


def test_the_result_is_an_ordinary_classifier(trained, digits, tmp_path):
    model, x = trained[0], digits.x_test
    assert type(model) is jaxae.Classifier
    np.testing.assert_allclose(jaxae.logits(model, x[3]), jaxae.logits(model, x)[3], atol=1e-4)
    jaxae.save(tmp_path / "model", model)
    assert_equal(jaxae.load(tmp_path / "model"), model)
    with pytest.raises(ValueError, match="scale x as the training rows were"):
        jaxae.predict(model, 255 * x)


def random_problem():
    rng, widths = np.random.default_rng(0), (5, 7, 4, 3)
    model = fitting._start(np.uint32(0), np.ones(3, "f"), widths)
    model = jax.tree.map(lambda a: a + rng.normal(0, 0.3, a.shape).astype("f"), model)
    x = rng.normal(3, [1, 10, 0.1, 1, 5], (1024, 5)).astype("f")
    prior = np.array([0.5, 0.3, 0.2], "f")
    return model, network.LadderLoss(prior, scaling.scaling_of(x), x, 10, 0.4, 2.0, 1.5), x


def batch_of(x, target, first_seed):
    seeds = first_seed + np.arange(len(x), dtype=np.uint32)
    return Batch(x, target, np.full(len(x), 1 / len(x), "f"), seeds, step=2)


def by_hand(model, loss, x, noise=lambda depth, width: 0, moments=None):
    """The logits, each layer's z, and its moments."""
    low, high, centre, gain = loss.scaling
    h = (x.astype(float).clip(low, high) - centre) * gain + loss.corruption * noise(0, x.shape[1])
    zs, found = [h], []
    for i, layer in enumerate(model.layers):
        a = h @ np.asarray(layer.w)
        found.append(moments[i] if moments else (a.mean(0), a.std(0)))
        zs.append((a - found[i][0]) / found[i][1] + network.HIDDEN_NOISE * noise(i + 1, a.shape[1]))
        h = np.maximum(zs[-1] + layer.b, 0)
    return np.asarray(model.gain * (zs[-1] + layer.b)), zs, found


def test_the_loss_is_the_documented_one():
    model, loss, x = random_problem()
    y = np.array([0, 1, 2, 0, 1, 0])
    known, rest = batch_of(x[:6], y, 0), batch_of(x[6:50], None, 100)
    terms = loss(model, known.replace(unlabelled=rest))[1].terms

    clean_logits, clean, _ = by_hand(model, loss, rest.x)
    logits, noisy, moments = by_hand(model, loss, rest.x, lambda i, n: np.asarray(rest.noise(n, i)))
    scores = by_hand(model, loss, known.x, lambda i, n: np.asarray(known.noise(n, i)), moments)[0]
    labels = (1 - network.SMOOTHING) * np.eye(3)[y] + network.SMOOTHING * loss.prior
    assert terms["cross_entropy"] == approx(-(labels * log_softmax(scores, 1)).sum(1).mean(), 1e-4)

    guess = softmax(clean_logits / network.TEMPERATURE, 1)
    mismatch = -(guess * log_softmax(logits, 1)).sum(1).mean()
    assert terms["consistency"] == approx(1.5 * 2 / (10 * network.RAMP) * mismatch, 1e-4)

    u, total, costs = softmax(logits, 1), 0, [1, *network.UPPER_COSTS, network.UPPER_COSTS[1]]
    for depth in (3, 2, 1, 0):
        u = (u - u.mean(0)) / u.std(0)
        curves = np.asarray(model.laterals[depth])
        mean, trust = (a * expit(b * u + c) + d * u + e for a, b, c, d, e in curves)
        denoised = trust * noisy[depth] + (1 - trust) * mean
        total += costs[depth] * ((denoised - clean[depth]) ** 2).sum(1).mean()
        u = denoised @ np.asarray(model.decoders[depth - 1].w) if depth else None
    assert terms["denoising"] == approx(2 * total, 1e-4)


def test_folding_keeps_the_clean_path():
    model, loss, x = random_problem()
    folded = jaxae.logits(loss.finished(model, {}), x)
    np.testing.assert_allclose(folded, by_hand(model, loss, x)[0], atol=1e-3)


def test_the_network_is_made_of_public_pieces():
    public = {
        id(getattr(module, name)) for module in (jaxae, jaxae.core) for name in module.__all__
    }
    ours = [
        alias.name
        for node in ast.walk(ast.parse(inspect.getsource(network)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxae")
        for alias in node.names
    ]
    assert ours
    assert {id(getattr(network, name)) for name in ours} <= public


def test_any_units_and_wild_values(key, digits, few, trained):
    def table(x):
        return ((x - 3) * np.geomspace(1e-3, 1e3, 64)).astype("f")

    rest = table(digits.x)
    rest[::100, ::2] = -1e7
    model, _ = jaxae.fit_ladder(key, table(few[0]), few[1], rest, SHORT, hidden=(64, 32))
    usual = accuracy(trained[0], digits.x_test, digits.y_test)
    assert accuracy(model, table(digits.x_test), digits.y_test) > usual - 0.04


@pytest.mark.parametrize("counts", [(38, 2), (20, 20)])
def test_a_rare_class_neither_vanishes_nor_swells(key, counts):
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.05).astype(int)
    x = rng.normal(2.5 * y[:, None] * (np.arange(8) < 4)) * np.geomspace(0.01, 100, 8)
    known = np.concatenate([np.flatnonzero(y == c)[:count] for c, count in enumerate(counts)])
    model, _ = jaxae.fit_ladder(key, x[known], y[known], x, Adam(steps=1000), hidden=(32, 16))
    assert min(accuracy(model, x[y == c], c) for c in (0, 1)) > 0.85


def test_all_labels_with_validation_and_a_callback(key, digits):
    reports, held_out = [], (digits.x_test, digits.y_test)
    model, history = jaxae.fit_ladder(
        key,
        digits.x,
        digits.y,
        None,
        SHORT,
        hidden=64,
        validation=held_out,
        callback=reports.append,
    )
    assert accuracy(model, *held_out) > 0.95
    assert {type(report.model) for report in reports} == {jaxae.Classifier}
    log_p = log_softmax(np.asarray(jaxae.logits(model, held_out[0])), 1)
    best = -log_p[np.arange(len(log_p)), held_out[1]].mean()
    assert np.nanmin(history.validation) == approx(best, 1e-3)


def test_a_resumed_run_is_the_same_run(key, digits, few, trained, tmp_path):
    def run(**options):
        return jaxae.fit_ladder(key, *few, digits.x, SHORT, hidden=(64, 32), **options)[0]

    def interrupt(report):
        return report.step > 100

    run(checkpoint=tmp_path, callback=interrupt)
    assert_equal(run(checkpoint=tmp_path), trained[0])


def test_a_stream_of_unlabelled_rows(key, digits, few):
    stream = (digits.x for _ in range(1000))
    model, _ = jaxae.fit_ladder(key, *few, stream, SHORT, hidden=(64, 32))
    assert accuracy(model, digits.x_test, digits.y_test) > 0.85


@may_learn_nothing
def test_it_composes_with_jit_and_optax(key, x, y):
    def run(x, y, rest, corruption):
        solver = jaxae.Optax(optimizer=optax.sgd(1e-3), steps=3)
        options = {"hidden": 8, "num_classes": 10, "corruption": corruption}
        return jaxae.fit_ladder(key, x, y, rest, solver, **options)[0]

    arguments = x[:100], y[:100], x[100:], 0.3
    assert_close(jax.jit(run)(*arguments), run(*arguments), 1e-2)


def test_mistakes_are_named(key, x, y):
    frame = pd.DataFrame(x).add_prefix("p")
    for arguments, options, message in [
        ((x, y - 1), {}, "label -1"),
        ((x, None), {}, "y is missing"),
        ((x, y, x[:, :5]), {}, "unlabelled has 5"),
        ((x[:20], y[:20], 255 * x), {}, "scale them alike"),
        ((255 * x, y, x), {}, "scale them alike"),
        ((frame, y, frame.iloc[:, ::-1]), {}, "unlabelled has the columns"),
        ((x, y, np.where(x > 0.9, np.nan, x)), {}, "unlabelled has NaN"),
        ((0 * x, y), {}, "every row of x is the same"),
        ((x, y, None, jaxae.LBFGS()), {}, "use Adam"),
        ((x, y), {"denoising": -1}, "denoising must be at least 0"),
        ((x, y), {"noise": 1}, "unknown keyword 'noise'"),
        ((x, y), {"hidden": ()}, "hidden is empty"),
        ((x, y), {"validation": x}, "validation must be a pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxae.fit_ladder(key, *arguments, **options)


def test_overlapping_classes_get_no_false_confidence(key):
    rng = np.random.default_rng(0)
    y = (rng.random(2000) < 0.3).astype(int)
    x = rng.normal(0.7 * y[:, None] * (np.arange(8) < 3))

    def log_loss(**options):
        solver = Adam(steps=1000)
        model, _ = jaxae.fit_ladder(key, x[:100], y[:100], x, solver, hidden=(32, 16), **options)
        return -log_softmax(np.asarray(jaxae.logits(model, x)), 1)[np.arange(len(y)), y].mean()

    assert log_loss() < 0.85 * log_loss(corruption=0.38, consistency=1.5)


def test_the_ratio_cut_is_that_of_scikit_learns_neighbours():
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(200, 5)), rng.integers(3, size=200)
    graph = kneighbors_graph(z, 10, mode="distance")
    graph.data = np.exp(-2 * graph.data**2 / np.median(graph.data**2))
    ties = graph.toarray() / graph.sum() * len(z)
    cuts = [ties[y == c][:, y != c].sum() / (y == c).sum() for c in range(3)]
    assert ratio_cut(z, y, 3) == approx(np.mean(cuts), 1e-9)
    assert ratio_cut(1e3 * z, y, 4) == approx(np.mean([*cuts, 1]), 1e-9)


@pytest.mark.parametrize("copies", [1, 12])
def test_the_ratio_cut_faults_a_split_cluster_and_a_lost_class(digits, copies):
    x, y = (np.repeat(np.asarray(a)[:300], copies, 0) for a in (digits.x, digits.y))
    z = x - x.mean(0)
    side = z[:, 28] + z[:, 36] > np.median((z[:, 28] + z[:, 36])[y == 6])
    for wrong in np.where((y == 6) & side, 4, y), np.where(y == 9, 3, y), 0 * y:
        assert ratio_cut(z, wrong, 10) > 1.2 * ratio_cut(z, y, 10)


@pytest.mark.parametrize("best", range(3))
def test_the_pilot_of_least_cost_is_chosen(key, best):
    keys = []

    def cost(own):
        keys.append(own)
        return abs(len(keys) - 1 - best)

    assert pilots.best_key(key, cost, ()) is keys[best]
    assert len({tuple(np.asarray(jax.random.key_data(own))) for own in keys}) == 3


def test_a_long_run_with_few_labels_goes_on_from_its_best_pilot(monkeypatch, key, tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 4)).astype("f")
    x[::2] += 3
    y, second, reports, judged = np.arange(8) % 2, jax.random.fold_in(key, 1), [], []

    def run(key, **keywords):
        return jaxae.fit_ladder(key, x[:8], y, x, jaxae.Adam(steps=256), hidden=8, **keywords)

    def cut(z, guesses, classes):
        judged.append((guesses, ratio_cut(z, guesses, classes)))
        return len(judged) != 2

    plain, _ = run(second, callback=reports.append)
    monkeypatch.setattr(fitting.defaults, "FEWEST_PILOTED", 256)
    monkeypatch.setattr(fitting.defaults, "PILOT_STEPS", reports[0].step)
    monkeypatch.setattr(fitting, "ratio_cut", cut)
    under_jit = jax.jit(lambda key: run(key)[0])(second)
    np.testing.assert_allclose(under_jit.head.w, plain.head.w, atol=0.02)

    run(key, checkpoint=tmp_path, callback=lambda report: report.step >= 128)
    sample = tables.checked(x).sample(fitting.SAMPLE_ROWS).x
    np.testing.assert_array_equal(judged[1][0], jaxae.predict(reports[0].model, sample))
    assert 0 <= judged[1][1] < 0.5

    resumed, history = run(key, checkpoint=tmp_path)
    assert history.steps == 256
    np.testing.assert_array_equal(resumed.head.w, plain.head.w)
    with pytest.raises(ValueError, match="from another run"):
        run(jax.random.key(5), checkpoint=tmp_path)
    assert len(judged) == 3  # neither ran its pilots again
