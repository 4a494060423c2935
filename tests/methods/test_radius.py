import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxae
from jaxae import recipes
from jaxae.datasets import Dataset


def rare_class():
    """Normal rows, with an 11% class that is set by a linear rule and so has no margin."""
    x = np.random.default_rng(0).normal(size=(1640, 30)).astype("f")
    score = x[:, 0] + x[:, 1]
    y = (score > np.quantile(score, 0.89)).astype(int)
    return Dataset(x[:640], y[:640], x[640:], y[640:], None)


def small_recipe(data, **finetune):
    recipe = recipes.denoising(data)
    return dataclasses.replace(recipe, hidden=(64,), finetune=recipe.finetune | finetune)


def linear(key, x, y):
    return jaxae.fit_head(key, (), x, y)[0]


@pytest.fixture(scope="module")
def blobs():
    y = np.arange(200) % 2
    return (np.random.default_rng(0).normal(size=(200, 30)) + 3 * y[:, None]).astype("f"), y


def test_the_recipe_keeps_a_rare_class_but_obeys_an_explicit_radius(key):
    data = rare_class()
    largest = float(recipes.denoising(data).finetune["radius"])
    chosen = recipes.train(key, data, small_recipe(data, unlabelled=data.x)).metrics
    given = recipes.train(key, data, small_recipe(data, radius=largest)).metrics
    assert (chosen["radius"] or 0) < largest == given["radius"]
    assert chosen["test_accuracy"] > 0.94 > 0.91 > given["test_accuracy"]
    assert json.loads(json.dumps(chosen)) == chosen


def test_the_recipe_resumes_with_the_same_radius(key, blobs, tmp_path):
    data = Dataset(*blobs, *blobs, None)
    recipe = small_recipe(data)
    first, second = (recipes.train(key, data, recipe, checkpoint=tmp_path) for _ in range(2))
    assert first.metrics["radius"] == second.metrics["radius"] == recipe.finetune["radius"]
    jax.tree.map(np.testing.assert_array_equal, first.model, second.model)


def test_classes_far_apart_get_a_fifth_of_the_spread_in_their_own_units(key, blobs):
    x, y = 1000 * blobs[0], blobs[1]
    radius = jaxae.choose_radius(key, linear(key, x, y), x, y)
    assert radius == pytest.approx(x.var(0).sum() ** 0.5 / 5, rel=0.01)


def test_a_class_that_no_pilot_learns_gives_no_radius(key, blobs):
    x, y = blobs[0].copy(), blobs[1].copy()
    x[:60], y[:60] = x[0], 0
    y[:12] = 2  # outnumbered by identical rows of class 0
    assert jaxae.choose_radius(key, linear(key, x, y), x, y) is None


def test_classes_of_one_or_two_rows(key, blobs):
    x, y = blobs[0], np.concatenate([[2, 3, 3], blobs[1][3:]])
    model = linear(key, x, y)
    assert jaxae.choose_radius(key, model, x, y, radius=0.1) == 0.1
    assert jaxae.choose_radius(key, model, x[:3], y[:3]) is None


def test_pilots_are_short_and_their_heads_have_not_seen_the_held_out_labels(key, monkeypatch):
    x, y = np.eye(40, dtype="f"), np.arange(40) % 2  # only memory can get these right
    steps = []

    def finetune(key, start, known, labels, solver, **options):
        unseen = known.sum(0) == 0
        assert np.bincount(y[unseen]).tolist() == [5, 5]
        assert (np.asarray(jaxae.predict(start, x[unseen])) != y[unseen]).any()
        steps.append(solver.steps)
        return start, None

    monkeypatch.setattr("jaxae.methods.radius.finetune", finetune)
    jaxae.choose_radius(key, linear(key, x, y), x, y, jaxae.Adam(steps=20_000))
    assert steps == [1000] * max(8, len(steps))
