import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import approx, assert_close, assert_equal, may_learn_nothing, unexplained

import jaxae
from jaxae import LBFGS, Adam, Objective, Status
from jaxae.data import compilation, tables

SPARSE = Objective(sparsity_weight=1.0, weight_decay=1e-3)
SOLVERS = pytest.mark.parametrize("solver", [Adam(steps=70), LBFGS(8)], ids=["adam", "lbfgs"])


def accuracy(model, x, y):
    return (np.asarray(jaxae.predict(model, x)) == y).mean()


def test_noise_is_fresh_at_each_step_and_the_target_is_clean(key):
    eye, ones = jnp.eye(64), np.ones((100, 64), "f")
    identity = jaxae.Autoencoder(*[jaxae.Dense(eye, jnp.zeros(64), "linear")] * 2)
    still = jaxae.Optax(steps=100, optimizer=optax.sgd(0.0))
    shares = np.asarray(jaxae.fit(key, identity, ones, Objective(0.25), still)[1].loss) / 32
    assert shares.mean() == pytest.approx(0.25, abs=0.003)
    assert float(shares.std()) == approx((0.25 * 0.75 / ones.size) ** 0.5, 0.3)


@pytest.mark.parametrize("in_runs", [False, True])
def test_rows_sorted_by_class_train_as_well(monkeypatch, on_disk, key, layer, digits, in_runs):
    shuffled = jaxae.fit(key, layer, digits.x, SPARSE)[0]
    monkeypatch.setattr(tables, "LARGE_BYTES", 0 if in_runs else 2**30)
    ordered = jaxae.fit(key, layer, on_disk(digits.x[np.argsort(digits.y)]), SPARSE)[0]
    first, second = (jaxae.loss(key, model, digits.x, SPARSE) for model in (shuffled, ordered))
    assert float(first) == approx(second, 0.01)


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_divergence_is_never_a_model_that_looks_fine(key, layer, x, rate):
    solver = Adam(learning_rate=rate, steps=70)
    with pytest.raises(ValueError, match=r"diverged.*learning rate"):
        jaxae.fit(key, layer, x, SPARSE, solver)
    model, history = jax.jit(jaxae.fit)(key, layer, x, SPARSE, solver)
    assert history.status == Status.DIVERGED
    assert np.isnan(model.encoder.w).all()


def test_mistakes_in_traced_values_are_marked(key, x):
    def status(x, beta):
        objective = Objective(sparsity_weight=beta)
        return jaxae.pretrain(key, x, 8, objective, Adam(steps=3), activation="relu")[1][0].status

    cases = np.stack([x, x, 255 * x, np.where(x == 1, np.nan, x)]), np.float32([0, 3, 0, 0])
    assert jax.jit(jax.vmap(status))(*cases).tolist() == [Status.FINISHED] + [Status.DIVERGED] * 3


def test_tied_weights_stay_one_matrix(key, x):
    stack, _ = jaxae.pretrain(key, x, 16, Objective(0.2), tied=True)
    assert [leaf.ndim for leaf in jax.tree.leaves(stack)] == [2, 1, 1]
    assert unexplained(stack, x) < 0.4


def test_upper_decoders_can_represent_their_codes(key, x):
    objective, units = Objective(error="cross_entropy"), ("relu", "sigmoid", "relu")
    stack, _ = jaxae.pretrain(key, x, (16,) * 3, objective, Adam(steps=5), activation=units)
    assert [layer.decoder.activation for layer in stack] == ["sigmoid", "linear", "sigmoid"]


def test_head_freezes_the_encoders_and_finetuning_starts_from_them(key, stack, classifier, x, y):
    assert_equal(classifier.encoders, tuple(layer.encoder for layer in stack))
    tuned, history = jaxae.finetune(key, classifier, x, y, LBFGS(30), weight_decay=0)
    start = optax.softmax_cross_entropy_with_integer_labels(jaxae.logits(classifier, x), y).mean()
    assert float(history.loss[0]) == approx(start, 1e-4)
    assert accuracy(tuned, x, y) > 0.99
    assert history.loss[history.steps - 1] < start / 10


def test_labels_from_one_in_a_column(key, stack, x, y):
    assert accuracy(jaxae.fit_head(key, stack, x, y[:, None] + 1)[0], x, y + 1) > 0.9


