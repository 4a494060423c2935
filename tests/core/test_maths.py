import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from jax.flatten_util import ravel_pytree
from reference import approx, assert_close, may_learn_nothing
from scipy import stats
from scipy.special import expit, log_softmax

import jaxae
from jaxae import Objective
from jaxae.data import chunks

DATA = np.random.default_rng(0).random((600, 6))


def assert_matches_finite_differences(fn, model, gradient):
    flat, unflatten = ravel_pytree(model)
    fn = jax.jit(fn)
    for direction in np.random.default_rng(1).normal(size=(3, len(flat))):
        up, down = (fn(unflatten(flat + sign * 1e-6 * direction)) for sign in (1, -1))
        assert float((up - down) / 2e-6) == approx(ravel_pytree(gradient)[0] @ direction, 1e-6)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 1)
    assert chunks.chunk_rows(len(DATA), 6) < len(DATA) / 2


@pytest.mark.usefixtures("float64", "small_chunks")
@pytest.mark.parametrize("error", ["squared", "cross_entropy"])
@pytest.mark.parametrize("tied", [False, True])
def test_chunked_loss_and_gradient_equal_the_reference(key, tied, error):
    model = jaxae.init(key, DATA, 4, tied=tied)
    objective = Objective(0.3, "mask", error, 0.2, 3.0, 0.01)
    host, noisy = jax.device_get(model), np.asarray(jaxae.corrupt(key, DATA, 0.3))
    weights = host.encoder.w, host.encoder.b, host.decoder.w, host.decoder.b
    expected, gradients = reference.autoencoder(*weights, DATA, noisy, error, 0.2, 3.0, 0.01)

    def loss(model):
        return jaxae.loss(key, model, DATA, objective)

    gradient = jax.jit(jax.grad(loss))(model)
    assert float(loss(model)) == approx(expected, 1e-12)
    assert_close(jax.tree.leaves(gradient), gradients, 1e-11)
    assert_matches_finite_differences(loss, model, gradient)


@pytest.mark.usefixtures("float64", "small_chunks")
@may_learn_nothing
def test_lbfgs_steps_along_the_exact_gradient(key):
    model = jaxae.init(key, DATA, 4)
    objective = Objective(sparsity=0.2, sparsity_weight=3.0, weight_decay=0.01)
    weights = jax.device_get(jax.tree.leaves(model))
    loss, gradients = reference.autoencoder(*weights, DATA, DATA, "squared", 0.2, 3.0, 0.01)
    moved, history = jaxae.fit(key, model, DATA, objective, jaxae.LBFGS(2, precondition=False))
    step, gradient = ravel_pytree(model)[0] - ravel_pytree(moved)[0], ravel_pytree(gradients)[0]
    assert float(history.loss[0]) == approx(loss, 1e-12)
    assert_close(step / np.linalg.norm(step), gradient / np.linalg.norm(gradient), 1e-10)


@pytest.mark.usefixtures("float64")
@may_learn_nothing
def test_finetuning_loss_and_gradient_equal_the_reference(key):
    y = np.arange(len(DATA)) % 3
    model, _ = jaxae.fit_head(key, jaxae.init(key, DATA, (5, 4, 3)), DATA, y)
    solver = jaxae.Optax(epochs=1, batch_size=len(DATA), optimizer=optax.sgd(1.0))
    moved, history = jaxae.finetune(
        key, model, DATA, y, solver, weight_decay=0.1, label_smoothing=0.2
    )
    flat, unflatten = ravel_pytree(model)

    def expected(flat):
        at = jax.device_get(unflatten(flat))
        return reference.classifier(
            [(d.w, d.b) for d in (*at.encoders, at.head)], DATA, y, 0.1, 0.2
        )

    gradient = flat - ravel_pytree(moved)[0]
    assert float(history.loss[0]) == approx(expected(flat)[0], 1e-12)
    assert_close(gradient, ravel_pytree(expected(flat)[1])[0], 1e-11)
    direction = np.random.default_rng(0).normal(size=len(flat))
    up, down = (expected(flat + sign * 1e-6 * direction)[0] for sign in (1, -1))
    assert float((up - down) / 2e-6) == approx(gradient @ direction, 1e-5)


UNITS = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda a: a.clip(0),
    "silu": lambda a: a * expit(a),
    "linear": lambda a: a,
    "top-k": lambda a: a.clip(0) * (a >= np.sort(a)[:, -2:-1]),
}


@pytest.mark.parametrize("activation", UNITS)
def test_codes_l1_and_contraction(key, activation):
    k, x = 2 if activation == "top-k" else None, DATA[:32].astype("f")
    model = jaxae.init(key, x, 5, activation=activation, k=k)
    h = UNITS[activation](x @ np.asarray(model.encoder.w) + np.asarray(model.encoder.b))
    jacobians = jax.jit(jax.vmap(jax.jacobian(model.encoder)))(x)
    norms = np.linalg.norm(model.decoder.w, axis=1)
    terms = jaxae.loss_terms(key, model, x, Objective(l1=0.5, contraction=2.0))
    np.testing.assert_allclose(jaxae.encode(model, x), h, atol=1e-5)
    assert float(terms["l1"]) == approx(0.5 * (np.abs(h) @ norms).mean(), 1e-4)
    assert float(terms["contraction"]) == approx(2 * (jacobians**2).sum() / len(x), 1e-4)


