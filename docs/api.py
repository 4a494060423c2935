"""Writes api.md from the public docstrings."""

import dataclasses
import inspect
import operator
from pathlib import Path

import jaxae

SECTIONS = {
    "Models": "Dense Autoencoder Classifier Regressor init save load",
    "Running a model": "encode codes decode reconstruct logits predict",
    "The loss": "Objective corrupt loss loss_terms",
    "Training": "fit pretrain fit_head finetune fit_ladder choose_radius Adam Averaged LBFGS "
    "Optax History Status",
    "Watching, and streams": "Report Stream StreamError",
    "Your own loop": "init_state step State",
    "The core": "core.encode core.decode core.corrupt core.loss core.Activation core.Elementwise "
    "core.TopK core.JumpReLU core.Noise core.Error core.Batch core.Batch.mean core.Batch.now "
    "core.Batch.noise core.Batch.pooled_mean core.Loss core.Aux core.Supervision core.Trimmed "
    "core.static core.fixed",
    "Many at once": "map_layers layer_statistics fit_layers sweep Sweep Sweep.table Sweep.rank",
    "Dictionaries": "fit_dictionary encode_sparse dictionary_metrics top_examples save_dictionary "
    "load_dictionary",
    "Anomalies": "fit_detector Detector anomaly_score anomaly_threshold expected_values",
    "Gaps and signals": "restore fit_signal SignalModel restore_signal reconstruct_signal windows",
    "Data, recipes": "datasets.load datasets.Dataset recipes.train recipes.Recipe "
    "recipes.LadderRecipe recipes.Result recipes.AtMost",
    "Plots": "plots.filters plots.reconstructions plots.comparison plots.learning_curves "
    "plots.frequencies plots.scores plots.explanation",
    "scikit-learn": "sklearn.AutoencoderImputer sklearn.AutoencoderImputer.sample "
    "sklearn.AutoencoderClassifier sklearn.AutoencoderClassifier.fit sklearn.AutoencoderRegressor "
    "sklearn.AutoencoderRegressor.fit sklearn.AutoencoderTransformer sklearn.AutoencoderDetector "
    "sklearn.AutoencoderDetector.feature_scores sklearn.AutoencoderDetector.expected_values",
    "Flax": "nnx.to_nnx nnx.Network.encode nnx.Network.to_model",
}
INTRODUCTIONS = {
    "Models": "A `Stack` is a tuple of `Autoencoder`, from the input upwards.",
    "Training": jaxae.training.trainers.__doc__,
    "The core": jaxae.core.__doc__,
    "scikit-learn": jaxae.sklearn.__doc__,
}


def parameter_text(parameter):
    name, default = parameter.name, parameter.default
    if default is parameter.empty:
        return {parameter.VAR_KEYWORD: "**", parameter.VAR_POSITIONAL: "*"}.get(
            parameter.kind, ""
        ) + name
    if inspect.isfunction(default):
        return f"{name}=identity"
    is_record = dataclasses.is_dataclass(default)
    return f"{name}={type(default).__name__}()" if is_record else f"{name}={default!r}"


def entry(name):
    value = operator.attrgetter(name)(jaxae)
    if value is jaxae.Status:
        call = "Status." + ", ".join(status.name for status in value)
    elif value in (jaxae.StreamError, jaxae.core.Activation, jaxae.core.Loss) or name.endswith(
        "AtMost"
    ):
        call = name
    else:
        signature = inspect.signature(value)
        parameters = [p for p in signature.parameters.values() if p.name != "self"]
        texts = [parameter_text(p) for p in parameters]
        keywords = [i for i, p in enumerate(parameters) if p.kind == p.KEYWORD_ONLY]
        if keywords and all(p.kind != p.VAR_POSITIONAL for p in parameters):
            texts.insert(keywords[0], "*")
        call = f"{name}({', '.join(texts)})"
    return f"### {name}\n\n`{call}`\n\n{inspect.getdoc(value)}"


def reference():
    parts = ["# API reference\n\nEverything here is under `jaxae`. `docs/api.py` writes this page."]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", INTRODUCTIONS.get(title, "").strip(), *map(entry, names.split())]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
