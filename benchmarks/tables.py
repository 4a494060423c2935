"""The estimators, with their defaults, beside scikit-learn's best: gaps, predictions and time.

FOLDER holds `classify-NAME.csv` and `regress-NAME.csv`, each with a last column `target`. Our
defaults were chosen on the tables in TUNING, with other seeds. A ratio below 1 is in our favour.
"""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from bench_tools import timed
from sklearn import datasets, ensemble
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import jaxae
from jaxae.sklearn import AutoencoderClassifier, AutoencoderImputer, AutoencoderRegressor

TUNING = ("abalone", "concrete", "credit", "phoneme", "seeds")
HIDDEN, LABELLED = 0.2, 0.05
warnings.simplefilter("ignore", ConvergenceWarning)


def read(path):
    x = pd.read_csv(path)
    y, classify = x.pop("target").to_numpy(), path.stem.startswith("classify")
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    return x, np.unique(y, return_inverse=True)[1] if classify else y, classify


def trees():
    forest = ensemble.ExtraTreesRegressor(50, min_samples_leaf=2, n_jobs=2, random_state=0)
    return IterativeImputer(forest, max_iter=5, random_state=0)


def filled_as_codes(x):
    """A category goes in as its number, and comes back as the nearest."""
    words = x.select_dtypes("category")
    codes = x.assign(**{n: c.cat.codes.where(c.notna()) for n, c in words.items()})
    filled = trees().set_output(transform="pandas").fit_transform(codes)
    return filled.assign(
        **{n: c.cat.categories[filled[n].round().astype(int)] for n, c in words.items()}
    )


def filled_one_hot(x):
    """A category goes in one-hot, and comes back as the highest."""
    parts = {
        name: pd.get_dummies(column, dtype=float).where(column.notna(), axis=0)
        if column.dtype == "category"
        else column.to_frame()
        for name, column in x.items()
    }
    wide = pd.concat(parts, axis=1)
    wide = pd.DataFrame(trees().fit_transform(wide.to_numpy(float)), x.index, wide.columns)
    return pd.DataFrame(
        {n: wide[n].idxmax(axis=1) if x[n].dtype == "category" else wide[n][n] for n in x}
    )


def gaps(x, at_random, seed):
    """If not `at_random`, a cell is the likelier to be missing the higher it is."""
    ranks = x.apply(lambda c: (c.cat.codes if c.dtype == "category" else c).rank(pct=True))
    chance = HIDDEN if at_random else 2 * HIDDEN * ranks
    return x.notna() & (np.random.default_rng(seed).random(x.shape) < chance)


def fill_errors(x, hidden, filled):
    """The numbers' RMSE in standard deviations, and the share of the categories that are wrong."""
    numbers, words = x.select_dtypes("number"), x.select_dtypes("category")
    z = ((filled[numbers.columns] - numbers) / numbers.std()).to_numpy(float)
    wrong = filled[words.columns].to_numpy(object) != words.to_numpy(object)
    share = wrong[hidden[words.columns]].mean() if words.size else np.nan
    return np.sqrt((z[hidden[numbers.columns]] ** 2).mean()), share


def imputation(x, y, classify, seed):
    found = {}
    for name, at_random in (("at random", True), ("not at random", False)):
        gappy = x.mask(hidden := gaps(x, at_random, seed))
        ours = fill_errors(x, hidden, AutoencoderImputer(random_state=seed).fit_transform(gappy))
        ways = [filled_as_codes, filled_one_hot][: 1 + (x.dtypes == "category").any()]
        peer = np.min([fill_errors(x, hidden, way(gappy)) for way in ways], 0)
        found[f"RMSE, {name}"] = ours[0], peer[0]
        found[f"wrong categories, {name}"] = ours[1], peer[1]
    return found


