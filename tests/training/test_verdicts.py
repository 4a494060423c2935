"""Runs that could go wrong and yet look fine."""

import jax
import numpy as np
import pytest
from reference import unexplained

import jaxae
from jaxae import LBFGS, Adam, Objective, Status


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
    with pytest.warns(UserWarning, match="learnt nothing.*weight_decay") as caught:
        model, history = jaxae.fit(key, layer, x, Objective(weight_decay=1), solver)
    assert history.status == Status.LEARNT_NOTHING
    assert caught[0].filename == __file__
    assert unexplained(model, x) > 0.99
    with pytest.warns(UserWarning, match=r"\(head\) learnt nothing"):
        assert jaxae.fit_head(key, model, x, y, solver)[1].status == Status.LEARNT_NOTHING


def test_sweeps_and_layers_name_the_cases_that_learnt_nothing(key, layer, x):
    def run(key, x, decay):
        return jaxae.fit(key, layer, x, Objective(weight_decay=decay), Adam(steps=200))[0]

    with pytest.warns(UserWarning, match=r"cases \[1\] learnt nothing"):
        assert not jaxae.sweep(run, {"decay": [0, 1]}, x).diverged.any()
    with pytest.warns(UserWarning, match=r"xs\[1\]\) learnt nothing"):
        jaxae.fit_layers(key, np.stack([x, x / 1000]), 8, Objective(weight_decay=1e-3))


@pytest.mark.usefixtures("float64")
def test_float64_trains_with_a_large_offset(key, x):
    data = x.astype(float) + 1e6
    assert unexplained(jaxae.pretrain(key, data, 32, output="linear")[0], data) < 0.05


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
