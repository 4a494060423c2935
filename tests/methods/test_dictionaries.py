import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, assert_equal, may_learn_nothing, sparse_rows, unexplained
from scipy.optimize import linear_sum_assignment

import jaxae
from jaxae import Adam, Objective

KINDS = ["top-k", "batch-top-k", "matryoshka", "jump-relu", "l1"]
ROWS, FEATURES = sparse_rows(24_000)
X, TEST = ROWS[:20_000], ROWS[20_000:]
SOLVER = Adam(steps=400, batch_size=128)


def fit(x, kind="top-k", solver=SOLVER, **options):
    return jaxae.fit_dictionary(jax.random.key(0), x, 64, k=4, kind=kind, solver=solver, **options)


@functools.cache
def fitted(kind="top-k"):
    return fit(X, kind)[0]


def recovery(model):
    cosines = FEATURES @ np.asarray(model.decoder.w).T
    return cosines[linear_sum_assignment(-cosines)].mean()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_finds_the_features_with_k_latents_on(kind, tmp_path):
    model = fitted(kind)
    h = np.asarray(jaxae.encode(model, TEST))
    assert (h > 0).sum(1).mean() == pytest.approx(4, rel=0.06)
    assert h.min() == 0
    assert (h.max(0) == 0).sum() <= 1
    assert unexplained(model, TEST) < 0.2
    # A Matryoshka's first latents must each stand for several of these unrelated features.
    # Top-k gets 0.94 to 0.98, by the seed and the rounding.
    assert recovery(model) > {"top-k": 0.92, "matryoshka": 0.8}.get(kind, 0.89)
    np.testing.assert_allclose(np.linalg.norm(model.decoder.w, axis=1), 1, 1e-5)
    assert_close(jaxae.encode(model, TEST[7]), h[7])  # no row depends on the others
    jaxae.save(tmp_path / "model", model)
    assert_equal(jaxae.load(tmp_path / "model"), model)


def test_top_k_usually_finds_nearly_every_feature():
    solver, keys = Adam(steps=1000, batch_size=128), map(jax.random.key, range(3))
    models = [jaxae.fit_dictionary(key, X, 64, k=4, solver=solver)[0] for key in keys]
    assert np.median(list(map(recovery, models))) > 0.95


def test_only_jump_relu_has_a_threshold_for_each_latent():
    spreads = [np.ptp(fitted(kind).encoder.activation.threshold) for kind in KINDS[1:4]]
    assert spreads[:2] == [0, 0]
    assert spreads[2] > 0.02
    assert fitted("l1").encoder.activation == "relu"


def test_the_first_latents_of_a_matryoshka_work_alone():
    def error(model):
        z = jaxae.decode(model, jaxae.encode(model, TEST) * (np.arange(64) < 16))
        return ((z - TEST) ** 2).mean()

    assert error(fitted("matryoshka")) < 0.85 * error(fitted("batch-top-k"))


@pytest.mark.parametrize("kind", ["top-k", "jump-relu", "l1"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 300)])
def test_units_do_not_matter(kind, scale, offset):
    model, _ = fit(scale * X + offset, kind)
    expected = unexplained(fitted(kind), TEST)
    assert unexplained(model, scale * TEST + offset) == pytest.approx(expected, abs=0.02)


def with_huge_rows(x, size, alike):
    noise = np.random.default_rng(1).normal(size=x[::64].shape)
    x = x.copy()
    x[::64] += size * (noise[0] if alike else noise)
    return x


@pytest.mark.parametrize("kind", ["top-k", "batch-top-k"])
@pytest.mark.parametrize(("size", "alike"), [(10, True), (10, False), (1e5, False)])
def test_huge_rows_neither_harm_the_rest_nor_flatter_the_metrics(kind, size, alike):
    model, _ = fit(with_huge_rows(X, size, alike), kind)
    assert unexplained(model, TEST) < unexplained(fitted(kind), TEST) + 0.015
    metrics = jaxae.dictionary_metrics(model, with_huge_rows(TEST, size, alike))
    rest = np.delete(TEST, np.s_[::64], 0)
    assert metrics["explained_variance"] == pytest.approx(1 - unexplained(model, rest), abs=1e-4)
    assert metrics["huge_rows"] == pytest.approx(1 - len(rest) / len(TEST), abs=1e-5)


