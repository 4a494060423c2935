import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_equal

import jaxae


@pytest.fixture(scope="module")
def frame(x):
    return pd.DataFrame(x).add_prefix("p")


@pytest.fixture(scope="module")
def named(key, frame):
    return jaxae.pretrain(key, frame, (16, 16))[0]


def reloaded(model, folder):
    jaxae.save(folder / "model", model)
    return jaxae.load(folder / "model")


@pytest.mark.parametrize("name", ["encode", "reconstruct", "anomaly_score", "restore"])
def test_columns_in_another_order_are_refused(name, named, frame, tmp_path):
    function, model = getattr(jaxae, name), reloaded(named, tmp_path)
    assert_equal(function(model, frame), function(model, frame.to_numpy()))
    with pytest.raises(ValueError, match=r"the model takes \['p0', 'p1'"):
        function(model, frame.iloc[:, ::-1])


def test_the_trainers_refuse_them_too(key, named, frame, y):
    other = frame.iloc[:, ::-1]
    for call in (
        lambda: jaxae.fit(key, named, other),
        lambda: jaxae.fit(key, named, iter([other])),
        lambda: jaxae.encode(named, other.iloc[0]),
        lambda: jaxae.loss(key, named, other),
        lambda: jaxae.fit_head(key, named, other, y),
        lambda: jaxae.pretrain(key, frame, 16, validation=other),
    ):
        with pytest.raises(ValueError, match="in that order"):
            call()


def test_raw_pixels_are_refused_but_not_noise_or_a_wild_value(key, stack, classifier, x, tmp_path):
    for function, model in (
        (jaxae.predict, reloaded(classifier, tmp_path)),
        (jaxae.logits, classifier),
        (jaxae.encode, stack),
        (jaxae.reconstruct, stack),
    ):
        for raw in (255 * x, (255 * x[0]).astype("u1"), x / 255):
            with pytest.raises(ValueError, match="was trained on 0 to 1"):
                function(model, raw)
        for usual in (jaxae.corrupt(key, x, 2.0, "gaussian"), np.r_[-9999, x[0, 1:]], 0 * x):
            assert np.isfinite(function(model, usual)).all()


def test_a_model_whose_weights_were_changed_takes_other_units(stack, x):
    encoder = stack[0].encoder
    rescaled = stack[0].replace(encoder=encoder.replace(w=encoder.w / 256))
    assert_equal(jaxae.encode(rescaled, 256 * x), jaxae.encode(stack[0], x))
    assert len(jax.tree.leaves(stack[0])) == 4
