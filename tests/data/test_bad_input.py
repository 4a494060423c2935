import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from reference import assert_close, assert_equal

import jaxae
from jaxae import LBFGS, Adam, Objective


def spoilt(x, value):
    x = x.astype(float)
    x[-1, 5] = value
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: spoilt(x, np.nan), "NaN at row 300, column 5"),
        (lambda x: spoilt(x, -np.inf).astype("f"), "infinity at row 300, column 5"),
        (lambda x: spoilt(x, 1e300), "too large"),
        (lambda x: np.ma.masked_equal(spoilt(x, 7), 7), "NaN at row 300"),
        (lambda x: pd.DataFrame(spoilt(x, np.nan)).add_prefix("c").astype("Float64"), "'c5'"),
        (lambda x: pd.DataFrame(x[:, 1:]).assign(town="Oslo"), "column 'town'"),
        (lambda x: x[:0], "no rows"),
        (lambda x: x[:, 1:], "63 features but the model takes 64"),
        (lambda x: x.T, "transposed"),
        (lambda x: x.reshape(-1, 8, 8), "reshape"),
        (lambda x: x + 0j, "real numbers"),
        (lambda x: [[1, 2], [3]], "rectangular"),
        (scipy.sparse.csr_matrix, "toarray"),
    ],
)
def test_bad_data(key, layer, classifier, x, y, change, message):
    bad = change(x)
    for call in (
        lambda: jaxae.fit(key, layer, bad),
        lambda: jaxae.loss(key, layer, bad),
        lambda: jaxae.encode(layer, bad),
        lambda: jaxae.predict(classifier, bad),
        lambda: jaxae.fit_head(key, layer, bad, y),
        lambda: jaxae.finetune(key, classifier, bad, y),
        lambda: jaxae.anomaly_score(layer, bad),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": Objective(corruption=30)}, "probability"),
        ({"objective": Objective(sparsity=1)}, "sparsity must be above 0 and below 1"),
        ({"objective": Objective(weight_decay=-1)}, "weight_decay must be at least 0"),
        ({"objective": Objective(l1=np.nan)}, "l1 must be"),
        ({"objective": Objective(corruption=None)}, "one number"),
        ({"objective": Objective(corruption=[0.1, 0.2])}, "use sweep"),
        ({"objective": Objective(noise="pink")}, "unknown noise 'pink'.*gaussian"),
        ({"objective": Objective(error="l2")}, "unknown error"),
        ({"objective": Objective(noise="gaussian", emphasis=2)}, "emphasis"),
        ({"objective": [Objective()] * 3}, "3 entries for 2 layers"),
        ({"objective": Adam()}, "must be a jaxae.Objective"),
        ({"objective": Objective(sparsity_weight=3), "activation": "relu"}, "l1.*top-k"),
        ({"objective": Objective(error="cross_entropy"), "output": "linear"}, "needs output"),
        ({"solver": "adam"}, "solver must be"),
        ({"solver": Adam(epochs=0)}, "epochs must be"),
        ({"solver": Adam(epochs=1, steps=1)}, "one of them"),
        ({"solver": Adam(learning_rate=0)}, "learning_rate must be"),
        ({"solver": jaxae.Optax(optax.sgd(1))}, "needs an optimizer"),
        ({"solver": LBFGS(memory=0.5)}, "memory must be"),
        ({"activation": "gelu"}, "unknown activation"),
        ({"activation": "top-k"}, "go together"),
        ({"activation": "top-k", "k": 9}, "lower k"),
        ({"hidden": (8, 0)}, "hidden must be"),
        ({"hidden": ()}, "hidden is empty"),
        ({"tyed": True}, "unknown option 'tyed'"),
        ({"mesh": 4}, "mesh must be"),
        ({"key": 0}, "jax.random.key"),
    ],
)
def test_bad_settings(key, x, options, message):
    with pytest.raises(ValueError, match=message):
        jaxae.pretrain(**{"key": key, "x": x, "hidden": (8, 8)} | options)


@pytest.mark.parametrize(("scale", "shift", "found"), [(255, 0, "0 to 255"), (4, -2, "-2 to 2")])
def test_data_outside_a_sigmoid_output(key, layer, x, scale, shift, found):
    with pytest.raises(ValueError, match=f'{found}.*scale x.*output="linear"'):
        jaxae.fit(key, layer, x * scale + shift)


@pytest.mark.parametrize(
    ("change", "classes", "message"),
    [
        (lambda y: y - 1, None, "label -1"),
        (lambda y: y + 0.5, None, "whole numbers"),
        (lambda y: y * np.nan, None, "label nan"),
        (lambda y: y + 1, 10, "label 10 but there are 10 classes"),
        (lambda y: y * 10**6, None, "renumber"),
        (lambda y: pd.Series(y).map("digit {}".format), None, "y must be .* numbers"),
        (lambda y: y * 0, None, "single class"),
        (lambda y: y[1:], None, "301 rows but y has 300"),
        (lambda y: np.eye(10)[y], None, "one-hot"),
    ],
)
def test_bad_labels(key, stack, x, y, change, classes, message):
    with pytest.raises(ValueError, match=message):
        jaxae.fit_head(key, stack, x, change(y), num_classes=classes)


def test_the_wrong_kind_of_model(key, layer, stack, x):
    with pytest.raises(ValueError, match="expected a Classifier"):
        jaxae.predict(stack, x)
    with pytest.raises(ValueError, match=r"\(model, history\)"):
        jaxae.encode(jaxae.fit(key, layer, x), x)
    with pytest.raises(ValueError, match="from the input upwards"):
        jaxae.encode(stack[::-1], x)


@pytest.mark.parametrize(
    "convert",
    [
        *(
            lambda x, dtype=dtype: x.astype(dtype)
            for dtype in (bool, "u1", "i8", "f2", ">f4", "f8")
        ),
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype({0: bool, 1: "Int64", 2: object}),
    ],
)
def test_any_container_of_real_numbers_gives_the_same_result(key, layer, x, convert):
    x, solver = x.round(), Adam(steps=3)
    assert_close(jaxae.encode(layer, convert(x)), jaxae.encode(layer, x), 0)
    assert_close(*(jaxae.fit(key, layer, data, solver=solver) for data in (x, convert(x))), 0)


def test_a_column_that_float32_would_flatten_is_refused(key, layer, x, y):
    data = x.astype(float)
    data[:, 5] += 1.7e9
    for call in (
        lambda: jaxae.pretrain(key, data, 8, output="linear"),
        lambda: jaxae.fit_head(key, (), data, y),
        lambda: jaxae.fit_head(key, layer, data, y),
        lambda: jaxae.sweep(jaxae.fit_detector, {}, data),
    ):
        with pytest.raises(ValueError, match=r"column 5 .* subtract its offset"):
            call()
    data[:, 5] = 1.7e9 + 1e6 * x[:, 5]  # months of seconds
    data[:, 6] = 1 - 1e-9 * x[:, 6]  # nothing, beside the other columns
    jaxae.init(key, data, 8)


def test_multi_label_targets_are_not_told_to_take_an_argmax(key, x, y):
    with pytest.raises(ValueError, match="one head for each column"):
        jaxae.fit_head(key, (), x, np.c_[y > 4, y % 2])


def test_pytorch_tensors(layer, x):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)  # sixteenths are exact
    assert_equal(jaxae.encode(layer, tensor), jaxae.encode(layer, x))