def test_a_stack_runs_unrolled(key, stack, x):
    first, second = jax.device_get(stack)
    low = expit(x @ first.encoder.w + first.encoder.b)
    top = expit(low @ second.encoder.w + second.encoder.b)
    z = expit(expit(top @ second.decoder.w + second.decoder.b) @ first.decoder.w + first.decoder.b)
    assert_close(jaxae.codes(stack, x), (low, top))
    assert_close((jaxae.reconstruct(stack, x), jaxae.decode(stack, top)), (z, z))
    assert_close(jaxae.encode(stack, x[0]), top[0])
    assert float(jaxae.loss(key, stack, x)) == approx(((z - x) ** 2).sum(1).mean() / 2, 1e-4)


def test_emphasis_and_gaps_weight_the_error(key, layer, x):
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    lost = np.isnan(jaxae.corrupt(key, x, 0.3, "missing"))
    z = jaxae.reconstruct(layer, np.where(lost, 0, np.nan_to_num(gappy)))
    expected = np.nansum(np.where(lost, 5, 1) * (z - gappy) ** 2) / 2 / len(x)
    objective = Objective(0.3, "missing", emphasis=5)
    assert float(jaxae.loss(key, layer, gappy, objective)) == approx(expected, 1e-4)


def test_own_penalty(key, layer, x):
    objective = Objective(penalty=lambda encoder, x, h: (h**2).sum(1), penalty_weight=3)
    expected = 3 * (jaxae.encode(layer, x) ** 2).sum(1).mean()
    assert float(jaxae.loss_terms(key, layer, x, objective)["penalty"]) == approx(expected, 1e-4)


@pytest.mark.parametrize("bias", [-200.0, 200.0])
@pytest.mark.parametrize("beta", [0.0, 3.0])
@may_learn_nothing
def test_dead_and_saturated_units_stay_finite(key, layer, x, bias, beta):
    stuck = layer.replace(encoder=layer.encoder.replace(b=jnp.full(16, bias)))
    objective = Objective(sparsity_weight=beta)
    result = jax.value_and_grad(jaxae.loss, 1)(key, stuck, x, objective)
    assert np.isfinite(ravel_pytree(result)[0]).all()
    assert np.isfinite(jaxae.fit(key, stuck, x, objective)[1].loss).all()


@pytest.mark.parametrize("level", [0.0, 0.001, 0.1, 0.25, 0.5, 1.0])
def test_masking_hits_the_asked_share_independently(key, level):
    masked = np.asarray(jaxae.corrupt(key, np.full((1000, 500), 2.0), level))
    assert set(np.unique(masked)) <= {0, 2}
    hit, other = masked == 0, np.asarray(jaxae.corrupt(jax.random.key(1), masked + 1, level)) == 0
    margin = 5 * (level / hit.size) ** 0.5 + 1e-9
    assert hit.mean() == pytest.approx(level, abs=margin)
    for both in (hit[1:] & hit[:-1], hit[:, 1:] & hit[:, :-1], hit & other):
        assert both.mean() == pytest.approx(level**2, abs=margin)


def test_gaussian_and_salt_and_pepper(key):
    x = np.random.default_rng(0).uniform(-3, 5, (1000, 500)).astype("f")
    added = np.asarray(jaxae.corrupt(key, x, 2.0, "gaussian")) - x
    assert stats.kstest(added.ravel() / 2, "norm").pvalue > 1e-3
    noisy = np.asarray(jaxae.corrupt(key, x, 0.3, "salt_pepper"))
    shares = [(noisy == value).mean() for value in (x.min(), x.max(), x)]
    assert shares == pytest.approx([0.15, 0.15, 0.7], abs=0.003)


def first_loss_and_gradient(key, model, x, y, steps=1, rate=1.0, **settings):
    solver = jaxae.Optax(steps=steps, batch_size=len(x), optimizer=optax.sgd(rate))
    moved, history = jaxae.finetune(key, model, x, y, solver, weight_decay=0, **settings)
    return history.loss, jax.tree.map(np.subtract, model, moved)


@may_learn_nothing
def test_dropout_has_the_expected_loss_of_every_mask(key):
    codes, w = np.float32([1, 2, 3]), np.float32([[1, -1], [0.5, 0], [-1, 0.3]])
    encoder = jaxae.Dense(np.eye(3, dtype="f"), np.zeros(3, "f"), "linear")
    model = jaxae.Classifier((encoder,), jaxae.Dense(w, np.zeros(2, "f"), "linear"))
    kept = np.array(list(itertools.product([0, 1], repeat=3)))
    chance = np.where(kept, 0.7, 0.3).prod(1)
    expected = chance @ -log_softmax(kept * codes / 0.7 @ w, axis=1)[:, 0]
    x, y = np.tile(codes, (4096, 1)), np.zeros(4096, int)
    losses, _ = first_loss_and_gradient(key, model, x, y, 50, 0.0, dropout=0.3)
    assert float(losses.mean()) == approx(expected, 0.005)


@may_learn_nothing
def test_the_consistency_term_equals_its_closed_form(key):
    """A linear two-class model's worst step is along its weights; at p = ½ either sign will do."""
    w, x = np.float32([[3, 0], [0, 4], [0, 0]]), np.float32([[4, 3, 1], [0, 0, 2]])
    model = jaxae.Classifier((), jaxae.Dense(w, np.zeros(2, "f"), "linear"))
    plain, _ = first_loss_and_gradient(key, model, x, [0, 1])
    loss, gradient = first_loss_and_gradient(key, model, x, [0, 1], radius=0.3, consistency=2)
    moved = expit(0.3 * 5)
    assert float(loss[0] - plain[0]) == approx(-np.log(4 * moved * (1 - moved)), 1e-4)
    # Along the weights themselves, only the term's gradient is left: the rows are orthogonal.
    assert float((gradient.head.w * w).sum()) == approx(2 * (moved - 0.5) * 0.3 * 5, 1e-3)
