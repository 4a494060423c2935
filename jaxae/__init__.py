"""Stacked sparse and denoising autoencoders in JAX."""

import importlib
from types import ModuleType

from jaxae import core
from jaxae.core.models import Autoencoder, Classifier, Dense, Regressor, Stack
from jaxae.core.objective import Objective
from jaxae.data.streams import Stream, StreamError
from jaxae.inference import codes, corrupt, decode, encode, logits, predict, reconstruct
from jaxae.methods.anomalies.detector import Detector
from jaxae.methods.anomalies.fitting import fit_detector
from jaxae.methods.anomalies.scores import anomaly_score, expected_values
from jaxae.methods.anomalies.thresholds import anomaly_threshold
from jaxae.methods.dictionaries.analysis import dictionary_metrics, encode_sparse, top_examples
from jaxae.methods.dictionaries.fitting import fit_dictionary
from jaxae.methods.ladder.fitting import fit_ladder
from jaxae.methods.radius import choose_radius
from jaxae.methods.restoration import restore
from jaxae.methods.signals.fitting import SignalModel, fit_signal
from jaxae.methods.signals.restoration import reconstruct_signal, restore_signal
from jaxae.methods.signals.windows import windows
from jaxae.solvers.adam import Adam
from jaxae.solvers.averaged import Averaged
from jaxae.solvers.lbfgs import LBFGS
from jaxae.solvers.optax import Optax
from jaxae.solvers.protocol import Status
from jaxae.storage import load, save
from jaxae.storage.dictionaries import load_dictionary, save_dictionary
from jaxae.training.classifiers import finetune, fit_head
from jaxae.training.evaluation import loss, loss_terms
from jaxae.training.history import History, Report
from jaxae.training.initialisation import init
from jaxae.training.layers import fit_layers, layer_statistics, map_layers
from jaxae.training.starting import init_state
from jaxae.training.step import State, step
from jaxae.training.sweeps import Sweep, sweep
from jaxae.training.trainers import fit, pretrain

__version__ = "0.2.0"
__all__ = [
    "LBFGS",
    "Adam",
    "Autoencoder",
    "Averaged",
    "Classifier",
    "Dense",
    "Detector",
    "History",
    "Objective",
    "Optax",
    "Regressor",
    "Report",
    "SignalModel",
    "Stack",
    "State",
    "Status",
    "Stream",
    "StreamError",
    "Sweep",
    "anomaly_score",
    "anomaly_threshold",
    "choose_radius",
    "codes",
    "core",
    "corrupt",
    "decode",
    "dictionary_metrics",
    "encode",
    "encode_sparse",
    "expected_values",
    "finetune",
    "fit",
    "fit_detector",
    "fit_dictionary",
    "fit_head",
    "fit_ladder",
    "fit_layers",
    "fit_signal",
    "init",
    "init_state",
    "layer_statistics",
    "load",
    "load_dictionary",
    "logits",
    "loss",
    "loss_terms",
    "map_layers",
    "predict",
    "pretrain",
    "reconstruct",
    "reconstruct_signal",
    "restore",
    "restore_signal",
    "save",
    "save_dictionary",
    "step",
    "sweep",
    "top_examples",
    "windows",
]


def __getattr__(name: str) -> ModuleType:
    """The edges have heavy imports, so each is loaded when it is first used."""
    if name in ("datasets", "nnx", "plots", "recipes", "sklearn"):
        return importlib.import_module(f"jaxae.{name}")
    raise AttributeError(f"module 'jaxae' has no attribute {name!r}")
