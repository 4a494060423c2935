import importlib.util
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from reference import assert_close

import jaxae
from jaxae import Autoencoder, Dense
from jaxae.core import JumpReLU

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 6)).astype("f")
UNITS = {"top-k": ("top-k", 3), "jump": (JumpReLU(RNG.random(12, "f")),), "relu": ("relu",)}


def dictionary(unit="top-k", outputs=6, output="linear"):
    w, b, back, c = (RNG.normal(size=s).astype("f") for s in ((6, 12), 12, (12, outputs), outputs))
    return Autoencoder(Dense(w, b, *UNITS[unit]), Dense(back, c, output))


def peer(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def randomised(module):
    for name, parameter in module.named_parameters():
        values = RNG.normal(size=parameter.shape)
        parameter.data[:] = parameter.new_tensor(abs(values) if name == "threshold" else values)
    return module


def assert_agrees(model, sae):
    x = peer("torch").from_numpy(X)
    if hasattr(sae, "num_latents"):
        out = sae(x)
        h, z = x.new_zeros(20, 12).scatter(1, out.latent_indices, out.latent_acts), out.sae_out
    else:
        h, z = sae.encode(x), sae(x)
    assert h.count_nonzero() > 20
    assert_close(jaxae.encode(model, X), h.detach().numpy())
    assert_close(jaxae.reconstruct(model, X), z.detach().numpy())


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("outputs", [6, 4])
def test_saelens_reads_ours(tmp_path, unit, outputs):
    model = dictionary(unit, outputs)
    jaxae.save_dictionary(tmp_path, model, metadata={"hook_name": "blocks.3.hook_resid_post"})
    sae = peer("sae_lens").SAE.load_from_disk(tmp_path)
    assert_agrees(model, sae)
    assert sae.cfg.metadata.hook_name == "blocks.3.hook_resid_post"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("StandardSAE", {}),
        ("StandardSAE", {"apply_b_dec_to_input": False}),
        ("JumpReLUSAE", {}),
        ("TopKSAE", {"k": 3}),
        ("TopKSAE", {"k": 3, "rescale_acts_by_decoder_norm": True}),
        ("Transcoder", {"d_out": 4, "apply_b_dec_to_input": False}),
        ("JumpReLUTranscoder", {"d_out": 4, "apply_b_dec_to_input": False}),
        ("TopKTranscoder", {"d_out": 4, "apply_b_dec_to_input": False, "k": 3}),
    ],
)
def test_we_read_saelens(tmp_path, name, settings):
    package = peer("sae_lens")
    sae = randomised(getattr(package, name)(getattr(package, f"{name}Config")(6, 12, **settings)))
    sae.save_model(tmp_path)
    assert_agrees(jaxae.load_dictionary(tmp_path), sae)


@pytest.mark.parametrize("transcoder", [False, True])
def test_sparsify_both_ways(tmp_path, transcoder):
    sparsify, model = peer("sparsify"), dictionary()
    jaxae.save_dictionary(tmp_path, model, "sparsify", transcoder=transcoder)
    assert_agrees(model, sparsify.Sae.load_from_disk(tmp_path))
    config = sparsify.SaeConfig(expansion_factor=2, k=3, transcode=transcoder)
    (sae := randomised(sparsify.Sae(6, config))).save_to_disk(tmp_path)
    assert_agrees(jaxae.load_dictionary(tmp_path), sae)


@pytest.mark.parametrize(
    ("unit", "format"), [("top-k", "sparsify"), *((unit, "saelens") for unit in UNITS)]
)
def test_a_round_trip(tmp_path, unit, format):
    model = dictionary(unit)
    jaxae.save_dictionary(tmp_path / "new", model, format)
    assert_close(jaxae.load_dictionary(tmp_path / "new"), model)
    with pytest.raises(ValueError, match="read it with load_dictionary"):
        jaxae.load(tmp_path / "new")


def test_float64_stays_so(tmp_path, float64):
    model = jax.tree.map(lambda a: a + np.float64(1e9), dictionary())
    jaxae.save_dictionary(tmp_path, model, metadata={"layer": np.int64(3)})
    assert_close(jaxae.load_dictionary(tmp_path), model, 0)


def edit(folder, config=None, tensors=None):
    path, (weights,) = folder / "cfg.json", folder.glob("*.safetensors")
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    safetensors.numpy.save_file(safetensors.numpy.load_file(weights) | (tensors or {}), weights)


def test_an_older_saelens_layout_in_bfloat16(tmp_path):
    jaxae.save_dictionary(tmp_path, model := dictionary("relu"))
    w = model.encoder.w.astype(jnp.bfloat16)
    config = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2}, "metadata": {}}
    edit(tmp_path, config, {"W_enc": w, "scaling_factor": np.ones(12, "f")})
    expected = Dense(w.astype("f"), model.encoder.b, "top-k", 2)
    assert_close(jaxae.load_dictionary(tmp_path).encoder, expected)


@pytest.mark.parametrize(
    ("format", "config", "tensors", "message"),
    [
        ("saelens", {"architecture": "gated"}, {}, "architecture='gated'"),
        ("saelens", {"normalize_activations": "layer_norm"}, {}, "normalize_activations"),
        ("saelens", {"reshape_activations": "hook_z"}, {}, "reshape_activations"),
        ("saelens", {"activation_fn_str": "tanh-relu"}, {}, "activation_fn_str"),
        ("saelens", {"k": 13}, {}, "k=13"),
        ("saelens", {"architecture": "jumprelu"}, {}, "no 'threshold'"),
        ("saelens", {}, {"scaling_factor": np.full(12, 2.0)}, "scaling_factor"),
        ("saelens", {}, {"b_enc": np.zeros(5)}, "do not fit"),
        ("sparsify", {"activation": "groupmax"}, {}, "activation='groupmax'"),
        ("sparsify", {"skip_connection": True}, {}, "skip_connection"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, format, config, tensors, message):
    jaxae.save_dictionary(tmp_path, dictionary(), format)
    edit(tmp_path, config, tensors)
    with pytest.raises(ValueError, match=message):
        jaxae.load_dictionary(tmp_path)


@pytest.mark.parametrize(
    ("model", "format", "message"),
    [
        (dictionary("jump"), "sparsify", "no JumpReLU"),
        (dictionary(outputs=4), "sparsify", "as wide as the input"),
        (dictionary(output="sigmoid"), "saelens", "linear output"),
        (dictionary(), "torch", "unknown format"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, model, format, message):
    with pytest.raises(ValueError, match=message):
        jaxae.save_dictionary(tmp_path, model, format)
    assert not list(tmp_path.iterdir())


def test_folders_that_hold_something_else(tmp_path):
    jaxae.save_dictionary(folder := tmp_path / "layers.3", model := dictionary())
    with pytest.raises(ValueError, match="another folder"):
        jaxae.save_dictionary(folder, model, "sparsify")
    with pytest.raises(ValueError, match=r"such as layers\.3"):
        jaxae.load_dictionary(tmp_path)
    assert_close(jaxae.load_dictionary(folder), model)
    (folder / "sae_weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="cannot load"):
        jaxae.load_dictionary(folder)