def test_a_fifth_of_the_rows_may_be_huge_or_most_may_be_padding():
    model, short, padded = fitted(), TEST.copy(), np.zeros((20 * len(TEST), 32), "f")
    short[::5] += 100
    padded[::20] = TEST
    for x, usual in ((short, np.delete(TEST, np.s_[::5], 0)), (padded, padded)):
        found = jaxae.dictionary_metrics(model, x)["explained_variance"]
        assert found == pytest.approx(1 - unexplained(model, usual), rel=1e-3)


def test_a_stream_that_starts_small_has_the_metrics_of_an_array():
    pieces = [X.mean(0) + (X[:5000] - X.mean(0)) / 10, X]
    expected = jaxae.dictionary_metrics(fitted(), np.concatenate(pieces))
    assert_close(jaxae.dictionary_metrics(fitted(), iter(pieces)), expected)
    assert np.isnan(jaxae.dictionary_metrics(fitted(), X[:1])["explained_variance"])


def test_every_form_of_data(on_disk, tmp_path):
    assert_equal(fit(X.reshape(-1, 32, 32))[0], fitted())  # though it is shaped as images are
    assert_equal(fit(on_disk(X))[0], fitted())
    assert_equal(fit(tmp_path / "x.npy")[0], fitted())
    rounded = X.astype(jnp.bfloat16)
    assert_equal(fit(rounded)[0], fit(rounded.astype("f"))[0])
    pieces = np.split(rounded.reshape(-1, 25, 32, 32), 25)
    for stream in (pieces, iter(3 * pieces)):
        assert unexplained(fit(stream)[0], TEST) < unexplained(fitted(), TEST) + 0.02


def test_padding_of_no_weight_is_not_learnt():
    padded = np.concatenate([X.reshape(-1, 20, 32), np.full((1000, 12, 32), 3, "f")], 1)
    model, _ = fit(padded, "batch-top-k", sample_weight=np.tile(np.arange(32) < 20, (1000, 1)))
    assert unexplained(model, TEST) < unexplained(fitted("batch-top-k"), TEST) + 0.02


@pytest.mark.parametrize("kind", ["top-k", "l1"])
def test_a_transcoder_predicts_its_target(kind):
    mixing = 1000 * np.random.default_rng(0).normal(size=(32, 20)).astype("f")
    model, _ = fit(X, kind, target=X @ mixing, validation=(TEST, TEST @ mixing))
    error = np.asarray(jaxae.reconstruct(model, TEST)) - TEST @ mixing
    explained = 1 - (error**2).mean() / (TEST @ mixing).var(0).mean()
    metrics = jaxae.dictionary_metrics(model, TEST, target=TEST @ mixing)
    assert metrics["explained_variance"] == pytest.approx(explained, abs=1e-4)
    assert explained > 0.75
    np.testing.assert_allclose(np.linalg.norm(model.decoder.w, axis=1), 1, 1e-5)


@pytest.mark.parametrize("kind", ["top-k", "batch-top-k"])
def test_one_stream_trains_several_layers(kind):
    def layers(x):
        return np.stack([x, 1e4 * x[:, ::-1]], 1)

    seen = []
    stream = map(layers, np.split(np.tile(X, (3, 1)), 30))
    models, history = fit(stream, kind, layers=2, validation=layers(TEST), callback=seen.append)
    for i in range(2):
        assert unexplained(models[i], layers(TEST)[:, i]) < unexplained(fitted(kind), TEST) + 0.02
    assert jax.tree.structure(seen[0].model) == jax.tree.structure(models)
    assert history.terms["reconstruction 1"][0] > 1e6 * history.terms["reconstruction 0"][0]


def test_sweeps_and_vmap():
    def run(key, x, rate):
        solver = SOLVER.replace(learning_rate=rate)
        model, _ = jaxae.fit_dictionary(key, x, 64, k=4, kind="jump-relu", solver=solver)
        return jaxae.dictionary_metrics(model, x[:4000])

    expected = jaxae.dictionary_metrics(fitted("jump-relu"), X[:4000])["explained_variance"]
    low, usual = jaxae.sweep(run, {"rate": [1e-4, 0.018]}, X).table()["explained_variance"]
    assert low + 0.1 < usual == pytest.approx(float(expected), abs=0.02)
    models, _ = jax.vmap(fit)(np.stack([X, -X]))
    assert unexplained(models[1], -TEST) < unexplained(fitted(), TEST) + 0.02


