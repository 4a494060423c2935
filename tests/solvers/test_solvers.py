import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import approx, assert_close, unexplained

import jaxae
from jaxae import LBFGS, Adam, Objective, Status
from jaxae.solvers import coordinates

SPARSE = Objective(sparsity_weight=1.0, weight_decay=1e-3)


def test_every_solver_reaches_the_same_optimum(key, layer, x):
    solvers = Adam(), LBFGS(), LBFGS(precondition=False), optax.adam(0.02)
    models = [jaxae.fit(key, layer, x, SPARSE, solver)[0] for solver in solvers]
    losses = [jaxae.loss(key, model, x, SPARSE) for model in models]
    assert max(losses) < 1.02 * min(losses) < 0.7 * jaxae.loss(key, layer, x, SPARSE)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1000)])
@pytest.mark.parametrize("solver", [Adam(), LBFGS()], ids=["adam", "lbfgs"])
def test_linear_units_reach_pca_at_any_scale(key, x, solver, scale, shift):
    variances = np.linalg.svd(x - x.mean(0), compute_uv=False) ** 2
    data = x * scale + shift
    stack, _ = jaxae.pretrain(key, data, 8, solver=solver, activation="linear", output="linear")
    assert float(unexplained(stack, data)) == approx(variances[8:].sum() / variances.sum(), 0.02)


def test_three_rows_are_learnt(key, x):
    assert unexplained(jaxae.pretrain(key, x[:3], 16)[0], x[:3]) < 0.01


def test_a_deep_stack_trains_untuned_from_a_random_start(key, x):
    model = jaxae.init(key, x, (1000, 500, 250, 30), activation=("silu",) * 3 + ("linear",))
    assert unexplained(jaxae.fit(key, model, x, solver=Adam(steps=150))[0], x) < 0.2


def test_wide_correlated_data_trains_untuned(key):
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(64, 3)) @ rng.normal(size=(3, 3000))).astype("f")
    assert unexplained(jaxae.pretrain(key, data, 16, output="linear")[0], data) < 0.01


def test_lbfgs_never_goes_uphill_and_says_when_it_has_converged(key, x, y):
    _, history = jaxae.fit_head(key, (), x, y, LBFGS(300), weight_decay=0.1)
    steps = int(history.steps)
    assert history.status == Status.CONVERGED
    assert "converged" in history.reason
    assert (np.diff(history.loss[:steps]) <= 1e-6).all()
    assert history.loss.shape == (300,)
    assert np.isnan(history.loss[steps:]).all()


def test_lbfgs_keeps_the_last_good_weights_when_the_gradient_turns_nan(key, layer, x):
    limit = 1.05 * (layer.encoder.w**2).sum()
    cliff = Objective(penalty=lambda encoder, x, h: 0 * jnp.sqrt(limit - (encoder.w**2).sum()))
    model, history = jaxae.fit(key, layer, x, cliff, LBFGS())
    assert history.status in (Status.LINE_SEARCH_FAILED, Status.CONVERGED)
    assert jaxae.loss(key, model, x) < jaxae.loss(key, layer, x)


def test_lbfgs_denoises(key, layer, x):
    noisy = Objective(0.4)
    plain, trained = (jaxae.fit(key, layer, x, goal, LBFGS())[0] for goal in (Objective(), noisy))
    assert jaxae.loss(key, trained, x, noisy) < 0.8 * jaxae.loss(key, plain, x, noisy)


def _plateau():
    return optax.chain(optax.adam(0.02), optax.contrib.reduce_on_plateau(patience=50))


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.polyak_sgd(5.0), _plateau(), optax.MultiSteps(optax.adam(0.02), 2)],
    ids=["lbfgs", "polyak", "plateau", "multi-steps"],
)
def test_optimizers_that_need_the_loss_or_wrap_another(key, layer, x, optimizer):
    solver = jaxae.Optax(steps=300, batch_size=len(x), optimizer=optimizer)
    assert unexplained(jaxae.fit(key, layer, x, solver=solver)[0], x) < 0.4


def test_a_schedule_free_optimizer_returns_its_averaged_weights(key, layer, x):
    optimizer = optax.contrib.schedule_free_adamw(0.05)

    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(jax.grad(jaxae.loss, 1)(key, model, x), state, model)
        return optax.apply_updates(model, updates), state

    model, state = layer, optimizer.init(layer)
    for _ in range(20):
        model, state = step(model, state)
    solver = jaxae.Optax(steps=20, batch_size=len(x), optimizer=optimizer)
    expected = optax.contrib.schedule_free_eval_params(state, model)
    assert_close(jaxae.fit(key, layer, x, solver=solver)[0], expected, 2e-3)
    assert np.abs(model.decoder.w - expected.decoder.w).max() > 0.02


def test_optimizers_that_need_more_are_refused_by_name(key, layer, x):
    with pytest.raises(ValueError, match=r"optimizer \(lookahead\)"):
        jaxae.fit(key, layer, x, solver=optax.lookahead(optax.sgd(0.1), 5, 0.5))
    with pytest.raises(ValueError, match="dpsgd"):
        jaxae.fit(key, layer, x, solver=optax.contrib.dpsgd(0.1, 1.0, 1.0, 0))


def test_damping_levels_the_leading_variances_and_leaves_the_rest():
    rng = np.random.default_rng(0)
    spreads = np.r_[100, 50, 30, np.full(37, 3.0)]
    z = (rng.normal(size=(4096, 40)) * spreads) @ np.linalg.qr(rng.normal(size=(40, 40)))[0]
    d = np.asarray(coordinates._damping(jnp.asarray(z)))
    after = np.linalg.svd(z - z @ d @ d.T, compute_uv=False) / len(z) ** 0.5
    np.testing.assert_allclose(after, 3, 0.12)


def test_an_input_that_never_varies_keeps_its_weights(key, layer, x):
    still = ~x.any(0)
    assert still.any()
    trained = jaxae.fit(key, layer, x)[0]
    np.testing.assert_array_equal(trained.encoder.w[still], layer.encoder.w[still])


@pytest.mark.parametrize(
    ("kind", "steps", "peak"),
    [(jaxae.Adam, 30_000, 603), (jaxae.Averaged, 30_000, 93), (jaxae.Averaged, 1000, 23)],
)
def test_the_rate_warms_up_over_a_fiftieth_of_a_run_but_averaged_soon(kind, steps, peak):
    assert np.argmax(kind().schedule(steps)(np.arange(steps))) == peak
