"""Dictionaries in the folders of SAELens and sparsify. docs/file-format.md has the mapping."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.flax
import safetensors.numpy
from jax import Array

from jaxae.core import activations, models, names
from jaxae.core.activations import Activation, JumpReLU, TopK
from jaxae.core.models import Autoencoder, Dense
from jaxae.core.pytrees import float_type
from jaxae.data import files, networks
from jaxae.data.arrays import Data
from jaxae.data.files import Json

type Tensors = dict[str, Data]
type Config = dict[str, Json]

WEIGHTS = {"saelens": "sae_weights.safetensors", "sparsify": "sae.safetensors"}
CONFIG = "cfg.json"
ARCHITECTURES = ("standard", "topk", "jumprelu")
TRANSCODERS = ("transcoder", "topk_transcoder", "jumprelu_transcoder")


def save_dictionary(
    folder: str | os.PathLike[str],
    model: Autoencoder,
    format: str = "saelens",
    *,
    transcoder: bool = False,
    metadata: Mapping[str, Json] | None = None,
) -> None:
    """Writes a folder for `sae_lens.SAE.load_from_disk`, or `sparsify.Sae.load_from_disk`.

    `format` is `"saelens"` or `"sparsify"`, which holds only top-k. Say if this is a `transcoder`,
    unless its widths show it. SAELens's `metadata` takes its `model_name`, `hook_name` and so on.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"save_dictionary takes the folder first; got {type(folder).__name__}")
    names.choice("format", format, WEIGHTS)
    encoder, decoder = _layers(model)
    transcoder = transcoder or len(encoder.w) != len(decoder.b)
    if format == "saelens":
        config, tensors = _to_saelens(encoder, decoder, transcoder, metadata or {})
    elif metadata:
        raise ValueError("sparsify's format has no metadata; leave it out")
    else:
        config, tensors = _to_sparsify(encoder, decoder, transcoder)
    dtype = np.promote_types(float_type(model), np.float32)
    config |= {"dtype": dtype.name} if format == "saelens" else {}
    folder, text = Path(folder).expanduser(), json.dumps(config, indent=2, default=_plain)
    others = [name for name in WEIGHTS.values() if name != WEIGHTS[format]]
    if (folder / CONFIG).exists() and (
        not (folder / WEIGHTS[format]).exists() or any((folder / n).exists() for n in others)
    ):
        raise ValueError(f"{folder} has a {CONFIG} that is not this format's; use another folder")
    if folder.is_file():
        raise ValueError(f"{folder} is a file; save_dictionary writes a folder")
    stored = {name: np.asarray(a, dtype, order="C") for name, a in tensors.items()}
    files.replace(folder / WEIGHTS[format], safetensors.numpy.save(stored))
    files.replace(folder / CONFIG, text.encode())


def _plain(value: object) -> object:
    if not isinstance(value, np.generic | np.ndarray | jax.Array):
        raise ValueError(f"metadata must be fit for JSON, but holds a {type(value).__name__}")
    return value.tolist()


def _layers(model: Autoencoder) -> tuple[Dense, Dense]:
    networks.encoders(model)
    layers = jax.tree.map(lambda a: np.asarray(a, float), models.unrolled(model))
    if len(layers) != 2 or not all(type(layer) is Dense for layer in layers):
        raise ValueError("these formats hold one plain encoder and decoder; use jaxae.save")
    encoder, decoder = layers
    if decoder.unit is not activations.LINEAR:
        title = names.title(decoder.unit)
        raise ValueError(f'these formats have a linear output, not {title}; use output="linear"')
    if not all(np.isfinite(a).all() for a in jax.tree.leaves(layers)):
        raise ValueError("this model's weights are not finite: its training diverged")
    return encoder, decoder


def _to_saelens(
    encoder: Dense, decoder: Dense, transcoder: bool, metadata: Mapping[str, Json]
) -> tuple[Config, Tensors]:
    tensors: Tensors = {
        "W_enc": encoder.w,
        "b_enc": encoder.b,
        "W_dec": decoder.w,
        "b_dec": decoder.b,
    }
    config: Config = {
        "d_in": len(encoder.w),
        "d_sae": len(encoder.b),
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        # Without a version, it would be read as an older layout.
        "metadata": {"sae_lens_version": "6.0.0", "sae_lens_training_version": None, **metadata},
    }
    unit = encoder.unit
    if isinstance(unit, TopK):
        kind, config = "topk", config | {"k": unit.k, "rescale_acts_by_decoder_norm": False}
    elif isinstance(unit, JumpReLU):
        kind, tensors["threshold"] = "jumprelu", np.broadcast_to(unit.threshold, encoder.b.shape)
    elif unit is activations.RELU:
        kind = "standard"
    else:
        raise ValueError(f"SAELens's format has no {names.title(unit)} activation; use jaxae.save")
    if transcoder:
        kind, config["d_out"] = TRANSCODERS[ARCHITECTURES.index(kind)], len(decoder.b)
    return config | {"architecture": kind}, tensors