@pytest.mark.parametrize("kind", ["top-k", "matryoshka"])
@may_learn_nothing
def test_a_mesh_changes_nothing(key, kind):
    x = np.tile(X[:2000], 4)  # wide enough for the sparse products

    def run(mesh):
        solver = Adam(steps=6, batch_size=64)
        return jaxae.fit_dictionary(key, x, 1024, k=4, kind=kind, solver=solver, mesh=mesh)[1].loss

    assert_close(run(jax.make_mesh((len(jax.devices()),), ("rows",))), run(None), 0.01)


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    fit(X, "l1", checkpoint=tmp_path, callback=lambda report: report.step > 100)
    assert_equal(fit(X, "l1", checkpoint=tmp_path)[0], fitted("l1"))


def test_an_optax_optimizer_keeps_unit_norms():
    model, _ = fit(X, "batch-top-k", jaxae.Optax(optimizer=optax.adam(0.01), steps=600))
    np.testing.assert_allclose(np.linalg.norm(model.decoder.w, axis=1), 1, 1e-5)
    assert unexplained(model, TEST) < 0.25


def test_the_other_trainers_share_the_gains(key):
    x, options = with_huge_rows(X, 10, False) / 1000, {"activation": "top-k", "k": 4}
    (greedy,), _ = jaxae.pretrain(key, x, 64, solver=SOLVER, output="linear", **options)
    start = jaxae.init(key, x, 64, output="linear", **options)
    for model in (greedy, jaxae.fit(key, start, x, solver=SOLVER)[0]):
        assert unexplained(model, TEST / 1000) < unexplained(fitted(), TEST) + 0.02
        np.testing.assert_allclose(np.linalg.norm(model.decoder.w, axis=1), 1, 1e-5)


def test_revival_has_the_units_of_the_error(key):
    model = fitted()
    model = model.replace(encoder=model.encoder.replace(b=model.encoder.b.at[:8].add(-9)))
    rescaled = jaxae.Autoencoder(
        model.encoder.replace(w=7000 * model.encoder.w, b=7 * model.encoder.b),
        model.decoder.replace(w=model.decoder.w / 7000, b=model.decoder.b / 1000),
    )
    term = jaxae.loss_terms(key, model, TEST)["revival"]
    assert term > 0
    assert_close(1e6 * jaxae.loss_terms(key, rescaled, TEST / 1000)["revival"], term)


def test_l1_cannot_be_evaded_by_growing_the_decoder(key):
    model, objective = fitted("l1"), Objective(l1=0.1)
    grown = jaxae.Autoencoder(
        jax.tree.map(lambda a: a / 10, model.encoder), model.decoder.replace(w=10 * model.decoder.w)
    )
    assert_close(*(jaxae.loss_terms(key, m, TEST, objective) for m in (model, grown)))


def test_more_latents_than_distinct_rows(key):
    x = np.tile(X[:20], (5, 1))
    model, _ = jaxae.fit_dictionary(key, x, 64, k=4, solver=SOLVER)
    assert unexplained(model, x) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "gated"}, "unknown kind.*jump-relu"),
        ({"k": 65}, "lower k"),
        ({"k": 0.5}, "k must be a whole number"),
        ({"solver": jaxae.LBFGS()}, "minibatches"),
        ({"layers": 3}, r"x must be \[..., rows, 3, features\]"),
        ({"target": np.arange(len(X))}, "labels or tokens"),
        ({"target": X * np.nan}, "target has NaN"),
        ({"x": X * 1e18}, "scale it"),
        ({"x": X * 1e-20}, "scale it"),
        ({"target": X[:, :5], "validation": TEST}, "validation must be a tuple"),
        ({"validation": TEST[:, :5]}, "5 features"),
    ],
)
def test_mistakes_are_named(key, options, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit_dictionary(key, **{"x": X, "latents": 64, "k": 4} | options)
