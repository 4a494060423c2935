"""What every experiment shares: its command line, and how it reports."""

import argparse
import dataclasses
import time
from pathlib import Path

import jax
import numpy as np

import jaxae


def arguments(description, data="mnist"):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", default=data, help=f"default: {data}")
    parser.add_argument("--quick", action="store_true", help="a short run on small, offline data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the parts to run, in a script that has several")
    parser.add_argument("--out", type=Path, default=Path("runs/pictures"))
    args = parser.parse_args()
    if args.quick:
        args.data, args.seeds = "digits", 1
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def over_seeds(name, run, seeds):
    """Prints the mean and standard deviation of each figure that `run(key)` returns."""
    results, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        results.append({figure: float(v) for figure, v in run(jax.random.key(seed)).items()})
        seconds.append(f"{time.perf_counter() - start:.1f}")
    print(f"{name} ({jax.devices()[0].device_kind}; seconds for each seed: {', '.join(seconds)})")
    for figure in results[0]:
        values = [result[figure] for result in results]
        spread = f" ± {np.std(values, ddof=1):.2g}" if seeds > 1 else ""
        each = f" ({', '.join(f'{value:.4g}' for value in values)})" if seeds > 1 else ""
        print(f"  {figure}: {np.mean(values):.4g}{spread}{each}", flush=True)


def with_validation(data):
    """The last training rows, up to 10,000, in place of the test set."""
    cut, x, y = len(data.x) - min(10_000, len(data.x) // 6), data.x, data.y
    return dataclasses.replace(data, x=x[:cut], y=y[:cut], x_test=x[cut:], y_test=y[cut:])


def accuracy(model, x, y):
    """In percent."""
    return 100 * np.mean(np.asarray(jaxae.predict(model, x)) == y)