def _to_sparsify(encoder: Dense, decoder: Dense, transcoder: bool) -> tuple[Config, Tensors]:
    if not isinstance(unit := encoder.unit, TopK):
        title = names.title(unit)
        raise ValueError(f'sparsify has top-k but no {title} activation; use format="saelens"')
    if len(encoder.w) != len(decoder.b):
        raise ValueError('sparsify needs a target as wide as the input; use format="saelens"')
    config: Config = {
        "activation": "topk",
        "d_in": len(encoder.w),
        "num_latents": len(encoder.b),
        "k": unit.k,
        "normalize_decoder": bool(np.allclose(np.linalg.norm(decoder.w, axis=1), 1, atol=1e-3)),
        "skip_connection": False,
        "transcode": transcoder,
    }
    bias = encoder.b if transcoder else encoder.b + decoder.b @ encoder.w
    tensors: Tensors = {"encoder.weight": encoder.w.T, "encoder.bias": bias}
    return config, tensors | {"W_dec": decoder.w, "b_dec": decoder.b}


def load_dictionary(folder: str | os.PathLike[str]) -> Autoencoder:
    """Reads a folder that SAELens, sparsify or `save_dictionary` wrote.

    It gives the same codes and outputs as they do. A setting that would not is refused by name.
    """
    folder = Path(folder).expanduser()
    found = [format for format, name in WEIGHTS.items() if (folder / name).is_file()]
    if len(found) != 1 or not (folder / CONFIG).is_file():
        inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
        raise ValueError(
            f"{folder} must be a folder with {CONFIG} and one of {' or '.join(WEIGHTS.values())}"
            + (f"; try one of its folders, such as {inner[0]}" if inner else "")
        )
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        stored = safetensors.flax.load_file(folder / WEIGHTS[found[0]])
        tensors: Tensors = {name: np.asarray(array, float) for name, array in stored.items()}
        model = (_from_saelens if found == ["saelens"] else _from_sparsify)(config, tensors)
        dtype = jnp.result_type(np.float32, *stored.values())
        if tensors:
            raise ValueError(f"jaxae has no place for its tensor {min(tensors)}")
    except KeyError as error:
        raise ValueError(f"cannot load {folder}: it has no {error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load {folder}: {error}") from None
    return jax.tree.map(lambda a: a.astype(dtype), model)


def _require(config: Config, **allowed: tuple[Json, ...]) -> None:
    """A setting that is absent is taken to have its default, which we can honour."""
    for name, values in allowed.items():
        if config.get(name, values[0]) not in values:
            raise ValueError(f"jaxae cannot honour its {name}={config[name]!r}")


def _from_saelens(config: Config, tensors: Tensors) -> Autoencoder:
    """Takes out the tensors that it uses."""
    _require(
        config,
        architecture=ARCHITECTURES + TRANSCODERS,
        normalize_activations=("none", None, False),
        reshape_activations=("none",),
        activation_fn=("relu", "topk"),
        activation_fn_str=("relu", "topk"),
    )
    kind, k = str(config.get("architecture", "standard")), config.get("k")
    if "topk" in (config.get("activation_fn"), config.get("activation_fn_str")):  # before 6.0
        options = cast(Config, config["activation_fn_kwargs"])
        _require(options, signed=(False,))
        kind, k = "topk", options["k"]
    if (tensors.get("scaling_factor", np.ones(1)) == 1).all():
        tensors.pop("scaling_factor", None)
    w, b, back, offset = map(tensors.pop, ("W_enc", "b_enc", "W_dec", "b_dec"))
    _require_shapes(w, b, back, offset)
    if kind in ARCHITECTURES and config.get("apply_b_dec_to_input", True):
        b = b - offset @ w
    if kind.startswith("topk") and config.get("rescale_acts_by_decoder_norm"):
        norms = np.linalg.norm(back, axis=1)
        w, b, back = w * norms, b * norms, back / np.where(norms > 0, norms, 1)[:, None]
    if kind.startswith("topk"):
        encoder = _dense(w, b, names.TOP_K, _checked_k(k, len(b)))
    elif kind.startswith("jumprelu"):
        encoder = _dense(
            w, b, JumpReLU(_placed(np.broadcast_to(tensors.pop("threshold"), b.shape)))
        )
    else:
        encoder = _dense(w, b, "relu")
    return Autoencoder(encoder, _dense(back, offset, "linear"))


def _from_sparsify(config: Config, tensors: Tensors) -> Autoencoder:
    _require(config, activation=("topk",), skip_connection=(False,), signed=(False,))
    rows, b, back, offset = map(tensors.pop, ("encoder.weight", "encoder.bias", "W_dec", "b_dec"))
    _require_shapes(rows.T, b, back, offset)
    b = b if config.get("transcode") else b - rows @ offset
    encoder = _dense(rows.T, b, names.TOP_K, _checked_k(config["k"], len(b)))
    return Autoencoder(encoder, _dense(back, offset, "linear"))


def _placed(array: Data) -> Array:
    return jax.device_put(np.asarray(array, order="C"))


def _dense(w: Data, b: Data, activation: str | Activation, k: int | None = None) -> Dense:
    return Dense(_placed(w), _placed(b), activation, k)


def _require_shapes(w: Data, b: Data, back: Data, offset: Data) -> None:
    if w.shape[1:] != b.shape or back.shape != b.shape + offset.shape or back.ndim != 2:
        shapes = ", ".join(str(a.shape) for a in (w, b, back, offset))
        raise ValueError(f"its weights and biases do not fit together: {shapes}")


def _checked_k(k: Json, latents: int) -> int:
    if type(k) is not int or not 1 <= k <= latents:
        raise ValueError(f"its k={k!r} is not a whole number from 1 to {latents}")
    return k
