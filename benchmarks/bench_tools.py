"""Clocks and memory gauges for one benchmark process."""

import ctypes
import json
import re
import sys
import time
import timeit
import types
from pathlib import Path

import numpy as np

SWEEP = {"decays": np.geomspace(1e-5, 1e-2, 8).tolist(), "seeds": list(range(8))}


def timed(fn):
    start = time.perf_counter()
    return fn(), time.perf_counter() - start


def typical(fn, repeats=5, calls=1):
    """The median seconds of a warm call."""
    fn()
    return float(np.median(timeit.repeat(fn, number=calls, repeat=repeats))) / calls


def megabytes(field="VmHWM"):
    """Peak resident memory, or another field of the process's status."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_megabytes(fn):
    """How far `fn` raises resident memory, at its peak."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes()
    return fn(), megabytes() - before


def inference_times(functions, data, convert):
    """Milliseconds for 1, 100 and a million rows (in quick mode, 10,000)."""
    result = {}
    for count, calls in ((1, 500), (100, 100), (10**4 if data.quick else 10**6, 1)):
        x = convert(np.resize(data.x, (count, data.x.shape[1])))
        for name, fn in functions.items():
            result[f"{name}_{count}_ms"] = 1e3 * typical(lambda fn=fn, x=x: fn(x), 3, calls)
    return result


def low_rank(rows, features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4)).astype("f") @ rng.normal(size=(4, features)).astype("f")
    return x + 0.1 * rng.standard_normal(x.shape, "f")


def small_rows(data):
    """2,000 rows of 64 features, for the sweep."""
    return data.x[:2000, np.argsort(-data.x.var(0))[:64]].copy()


def main(cases):
    name, folder, quick, options = json.loads(sys.argv[1])
    arrays = {name: np.load(Path(folder, f"{name}.npy")) for name in ("x", "y", "x_test", "y_test")}
    data = types.SimpleNamespace(**arrays, quick=quick, folder=Path(folder))
    print(json.dumps(cases[name](data, **options) | {"peak_MB": megabytes()}, default=float))
