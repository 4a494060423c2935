import jax
import numpy as np
import pandas as pd
import pytest
from reference import approx, assert_close, assert_equal

import jaxae
from jaxae import Adam, Objective
from jaxae.data import compilation

SHORT = Adam(steps=40)


def pipeline(key, x, y, corruption, learning_rate):
    solver = SHORT.replace(learning_rate=learning_rate)
    stack, (history,) = jaxae.pretrain(key, x, 16, Objective(corruption), solver)
    model, _ = jaxae.fit_head(key, stack, x, y, SHORT, num_classes=10)
    return {"model": model, "history": history, "accuracy": (jaxae.predict(model, x) == y).mean()}


@pytest.mark.parametrize("chunk", [None, 3])
def test_each_case_of_a_sweep_equals_its_solo_run(compilations, x, y, chunk):
    grid = {"corruption": [0.0, 0.3], "learning_rate": [0.01, 1e30]}
    with compilations() as seen:
        result = jaxae.sweep(pipeline, grid, x, y, seeds=[3, 4], chunk=chunk)
    assert sum("_run" in event["fun_name"] for event in seen) == 1
    table = pd.DataFrame(result.table())
    assert list(table) == ["accuracy", "loss", "corruption", "learning_rate", "seed", "diverged"]
    assert (table.diverged == (table.learning_rate > 1)).all()
    for case in table[~table.diverged].itertuples():
        alone = pipeline(jax.random.key(case.seed), x, y, case.corruption, case.learning_rate)
        assert_close(result[case.Index]["model"], alone["model"], 2e-3)
        assert float(case.loss) == approx(alone["history"].loss[-1], 1e-3)
    ranked = table.loc[result.rank("accuracy", highest=True)]
    assert ranked.accuracy[:4].is_monotonic_decreasing
    assert ranked.diverged[4:].all()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"sparsity": [0.1, 2]}, "sparsity must be"),
        ({"l1": [0.1, np.nan, 1]}, "l1 must be"),
        ({"corruption": [0.1, 30]}, "probability"),
        ({"noise": ["mask"]}, "list of numbers"),
    ],
)
def test_bad_grids(x, grid, message):
    with pytest.raises(ValueError, match=message):
        jaxae.sweep(lambda key, x, **s: jaxae.pretrain(key, x, 16, Objective(**s)), grid, x)


def test_no_column_of_the_table_hides_another(x):
    def run(key, x, radius):
        stack, histories = jaxae.pretrain(key, x, (16, 16), solver=SHORT)
        layers = jaxae.map_layers(lambda layer, h: {"width": h.shape[1]}, stack, x)
        return {"loss": 7, "radius": radius + 1, "diverged": 5}, layers, histories[0]

    result = jaxae.sweep(run, {"radius": [0]}, x)
    assert {name: values[0] for name, values in result.table().items()} == {
        **{"loss": 7, "output 0.radius": 1, "output 0.diverged": 5},
        **{"output 1.0.width": 64, "output 1.1.width": 16, "loss_2": result[0][2].loss[-1]},
        **{"radius": 0, "seed": 0, "diverged": False},
    }


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_a_diverged_case_is_marked_whatever_it_returns(x, y, wrap):
    def accuracy(key, x, y, rate):
        return pipeline(key, x, y, 0.0, rate)["accuracy"]

    table = jaxae.sweep(wrap(accuracy), {"rate": [0.01, 1e30]}, x, y).table()
    assert table["diverged"].tolist() == np.isnan(table["output"]).tolist() == [False, True]


def test_a_setting_that_sets_a_shape_cannot_be_swept(x):
    with pytest.raises(ValueError, match="hidden sets a shape"):
        jaxae.sweep(jaxae.pretrain, {"hidden": [4, 8]}, x)


def test_map_layers_equals_the_loop_and_vmaps_equal_shapes(key, x):
    stack, calls = jaxae.init(key, x, (16, 16, 16, 4)), []

    def statistics(layer, h):
        calls.append(h.shape)
        return jaxae.layer_statistics(layer, h)

    inputs = (x, *jaxae.codes(stack, x))
    expected = [jaxae.layer_statistics(*pair) for pair in zip(stack, inputs, strict=False)]
    assert_close(jaxae.map_layers(statistics, stack, x), expected)
    assert len(calls) == 3
    error = ((jaxae.reconstruct(stack[0], x) - x) ** 2).sum(1).mean() / 2
    assert float(expected[0]["reconstruction_error"]) == approx(error, 1e-4)


def test_fit_layers_equals_solo_runs_and_saves(tmp_path, key, x):
    xs = np.stack([x, 5 * x - 1, x**2])
    model, history = jaxae.fit_layers(key, xs, 16, solver=SHORT)
    assert history.loss.shape == (3, 40)
    for i, own_key in enumerate(jax.random.split(key, 3)):
        assert_close(
            model[i], jaxae.pretrain(own_key, xs[i], 16, solver=SHORT, output="linear")[0][0], 2e-3
        )
    assert len(list(model)) == 3
    jaxae.save(tmp_path / "layers", model)
    assert_equal(jaxae.load(tmp_path / "layers"), model)
    with pytest.raises(ValueError, match="leading axis"):
        jaxae.encode(model, x)
    xs[2, 0, 0] = np.nan
    with pytest.raises(ValueError, match=r"xs\[2\] has NaN"):
        jaxae.fit_layers(key, xs, 16)


def test_a_sweeps_cases_keep_the_callers_settings(x):
    def precision(key, x, scale):
        return scale * (jax.config.jax_default_matmul_precision == "bfloat16")

    assert compilation.threads_agree()
    with jax.default_matmul_precision("bfloat16"):
        assert not compilation.threads_agree()
        result = jaxae.sweep(precision, {"scale": [1, 2, 3, 4]}, x)
    assert result.outputs.tolist() == [1, 2, 3, 4]
