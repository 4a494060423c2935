import numpy as np
import pytest
from messy import as_polars, people, with_gaps
from scipy.special import expit
from sklearn.datasets import load_digits, load_wine
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxae
from jaxae.sklearn import AutoencoderClassifier, AutoencoderRegressor

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 3000, 4))


def classifier(**options):
    return AutoencoderClassifier(**{"random_state": 0, "members": 2} | options)


@pytest.mark.parametrize("count", [1, 45, 600])
def test_a_sentinel_does_not_erase_its_column(count):
    wild = X.copy()
    wild[:count, 0] = -9999
    assert classifier().fit(wild, X[:, 0] > 0).score(NEW, NEW[:, 0] > 0) > 0.98


def test_a_rare_class_gets_its_true_probability():
    y = np.random.default_rng(1).random(3000) < expit(2 * X[:, 0] - 5)
    truth = expit(2 * NEW[:, 0] - 5)
    found = classifier(members=5).fit(X, y).predict_proba(NEW)[:, 1]
    assert found.sum() == pytest.approx(truth.sum(), rel=0.2)
    assert np.abs(found - truth).mean() < 0.4 * truth.mean()
    balanced = classifier(class_weight="balanced").fit(X, y).predict(NEW)
    assert np.average(balanced, weights=truth) > 0.7 > np.average(found > 0.5, weights=truth)


def test_weights_decide_between_rows_that_disagree():
    x, weight = np.r_[X, X], np.repeat([0.3, 0.1], 3000)
    found = classifier().fit(x, np.r_[X[:, 0] > 0, X[:, 0] < 0], sample_weight=weight)
    assert found.predict_proba(NEW)[NEW[:, 0] > 0.5, 1].mean() == pytest.approx(0.75, abs=0.06)
    line = AutoencoderRegressor(members=2, random_state=0).fit(x, np.r_[X, -X][:, 0], weight)
    assert np.polyfit(NEW[:, 0], line.predict(NEW), 1)[0] == pytest.approx(0.5, abs=0.1)


def test_unlabelled_rows_cut_the_error_by_a_third():
    x, y = load_digits(return_X_y=True)
    errors = []
    for first in range(3):  # the gain varies with the rows that are labelled
        few = np.concatenate([np.flatnonzero(y == digit)[first::35][:5] for digit in range(10)])
        marked = np.where(np.isin(np.arange(len(y)), few), y, -1)
        alone = classifier(members=None).fit(x[few], y[few])
        helped = classifier(members=None, unlabelled_label=-1).fit(x, marked)
        errors.append([1 - each.score(x, y) for each in (alone, helped)])
    assert helped.classes_.tolist() == list(range(10))
    without, with_them = np.mean(errors, 0)
    assert with_them < 2 / 3 * without


def test_minus_one_is_a_class_only_where_that_is_clear():
    three = np.digitize(X[:, 0], [-0.5, 0.5]) - 1
    with pytest.raises(ValueError, match="unlabelled_label=-1"):
        classifier().fit(X, three)
    assert classifier(unlabelled_label=None).fit(X, three).classes_.tolist() == [-1, 0, 1]
    assert classifier().fit(X, np.sign(X[:, 0])).classes_.tolist() == [-1, 1]
    words = np.array(["low", None, "high"])[three + 1]
    with pytest.raises(ValueError, match=r"unlabelled_label=np\.nan"):
        classifier().fit(X, words)
    assert classifier(unlabelled_label=np.nan).fit(X, words).classes_.tolist() == ["high", "low"]
    mixed = classifier(unlabelled_label=-1).fit(X, listed := [word or -1 for word in words])
    assert mixed.classes_.tolist() == ["high", "low"]
    assert mixed.score(X, listed) > 0.99
    with pytest.raises(ValueError, match=r"column 0 is far from .* their units"):
        mixed.predict(255 * X + 1000)


def test_a_sentinel_among_the_targets_is_named():
    with pytest.raises(ValueError, match="y has -9999"):
        AutoencoderRegressor().fit(X, np.r_[-9999, X[1:, 0]])


def test_unlabelled_rows_cannot_skip_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), classifier())
    with pytest.raises(ValueError, match="skip the pipeline's earlier steps"):
        pipeline.fit(X, X[:, 0] > 0, autoencoderclassifier__unlabelled=NEW)


def test_the_pytree_takes_scaled_rows_and_refuses_raw_ones():
    x, y = load_wine(return_X_y=True)
    found = classifier().fit(x, y)
    z = (x - found.mean_) / found.scale_
    np.testing.assert_array_equal(jaxae.predict(found.model_, z), found.predict(x))
    with pytest.raises(ValueError, match="was trained on"):
        jaxae.predict(found.model_, x)


def test_several_targets_in_their_own_units_from_a_messy_table():
    def targets(table):
        return np.c_[
            1e9 + table.height + 30 * (table.town == "Lima"), 1e-6 * (table.town == "Oslo")
        ]

    table, new = people(1500), people(500, seed=1)
    regressor = AutoencoderRegressor(members=2, random_state=0)
    regressor.fit(with_gaps(table, 0.05), targets(table), unlabelled=new)
    errors = np.sqrt(((regressor.predict(new) - targets(new)) ** 2).mean(0))
    assert (errors < 0.2 * targets(new).std(0)).all()
    assert np.isfinite(regressor.predict(new.assign(town="Rome", mass=1e20))).all()


def test_a_polars_frame_trains_as_a_pandas_one():
    table, new = with_gaps(people(300)), people(100, seed=1)
    y, weight = people(300).town, np.arange(300) % 3
    first = classifier().fit(table, y, new, weight)
    second = classifier().fit(as_polars(table), y, as_polars(new), weight)
    assert second.feature_names_in_.tolist() == list(table)
    np.testing.assert_allclose(
        second.predict_proba(as_polars(new)), first.predict_proba(new), atol=0.05
    )
    with pytest.raises(ValueError, match="in that order"):
        second.predict(as_polars(new.iloc[:, ::-1]))


def test_a_few_labels_of_overlapping_classes_are_learnt_from():
    for seed in range(2):
        rng = np.random.default_rng(seed)
        y = (rng.random(2000) < 0.22).astype(int)
        x = rng.normal(0.7 * y[:, None] * (np.arange(11) < 4))
        models = (classifier(members=None).fit(x[:60], y[:60], rest) for rest in (None, x))
        alone, helped = (roc_auc_score(y, model.predict_proba(x)[:, 1]) for model in models)
        assert min(alone, helped) > 0.65  # a constant gets 0.5, and a linear model under 0.8
