"""A researcher's own pieces, under each way of training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from own_pieces import PReLU, Sine, bottleneck, pca_error, row_errors
from reference import approx, assert_close, assert_equal, may_learn_nothing, unexplained

import jaxae
from jaxae import LBFGS, Adam, Objective, Status, core

SOLVERS = pytest.mark.parametrize("solver", [Adam(), LBFGS(150)], ids=["adam", "lbfgs"])
SHORT = Adam(steps=100)


@SOLVERS
def test_an_activations_parameters_are_learnt(key, x, solver):
    """Only with a slope of 1 can eight units reach PCA, unless they all stay on one side."""
    stack, _ = jaxae.pretrain(key, x, 8, solver=solver, activation=PReLU(0.2), output="linear")
    activation = stack[0].encoder.activation
    assert type(activation) is PReLU
    assert activation.slope > 0.4
    assert 2 * jaxae.loss(key, stack, x) < 1.05 * pca_error(x)


def test_a_built_ins_function_is_that_built_in(key, x):
    assert_equal(jaxae.init(key, x, 4, activation=jax.nn.sigmoid), jaxae.init(key, x, 4))


def test_own_units_take_the_kl_term_once_their_range_is_known(key, x):
    def probit(a):
        return jax.scipy.stats.norm.cdf(a)

    objective = Objective(sparsity=0.05, sparsity_weight=3)
    with pytest.raises(ValueError, match="Elementwise"):
        jaxae.pretrain(key, x, 16, objective, activation=probit)
    stack, _ = jaxae.pretrain(key, x, 16, objective, activation=core.Elementwise(probit, (0, 1)))
    assert float(jaxae.encode(stack, x).mean()) == approx(0.05, 0.05)


class Doubled(jaxae.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


@may_learn_nothing
@pytest.mark.parametrize("solver", [SHORT, LBFGS(20)], ids=["adam", "lbfgs"])
@pytest.mark.parametrize("subclass", [Sine, Doubled])
def test_a_subclass_of_dense_is_trained_as_itself(key, layer, x, subclass, solver):
    model = layer.replace(encoder=subclass(layer.encoder.w, layer.encoder.b, "relu"))
    trained, history = jaxae.fit(key, model, x[:128], solver=solver)
    assert type(trained.encoder) is subclass
    for network, loss in ((model, history.loss[0]), (trained, history.loss[history.steps - 1])):
        errors = (network.decoder(network.encoder(x[:128])) - x[:128]) ** 2
        assert float(loss) == approx(errors.sum(1).mean() / 2, 1e-2)


@may_learn_nothing
@pytest.mark.parametrize("solver", [SHORT, LBFGS(3)], ids=["adam", "lbfgs"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_sees_the_real_model(key, x, tied, solver):
    def loss(model, batch):
        assert jax.tree.structure(model) == jax.tree.structure(start)
        value, aux = Objective(0.2, penalty=lambda encoder, x, h: (encoder.b**2).sum())(
            model, batch
        )
        return value + sum((leaf**2).sum() for leaf in jax.tree.leaves(model)) / 100, aux

    start = jaxae.init(key, x, 16, tied=tied)
    _, history = jaxae.fit(key, start, x[:128], loss, solver)
    assert float(history.loss[0]) == approx(core.loss(key, start, x[:128], loss), 1e-5)
    assert float(history.terms["penalty"][0]) == approx((start.encoder.b**2).sum(), 1e-5)


@SOLVERS
def test_a_whole_model_of_ones_own_trains_in_any_units(key, x, solver):
    data = 1000 * x + 50_000
    start = bottleneck(key, data)
    model, _ = jaxae.fit(key, start, data, row_errors, solver)
    assert float(jaxae.loss(key, model, data, row_errors)) == approx(pca_error(data), 0.02)
    assert_equal((model.order, model.offset), (start.order, start.offset))
    assert (model.gain != 1).all()


def test_products_are_centred_so_that_bfloat16_would_keep_an_offset(monkeypatch, key, x):
    data, seen = x + 1000, []
    model = jaxae.init(key, data, 8, tied=True, activation="linear", output="linear")
    state = jaxae.init_state(key, model, data, solver=SHORT)
    matmul = jax.numpy.matmul

    def as_on_a_tpu(a, b):
        seen.append(a)
        return matmul(*(part.astype(jnp.bfloat16).astype(jnp.float32) for part in (a, b)))

    with monkeypatch.context() as patch, jax.disable_jit():
        inside = state.solver.trial(state.variables)
        patch.setattr(type(inside.encoder.w), "__matmul__", as_on_a_tpu)
        rounded, naive = (m.decoders[0](m.encoder(jnp.asarray(data))) for m in (inside, model))
    exact = jaxae.reconstruct(model, data)
    assert len(seen) == 4
    assert np.abs(rounded - exact).max() < 0.05 < 1 < np.abs(naive - exact).max()


@SOLVERS
def test_a_loss_that_takes_a_plain_mean_sees_no_padding(key, x, solver):
    def loss(model, batch, pooled=None):
        return jnp.mean((batch.x - model["mean"]) ** 2), {}

    rows = x[:70]
    model, _ = jaxae.fit(key, {"mean": jnp.zeros(64)}, rows, loss, solver)
    assert_close(model["mean"], rows.mean(0), 2e-3)
    assert float(jaxae.loss(key, model, rows, loss)) == approx(rows.var(0).mean(), 1e-4)
    with pytest.raises(ValueError, match="sample_weight would be ignored"):
        jaxae.fit(key, model, rows, loss, solver, sample_weight=np.arange(70))


def test_own_pooled_statistics_are_exact_over_chunks(monkeypatch, key, layer, digits):
    def loss(model, batch, pooled):
        mean = batch.pooled_mean(model.encoder(batch.x), pooled)
        return (mean**4).sum(), core.Aux(pooled=mean)

    monkeypatch.setattr("jaxae.data.chunks.CHUNK_ENTRIES", 1)
    x = digits.x[np.argsort(digits.y)]
    expected = jax.value_and_grad(lambda m: (m.encoder(x).mean(0) ** 4).sum())(layer)
    assert_close(
        jax.jit(jax.value_and_grad(lambda m: jaxae.loss(key, m, x, loss)))(layer), expected, 1e-5
    )
    assert float(jaxae.loss(key, layer, x, loss)) == approx(expected[0], 1e-5)


def test_layers_under_a_losses_own_vmap_still_train(key, layer, x):
    def loss(model, batch):
        return jax.vmap(lambda row: ((model.decoder(model.encoder(row)) - row) ** 2).sum())(batch.x)

    assert unexplained(jaxae.fit(key, layer, x, loss)[0], x) < 0.3


@may_learn_nothing
def test_a_function_that_reads_a_changed_global_is_traced_again(key, layer, x):
    def penalty(encoder, x, h):
        return jnp.asarray(strength)

    objective = Objective(penalty=penalty)
    for strength in (1.0, 2.0):
        assert jaxae.fit(key, layer, x, objective, SHORT)[1].terms["penalty"][0] == strength
        assert jaxae.loss_terms(key, layer, x, objective)["penalty"] == strength


@may_learn_nothing
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("solver", [Adam(steps=30), LBFGS(5)], ids=["adam", "lbfgs"])
def test_own_pieces_under_sweep_and_mesh(key, x, solver):
    def noise(key, row, level):
        return row * (1 + level * jax.random.normal(key, row.shape))

    def run(key, x, end, mesh=None):
        objective = Objective(optax.linear_schedule(0.0, end, 20), noise, optax.huber_loss)
        stack, _ = jaxae.pretrain(key, x, 8, objective, solver, activation=PReLU(0.1), mesh=mesh)
        weight = jnp.arange(len(x)) % 3
        own, _ = jaxae.fit(
            key, bottleneck(key, x), x, row_errors, solver, sample_weight=weight, mesh=mesh
        )
        return stack, own

    expected = run(key, x, 0.5)
    assert_close(jaxae.sweep(run, {"end": [0.5]}, x)[0], expected, 2e-3)
    assert_close(run(key, x, 0.5, jax.make_mesh((3,), ("rows",))), expected, 2e-3)


@pytest.mark.parametrize("solver", [SHORT, LBFGS(100)], ids=["adam", "lbfgs"])
def test_a_schedule_sets_each_steps_weight(key, layer, x, solver):
    """The loss ends far above its start, and that is no divergence."""
    objective = Objective(penalty=lambda *_: 1.0, penalty_weight=lambda step: 2.0 * step)
    _, history = jaxae.fit(key, layer, x, objective, solver)
    hold = 20 if isinstance(solver, LBFGS) else 1
    assert_close(history.terms["penalty"], 2.0 * (np.arange(100) // hold * hold))
    assert_close(history.loss, sum(history.terms.values()))
    assert history.status == Status.FINISHED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": Objective(corruption=lambda step: step / 100)}, "probability"),
        ({"objective": Objective(l1=lambda step: 1 - step / 50)}, "l1 must be at least 0"),
        ({"objective": Objective(error=lambda z, x: (z - x).sum(-1))}, "one value an entry"),
        ({"objective": Objective(noise=lambda key, row, level: row[1:])}, "keep a row's shape"),
        ({"objective": lambda model, batch: batch.x}, "one number, or one a row"),
        ({"objective": Objective(contraction=1), "activation": jax.nn.softmax}, "by itself"),
        ({"objective": Objective(l1=lambda step: min(step, 1))}, "jnp.minimum"),
        ({"activation": PReLU(np.ones(5))}, "one activation a layer"),
        ({"activation": lambda a: a[:, ::2]}, "keep its input's shape"),
    ],
)
def test_mistakes_in_own_pieces_are_named(key, x, options, message):
    with pytest.raises(ValueError, match=message):
        jaxae.pretrain(key, x, 8, **options)


def test_a_model_that_is_no_pytree_is_named(key, x):
    with pytest.raises(ValueError, match="pytree of arrays"):
        jaxae.fit(key, {"part": object()}, x, row_errors)


def squared(model, batch):
    return (model(batch.x)[:, 0] - batch.target) ** 2


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1000), (100, 10)])
def test_a_start_far_from_its_target_gets_there(key, inputs, outputs):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 8))
    x, y = inputs * (z + 3), outputs * (z @ rng.normal(size=8) + rng.normal(size=500) + 10)
    start = jaxae.Dense(rng.normal(size=(8, 1)).astype("f") / 3, np.zeros(1, "f"), "linear")
    model, _ = jaxae.fit(key, start, x, squared, target=y)
    best = np.linalg.lstsq(np.c_[x, np.ones(500)], y)[1][0] / 500
    assert float(jaxae.loss(key, model, x, squared, target=y)) == approx(best, 0.01)
    with pytest.warns(UserWarning, match="learnt nothing"):
        jaxae.fit(key, start, x, squared, Adam(steps=1, learning_rate=1e-6), target=y)


def test_counts_under_a_log_link(key):
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(500, 2)) @ rng.normal(0, 0.5, (2, 12)) + 2)
    output = core.Elementwise(jnp.exp, (0, jnp.inf), inverse=lambda z: jnp.log(z + 0.1))
    objective = Objective(error=lambda z, target: z - target * jnp.log(z))
    counts = rng.poisson(rates)
    stack, _ = jaxae.pretrain(key, counts, 8, objective, output=output)
    assert np.median(np.abs(np.log(jaxae.reconstruct(stack, counts) / rates))) < 0.25


def test_contraction_is_refused_where_its_formula_does_not_hold(key, layer, x):
    class Normalised(jaxae.Dense):
        def preactivate(self, x):
            return x @ (self.w / jnp.linalg.norm(self.w, axis=0)) + self.b

    model = layer.replace(encoder=Normalised(layer.encoder.w, layer.encoder.b))
    with pytest.raises(ValueError, match="contraction needs x W"):
        jaxae.loss(key, model, x, Objective(contraction=1))


def test_unlabelled_rows_reach_a_loss_that_reads_them(key, x):
    def towards_the_others(model, batch):
        return batch.unlabelled.mean(((batch.unlabelled.x - model) ** 2).sum(1))

    start, solver = jnp.zeros(64), jaxae.Averaged(batch_size=256, learning_rate=0.05, steps=400)
    found, _ = jaxae.fit(key, start, x[:50], towards_the_others, solver, unlabelled=x[50:])
    np.testing.assert_allclose(found, x[50:].mean(0), atol=2e-3)
    found, history = jaxae.fit(
        key, start, x[:50], towards_the_others, solver, unlabelled=x[50:], validation=x[:20]
    )
    held_out = ((x[:20] - np.asarray(found)) ** 2).sum(1).mean()
    assert np.nanmin(history.validation) == pytest.approx(held_out, rel=1e-4)
    with pytest.raises(ValueError, match=r"never reads batch\.unlabelled"):
        jaxae.fit(key, start, x, lambda model, batch: (batch.x @ model) ** 2, unlabelled=x)
    with pytest.raises(ValueError, match="put the unlabelled rows in x"):
        jaxae.fit(key, jaxae.init(key, x, 4), x, unlabelled=x)


def test_your_own_loop_takes_unlabelled_rows(key, x):
    def towards_the_others(model, batch):
        return batch.unlabelled.mean(((batch.unlabelled.x - model) ** 2).sum(1))

    start, solver = jnp.zeros(64), optax.sgd(0.25)
    state = jaxae.init_state(key, start, x[:50], towards_the_others, solver, unlabelled=x[50:])
    with pytest.raises(ValueError, match="both init_state and each step"):
        jaxae.step(state, x[:8])
    for _ in range(30):
        state, _ = jaxae.step(state, x[:8], unlabelled=x[50:80])
    np.testing.assert_allclose(state.model, x[50:80].mean(0), atol=1e-5)
    with pytest.raises(ValueError, match="put the unlabelled rows in x"):
        jaxae.init_state(key, jaxae.init(key, x, 4), x, unlabelled=x)


def test_a_batchs_noise_is_standard_and_independent():
    batch = jaxae.core.Batch(np.zeros((500, 1), "f"), None, None, np.arange(500, dtype=np.uint32))
    first, second = (np.asarray(batch.noise(400, draw), float) for draw in (0, 1))
    assert abs(first.mean()) < 0.01
    assert abs(first.var() - 1) < 0.01
    assert (first**4).mean() == pytest.approx(3 - 1.2 / 4, abs=0.05)  # of four uniform numbers
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs((first * other).mean()) < 0.01
