import pickle

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxae.sklearn import AutoencoderClassifier, AutoencoderDetector, AutoencoderTransformer

X, Y = load_wine(return_X_y=True, as_frame=True)
ESTIMATORS = [AutoencoderTransformer(), AutoencoderClassifier(), AutoencoderDetector()]


@pytest.mark.filterwarnings("ignore:.*rows are too few")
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


def test_unlabelled_rows_reach_pretraining():
    classifier = AutoencoderClassifier(random_state=0).fit(X[::10], Y[::10], unlabelled=X)
    np.testing.assert_allclose(classifier.mean_, np.r_[X[::10], X].mean(0))
    assert classifier.score(X, Y) > 0.85
    # The same columns, shuffled apart, give the same scaling but other features.
    apart = X.apply(lambda column: column.sample(frac=1, random_state=len(column.name)).values)
    other = AutoencoderClassifier(random_state=0).fit(X[::10], Y[::10], unlabelled=apart)
    np.testing.assert_allclose((other.mean_, other.scale_), (classifier.mean_, classifier.scale_))
    assert np.abs(other.model_.encoders[0].w - classifier.model_.encoders[0].w).mean() > 0.01


def test_the_detectors_false_alarm_rate_holds_on_new_rows():
    normal, new = np.random.default_rng(0).normal(size=(2, 5000, 4))
    detector = AutoencoderDetector(epochs=5, random_state=0).fit(normal)
    assert (detector.predict(new) == -1).mean() == pytest.approx(0.05, abs=0.02)
    assert (detector.predict(new + 8) == -1).all()
    with pytest.warns(UserWarning, match="too few"):
        detector.fit(normal[:20])


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_errors_name_the_column(estimator):
    with pytest.raises(ValueError, match="'town'"):
        estimator.fit(X.assign(town="Asti"), Y)
    with pytest.raises(ValueError, match="NaN at row 3, column 'hue'"):
        estimator.fit(X.assign(hue=X.hue.where(X.index != 3)), Y)