def boosted(x, y, classify):
    """It stops early wherever it can: each class needs held-out rows."""
    can_stop = not classify or (np.bincount(y).min() >= 2 and len(y) >= 10 * (y.max() + 1))
    options = {"early_stopping": can_stop, "max_iter": 1000 if can_stop else 100}
    options |= {"min_samples_leaf": min(20, max(2, len(y) // 20)), "random_state": 0}
    kind = (
        ensemble.HistGradientBoostingClassifier
        if classify
        else ensemble.HistGradientBoostingRegressor
    )
    return kind(**options).fit(x, y)


def split(x, y, classify, size, seed):
    return train_test_split(
        x, y, train_size=size, random_state=seed, stratify=y if classify else None
    )


def estimator(classify, seed):
    return (AutoencoderClassifier if classify else AutoencoderRegressor)(random_state=seed)


def prediction(x, y, classify, seed):
    x, test, y, truth = split(x, y, classify, 0.7, seed)
    models = estimator(classify, seed).fit(x, y), boosted(x, y, classify)
    if classify:
        return {"log loss": [log_loss(truth, model.predict_proba(test)) for model in models]}
    return {"RMSE": [root_mean_squared_error(truth, model.predict(test)) for model in models]}


def ladder_error(x, y, rest, test, truth, seed):
    """A ladder takes only numbers, so categories go in one-hot and gaps as medians."""
    x, rest, test = (pd.get_dummies(pd.DataFrame(part), dtype=float) for part in (x, rest, test))
    x, rest, test = (part.fillna(rest.median()) for part in (x, rest, test))
    model, _ = jaxae.fit_ladder(jax.random.key(seed), x, y, rest)
    return np.mean(jaxae.predict(model, test) != truth)


def few_labels(x, y, classify, seed):
    x, test, y, truth = split(x, y, classify, 0.7, seed)
    x, rest, y, _ = split(x, y, classify, LABELLED, seed)
    models = estimator(classify, seed).fit(x, y, unlabelled=rest), boosted(x, y, classify)
    if classify:
        ours, peer = (1 - model.score(test, truth) for model in models)
        ladder = ladder_error(x, y, rest, test, truth, seed)
        return {"error rate": (ours, peer), "error rate, by fit_ladder": (ladder, peer)}
    return {"RMSE": [root_mean_squared_error(truth, model.predict(test)) for model in models]}


def compare(part, tables, seeds):
    rows = []
    for name, table in tables.items():
        runs = [part(*table, seed) for seed in range(seeds)]
        for measure in runs[0]:
            ours, peer = np.mean([run[measure] for run in runs], 0)
            rows.append((measure, "tuning" if name in TUNING else "other", ours / peer))
            if not np.isnan(ours):
                print(
                    f"{name:12} {measure:32} {ours:9.4g} {peer:9.4g} {ours / peer:6.3f}", flush=True
                )
    ratios = pd.DataFrame(rows, columns=["measure", "tables", "ratio"])
    print(ratios.pivot_table("ratio", "measure", "tables", margins=True).round(3), flush=True)


def digits(seeds):
    x, y = datasets.load_digits(return_X_y=True)
    for seed in range(seeds):
        pool, test, y_pool, truth = split(x, y, True, 0.7, seed)
        few, rest, labels, _ = split(pool, y_pool, True, 50, seed)
        models = (estimator(True, seed).fit(few, labels, unlabelled=u) for u in (None, rest))
        alone, helped = (1 - model.score(test, truth) for model in models)
        print(
            f"50 labels, test error: {alone:.1%} alone, {helped:.1%} with unlabelled rows, "
            f"{ladder_error(few, labels, rest, test, truth, seed):.1%} by fit_ladder",
            flush=True,
        )


def speed(rows):
    """On ten synthetic columns, which are nonlinear functions of four hidden ones."""
    rng = np.random.default_rng(0)
    causes = np.tanh(rng.normal(size=(rows + 10_000, 4)) @ rng.normal(size=(4, 16)))
    x = causes @ rng.normal(size=(16, 11)) + 0.3 * rng.normal(size=(len(causes), 11))
    x, y = pd.DataFrame(x[:, 1:]), x[:, 0]
    gappy = x.mask(hidden := gaps(x, True, 0))
    for model, target in (
        (estimator(True, 0), y > 0),
        (estimator(False, 0), y),
        (AutoencoderImputer(), y),
    ):
        seconds = [timed(lambda m=model, t=target: m.fit(gappy[:5000], t[:5000]))[1] for _ in "12"]
        print(
            type(model).__name__, "on 5,000 rows, cold and warm:", np.round(seconds, 1), flush=True
        )
    for model in (AutoencoderImputer(random_state=0), trees().set_output(transform="pandas")):
        seconds = [timed(lambda m=model: m.fit_transform(gappy[:rows]))[1]]
        filled, transform = timed(lambda m=model: m.transform(gappy[rows:]))
        error = fill_errors(x[rows:], hidden[rows:], filled.set_axis(x.columns, axis=1))[0]
        one = timed(lambda m=model: m.transform(gappy[-20:]))[1]
        print(
            f"{type(model).__name__}: {rows:,} rows in {seconds[0]:.1f} s; 10,000 new ones in "
            f"{transform:.3f} s, with an RMSE of {error:.3f}; 20 in {one:.4f} s",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (imputation, prediction, few_labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="without it, a short run on the iris")
    parser.add_argument("--only", nargs="+", choices=["speed", "digits", *parts])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    tables = {"iris": (*datasets.load_iris(return_X_y=True, as_frame=True), True)}
    if args.folder:
        tables = {p.stem.split("-", 1)[1]: read(p) for p in sorted(args.folder.glob("*.csv"))}
    for name in args.only or (["speed", "digits", *parts] if args.folder else parts):
        print(f"\n== {name}", flush=True)
        if name in parts:
            compare(parts[name], tables, args.seeds if args.folder else 1)
        else:
            speed(100_000) if name == "speed" else digits(args.seeds)