def test_early_stopping_returns_the_best_weights(key, classifier, x, y):
    wrong = np.random.default_rng(0).permutation(y)

    def run(labels, held_out):
        return jaxae.finetune(key, classifier, x, labels, validation=(x, held_out), patience=3)

    noisy = np.where(np.arange(len(y)) % 3, y, wrong)
    model, history = run(noisy, np.where(np.arange(len(y)) % 3 == 1, wrong, y))
    assert history.status == Status.STOPPED_EARLY
    assert history.steps < len(history.loss)
    held_out = np.where(np.arange(len(y)) % 3 == 1, wrong, y)
    loss = optax.softmax_cross_entropy_with_integer_labels(jaxae.logits(model, x), held_out).mean()
    assert float(loss) == approx(np.nanmin(history.validation), 1e-4)
    assert_close(jax.jit(run)(noisy, held_out), (model, history), 1e-2)


def test_unlabelled_rows_help(key, digits):
    x, y = digits.x[:40], digits.y[:40]
    model, _ = jaxae.fit_head(key, jaxae.init(key, digits.x, 64, activation="relu"), x, y)
    alone, _ = jaxae.finetune(key, model, x, y, dropout=0.1)
    helped, _ = jaxae.finetune(key, model, x, y, dropout=0.1, radius=0.45, unlabelled=digits.x)
    test = digits.x_test, digits.y_test
    assert accuracy(helped, *test) > accuracy(alone, *test) + 0.03


def test_dead_top_k_units_are_reported_and_brought_back(key, x):
    model = jaxae.init(key, x, 16, activation="top-k", k=4)
    model = model.replace(encoder=model.encoder.replace(b=model.encoder.b.at[:8].add(-6)))
    for revival, dead in ((0.0, 0.5), (Objective().revival, 0.0)):
        trained, _ = jaxae.fit(key, model, x, Objective(revival=revival))
        assert jaxae.layer_statistics(trained, x)["dead_units"] == dead


@SOLVERS
@may_learn_nothing
def test_jit_and_vmap_equal_plain_calls(key, layer, x, solver):
    def run(key, x, decay):
        return jaxae.fit(key, layer, x, SPARSE.replace(weight_decay=decay, corruption=0.1), solver)

    cases = jax.random.split(key), np.stack([x, 1 - x]), np.array([1e-3, 1e-2], "f")
    together = jax.jit(jax.vmap(run))(*cases)
    for i in range(2):
        alone = run(*(part[i] for part in cases))
        assert_close(jax.tree.map(lambda leaf, i=i: leaf[i], together), alone, 2e-3)


@SOLVERS
@may_learn_nothing
def test_new_numbers_compile_nothing(compilations, key, layer, x, solver):
    objective = Objective(0.1, sparsity_weight=1.0, weight_decay=0.1, l1=0.1)
    jaxae.fit(key, layer, x, objective, solver)
    changed = Objective(0.2, sparsity_weight=3, weight_decay=1, l1=np.float32(1e-3))
    with compilations() as seen:
        jaxae.fit(key, layer, x, changed, solver)
        if compilation.on_cpu():  # an accelerator compiles one small gather for each number of rows
            jaxae.fit(key, layer, x[:277], objective, solver.replace(steps=90))
    assert not seen


def test_changing_row_counts_compile_a_few_shapes(compilations, classifier, x):
    with compilations() as seen:
        for count in range(65, 129):
            assert jaxae.predict(classifier, x[:count]).shape == (count,)
    assert len(seen) <= 1


@SOLVERS
def test_the_program_does_not_grow_with_the_data(key, layer, solver):
    def size(count):
        data = jax.ShapeDtypeStruct((count, 64), "float32")
        return jax.jit(jaxae.fit).lower(key, layer, data, SPARSE, solver).as_text()

    small, large = size(200_000), size(1_000_000)
    assert small.count("\n") == large.count("\n")
    assert len(large) < 1.01 * len(small)


def test_progress_bar(capsys, key, layer, x):
    jaxae.fit(key, layer, x)
    assert not capsys.readouterr().err
    jaxae.fit(key, layer, x, progress=True)
    assert "2000/2000" in capsys.readouterr().err
