import functools
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from mutations import mutations
from own_pieces import Bottleneck, PReLU, Sine, bottleneck
from reference import assert_close, assert_equal

import jaxae

FIXTURES = Path(__file__).parent / "format-1"
ROW = np.array([[0.1, 0.7, 0.4]], "f")
# What each file gave when it was written. These files and numbers must never change.
EXPECTED = {
    "autoencoder": (
        lambda model, x: jaxae.restore(model, x * np.float32([1, np.nan, 1])),
        [0.1, 0.53135, 0.4],
    ),
    "stack": (jaxae.reconstruct, [0.51767, 0.54107, 0.47479]),
    "classifier": (jaxae.logits, [-0.05781, 0.06249]),
    "layers": (lambda model, x: jaxae.encode(model[1], x), [0.71575, 0.6091]),
    "detector": (jaxae.anomaly_score, [0.80469]),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_files_still_open_and_save_again(tmp_path, name):
    model, (run, expected) = jaxae.load(FIXTURES / f"{name}.safetensors"), EXPECTED[name]
    assert_close(np.ravel(run(model, ROW)), np.array(expected))
    jaxae.save(tmp_path / "again", model)
    assert_equal(jaxae.load(tmp_path / "again"), model)


def test_a_transposed_matrix_is_not_scrambled(tmp_path, layer):
    model = layer.replace(decoder=layer.decoder.replace(w=np.asarray(layer.encoder.w).T))
    jaxae.save(tmp_path / "model", model)
    assert_equal(jaxae.load(tmp_path / "model"), model)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_earlier_file(monkeypatch, tmp_path, layer, stack, failure):
    def fail(_):
        raise failure

    jaxae.save(tmp_path / "model", layer)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(failure):
        jaxae.save(tmp_path / "model", stack)
    with pytest.raises(ValueError, match="expected an Autoencoder"):
        jaxae.save(tmp_path / "model", (stack, "history"))
    assert_equal(jaxae.load(tmp_path / "model"), layer)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.numpy.save({"w": ROW}), "not from jaxae"),
        (safetensors.numpy.save({}, {"jaxae": "{}", "format_version": "3"}), "newer.*upgrade"),
        (safetensors.numpy.save({}, {"jaxae": "[]", "format_version": "1"}), "not a model"),
        (pickle.dumps(print), "not from jaxae"),
        ((2**62).to_bytes(8, "little") + b"{}", "damaged"),
        (b"", "truncated"),
    ],
    ids=["foreign", "newer", "hollow", "pickle", "huge header", "empty"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        jaxae.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["stack", "detector"])
def test_mutated_files_load_rightly_or_are_refused(tmp_path, name):
    original = FIXTURES / f"{name}.safetensors"
    expected = jax.device_get(jaxae.load(original))

    @settings(max_examples=400)
    @given(mutations(original.read_bytes()))
    def check(content):
        (tmp_path / "model").write_bytes(content)
        try:
            model = jaxae.load(tmp_path / "model")
        except ValueError:
            return
        assert_equal(model, expected)

    check()


def swish(a, beta):
    return a * jax.nn.sigmoid(beta * a)


def test_own_pieces_are_saved_and_need_their_classes(tmp_path, key, layer, x):
    units = PReLU(np.full(8, 0.3, "f")), functools.partial(swish, beta=2.0), jax.nn.softplus
    stack = jaxae.init(key, x, (8, 8, 8), activation=units)
    sine = layer.replace(encoder=Sine(layer.encoder.w, layer.encoder.b, frequency=3.0))
    for model, run, classes in (
        (stack, jaxae.reconstruct, [PReLU, swish]),
        (sine, jaxae.reconstruct, [Sine]),
        (bottleneck(key, x), lambda model, x: model(x), [Bottleneck]),
    ):
        jaxae.save(tmp_path / "model", model)
        assert_equal(run(jaxae.load(tmp_path / "model", classes), x), run(model, x))
        with pytest.raises(ValueError, match=rf"classes=\[{classes[0].__name__}\]"):
            jaxae.load(tmp_path / "model")


def test_dicts_bfloat16_and_jaxs_own_activations_need_nothing(tmp_path, key, x):
    layer = jaxae.init(key, x, 8, activation=jax.nn.gelu)
    model = {"layers": (layer,), "scale": jax.numpy.ones(3, "bfloat16")}
    jaxae.save(tmp_path / "model", model)
    assert_equal(jaxae.load(tmp_path / "model"), model)


@pytest.mark.parametrize(
    "activation",
    [lambda a: a, (lambda s: jax.jit(lambda a: s * a))(2), np.poly1d([1, 0])],
    ids=["lambda", "closure", "object"],
)
def test_what_could_not_be_loaded_is_not_saved(tmp_path, layer, activation):
    model = layer.replace(encoder=layer.encoder.replace(activation=activation))
    with pytest.raises(ValueError, match=r"cannot save model\.encoder\.activation"):
        jaxae.save(tmp_path / "model", model)
    assert not os.listdir(tmp_path)
