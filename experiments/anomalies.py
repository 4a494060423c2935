"""The detector on a folder of ADBench tables (.npz with X and y), each cut to 8,000 random rows.

"Normal rows": train on half of the normal rows, and score the rest and every anomaly. "All rows":
train on the whole table, and score it. Our defaults were chosen without every third table, in order
of their numbers, and with another seed.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments
from matplotlib.figure import Figure
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import jaxae
from jaxae.sklearn import AutoencoderDetector

args = arguments(__doc__, data="adbench")
METHODS, PROTOCOLS = ("jaxae", "5 neighbours", "Isolation Forest"), ("normal rows", "all rows")


def aucs(protocol, ours, train, test, y, seed):
    scaler = StandardScaler().fit(train)
    index = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train))
    distances = index.kneighbors(None if test is train else scaler.transform(test))[0][:, -1]
    forest = IsolationForest(random_state=seed).fit(train)
    scores = -ours.score_samples(test), distances, -forest.score_samples(test)
    return {f"{protocol}: {m}": roc_auc_score(y, s) for m, s in zip(METHODS, scores, strict=True)}


def named(ours, train, rows, deviations, rng):
    """How often the column is named, when one cell of a normal row is moved so far."""
    spread, faulty = train.std(0), rows.copy()
    columns = rng.choice(np.flatnonzero(spread > 1e-9), len(rows))
    moves = deviations * spread[columns] * rng.choice([-1, 1], len(rows))
    faulty[np.arange(len(rows)), columns] += moves
    return (ours.feature_scores(faulty).argmax(1) == columns).mean()


def evaluate(x, y, seed):
    rng, ours = np.random.default_rng(seed), AutoencoderDetector(random_state=seed)
    rows = rng.permutation(len(x))[:8000]
    x, y = x[rows].astype(float), y[rows] == 1
    found = aucs("all rows", ours.fit(x), x, x, y, seed)
    found["all rows flagged"] = (ours.predict(x) == -1).mean()
    train, new = np.array_split(x[~y], 2)
    test = np.r_[new, x[y]]
    found |= aucs(
        "normal rows", ours.fit(train), train, test, np.arange(len(test)) >= len(new), seed
    )
    found["false alarms"] = (ours.predict(new) == -1).mean()
    return found | {f"named at {d}": named(ours, train, new[:256], d, rng) for d in (5, 10, 100)}


if args.quick:
    digits = jaxae.datasets.load()
    tables = {"odd zeros": {"X": digits.x[:600], "y": digits.y[:600] == 0}}
else:
    paths = sorted(Path(args.data).glob("*.npz"), key=lambda path: int(path.stem.split("_")[0]))
    tables = {path.stem: np.load(path) for path in paths}
results = {}
for name, table in tables.items():
    runs = [evaluate(table["X"], table["y"], seed) for seed in range(args.seeds)]
    results[name] = pd.DataFrame(runs).mean()
    print(f"{name:16}", *(f"{value:.3f}" for value in results[name]), flush=True)
results = pd.DataFrame(results).T
is_other = np.arange(len(results)) % 3 == 2
parts = {"tuning": results[~is_other], "other": results[is_other], "all": results}
print(pd.DataFrame({name: part.mean() for name, part in parts.items()}).round(3))

figure = Figure(figsize=(9, 6), layout="constrained")
for axes, protocol in zip(figure.subplots(2, sharex=True), PROTOCOLS, strict=True):
    for name, marker in zip(METHODS, "ox+", strict=True):
        axes.plot(results[f"{protocol}: {name}"], marker, label=name, fillstyle="none")
    axes.set(ylabel=f"ROC AUC, trained on {protocol}")
axes.tick_params("x", rotation=90)
axes.legend()
figure.savefig(args.out / "anomalies.png", dpi=80)
