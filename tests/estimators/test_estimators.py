import pickle

import numpy as np
import pandas as pd
import pytest
from messy import people, with_gaps
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxae
from jaxae.sklearn import (
    AutoencoderClassifier,
    AutoencoderDetector,
    AutoencoderImputer,
    AutoencoderRegressor,
    AutoencoderTransformer,
)

X, Y = load_wine(return_X_y=True, as_frame=True)
ESTIMATORS = [
    AutoencoderTransformer(),
    AutoencoderDetector(epochs=60),
    AutoencoderClassifier((32,), epochs=100, members=1),
    AutoencoderRegressor((32,), epochs=100, members=1),
    AutoencoderImputer(16, 1, epochs=10),
]


@pytest.mark.filterwarnings("ignore:.*rows are too few", "ignore:.*learnt nothing")
@parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_transformer_keeps_names_and_units():
    table = X.assign(time=1.7e9 + X.hue)
    transformer = AutoencoderTransformer(random_state=0).set_output(transform="pandas")
    codes = transformer.fit_transform(table)
    assert codes.columns[0] == "autoencodertransformer0"
    assert ((transformer.inverse_transform(codes) - table).std() < 0.2 * table.std()).all()
    with pytest.raises(ValueError, match="feature names"):
        transformer.transform(table[table.columns[::-1]])


def test_grid_search_over_a_pipeline_with_text_labels():
    labels = np.array(["barolo", "grignolino", "barbera"])[Y]
    pipeline = make_pipeline(AutoencoderClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"autoencoderclassifier__corruption": [0.1, 0.3]}, cv=2)
    assert search.fit(X, labels).best_score_ > 0.93
    assert (pickle.loads(pickle.dumps(search)).predict(X) == labels).all()


def test_the_detectors_false_alarm_rate_holds_on_new_rows():
    normal, new = np.random.default_rng(0).normal(size=(2, 5000, 4))
    detector = AutoencoderDetector(epochs=5, random_state=0).fit(normal)
    assert (detector.predict(new) == -1).mean() == pytest.approx(0.05, abs=0.02)
    assert (detector.predict(new + 8) == -1).all()
    with pytest.warns(UserWarning, match="too few"):
        detector.fit(normal[:18])


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: type(each).__name__)
def test_a_messy_frame_is_learnt_saved_and_loaded_whole(estimator, tmp_path):
    table, name = with_gaps(people(400)), type(estimator).__name__
    y = people(400).height if "Regressor" in name else np.where(people(400).tall, "tall", "short")
    estimator = clone(estimator).set_params(random_state=np.random.RandomState(0))
    if "Classifier" in name:
        estimator.set_params(class_weight={"tall": np.float64(2)})
    with pytest.raises(ValueError, match=r"'day' of (X|x) holds dates"):
        estimator.fit(table.assign(day=pd.Timestamp(0)), y)
    with pytest.raises(NotFittedError):
        jaxae.save(tmp_path / "model", estimator)
    jaxae.save(tmp_path / "model", estimator.fit(table, y, sample_weight=np.arange(400) % 3))
    loaded = jaxae.load(tmp_path / "model")
    assert loaded.get_params() == estimator.get_params() | {"random_state": None}
    assert loaded.feature_names_in_.tolist() == list(table)
    methods = [
        m for m in ("transform", "predict", "predict_proba", "feature_scores") if hasattr(loaded, m)
    ]
    for method in methods:
        np.testing.assert_array_equal(
            *(getattr(each, method)(table) for each in (loaded, estimator))
        )
    with pytest.raises(ValueError, match="feature names"):
        getattr(loaded, methods[0])(table.iloc[:, ::-1])


def test_only_our_own_estimators_are_saved(tmp_path):
    with pytest.raises(ValueError, match=r"not a Pipeline.*pipeline\[-1\]"):
        jaxae.save(tmp_path / "model", make_pipeline(AutoencoderClassifier()))


def test_the_transformer_gives_categories_back():
    table = people(400)
    transformer = AutoencoderTransformer(random_state=0)
    assert (
        transformer.inverse_transform(transformer.fit_transform(table))[:, 4] == table.town
    ).all()
