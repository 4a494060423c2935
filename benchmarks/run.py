"""Times jaxae beside its peers, one process at a time: seconds, peak memory and quality reached.

The cases are functions in bench_jaxae.py and bench_peers.py. "Cold" includes compilation, with no
compilation cache. The peers need the `peers` extra; memory figures need Linux.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxae

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default="mnist")
parser.add_argument("--quick", action="store_true", help="a short run on the digits")
parser.add_argument("--only", nargs="+", help="the parts to run")
parser.add_argument("--against", type=Path, help="another checkout, to time instead of the peers")
parser.add_argument("--out", type=Path, default=Path("runs/pictures"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
folder = tempfile.TemporaryDirectory()
data = jaxae.datasets.load(source := "digits" if args.quick else args.data)
for name in ("x", "y", "x_test", "y_test"):
    np.save(Path(folder.name, name), getattr(data, name))


def case(name, checkout=None, **options):
    """Runs one case in a new process, and prints its figures."""
    module, function = name.split(".")
    script = Path(__file__).with_name(f"bench_{module}.py")
    call = json.dumps([function, folder.name, args.quick, options])
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    environment |= {"PYTHONPATH": str(checkout)} if checkout else {}
    for slow in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # let NumPy pick its fastest kernels
        environment.pop(slow, None)
    output = subprocess.check_output([sys.executable, script, call], env=environment)
    result = json.loads(output.splitlines()[-1])
    show(f"{name} {checkout or ''} {options or ''}", result)
    return result


def show(label, result):
    figures = (f"{figure} {v:.5g}" for figure, v in result.items() if not isinstance(v, list))
    print(f"{label}:", ", ".join(figures), flush=True)


def medians(*cases):
    """Of three runs of each `(name, options)`. They take turns, as the machine's speed drifts."""
    rounds = [[case(n, **options) for n, options in cases] for _ in range(1 if args.quick else 3)]
    found = [
        {figure: np.median([run[figure] for run in runs]) for figure in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]
    for (name, _), figures in zip(cases, found, strict=True):
        show(f"  median of {name}", figures)
    return found


def ratio(name, theirs, ours):
    print(f"  => {name}: {theirs / ours:.3g}x", flush=True)


def textbook():
    peer = case("peers.textbook")
    seconds, objectives = np.transpose(peer["curve"])
    # What 400 plain iterations reach. The published value, where this is that data.
    known = [value for value in (12.23, 11.25) if abs(value / objectives.min() - 1) < 0.003]
    target = max([*known, objectives.min()])
    reached = seconds[np.argmax(objectives <= target)]
    print(f"  PyTorch first reaches layer 1's objective of {target:.4f} after {reached:.1f} s")
    adam, recipe = medians(("jaxae.layer", {}), ("jaxae.recipe", {"reference": False}))
    search = case("jaxae.curve", lbfgs_steps=100)
    steps = next((i + 1 for i, (_, loss) in enumerate(search["curve"]) if loss <= target), 400)
    lbfgs = case("jaxae.layer", lbfgs_steps=steps, warm=False)
    for name, ours in (("default solver", adam), ("LBFGS()", lbfgs)):
        missed = "" if ours["objective"] <= target + 1e-4 else " (OBJECTIVE NOT REACHED)"
        ratio(f"layer 1, {name}, cold{missed}", reached, ours["cold_s"])
    ratio("whole recipe, cold", peer["seconds"], recipe["cold_s"])
    curves = {"jaxae Adam()": case("jaxae.curve"), "jaxae LBFGS()": search, "PyTorch L-BFGS": peer}
    plot(curves, target)


def plot(curves, target):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, run in curves.items():
        seconds, objectives = np.transpose(run["curve"])
        axes.plot(seconds, np.minimum.accumulate(objectives), label=name)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(
        xscale="log",
        ylim=(0.97 * target, 1.8 * target),
        ylabel="layer 1's objective on all training rows",
    )
    axes.set_xlabel("seconds, compilation included")
    axes.legend()
    figure.savefig(args.out / "objective-against-time.png", dpi=90)


def adam(target=0.985):
    """Medians of three seeds. PyTorch's run grows until it reaches the target."""
    seeds = range(1 if args.quick else 3)

    def median(runs, figure):
        return np.median([run[figure] for run in runs])

    ours = [case("jaxae.recipe", reference=False, seed=seed) for seed in seeds]
    for centred in (True, False):
        for length in (1,) if args.quick else (0.7, 1, 1.4, 2, 2.8, 4):
            peer = [
                case("peers.adam_recipe", centred=centred, length=length, seed=s) for s in seeds
            ]
            if median(peer, "test_accuracy") >= target:
                break
        reached = f"{median(ours, 'test_accuracy'):.2%} against {median(peer, 'test_accuracy'):.2%}"
        for figure in ("cold_s", "warm_s"):
            ratio(f"{centred=}, {figure}, {reached}", median(peer, "seconds"), median(ours, figure))


def layer_2():
    runs = [case("jaxae.recipe", seed=seed) for seed in range(1 if args.quick else 3)]
    excess = np.median([run["layer_2_objective"] / run["layer_2_by_lbfgs"] - 1 for run in runs])
    print(f"  => the recipe's layer 2 ends {excess:.2%} above LBFGS(200)", flush=True)


def scipy():
    case("peers.scipy_lbfgs")


def epochs():
    for hidden, denoising in itertools.product((200, 1000), (False, True)):
        options = {"denoising": denoising, "hidden": hidden}
        ours, peer = medians(("jaxae.epoch", options), ("peers.epoch", options))
        best = min(seconds for way, seconds in peer.items() if way.endswith("_s"))
        ratio("one Adam epoch, warm", best, ours["warm_s"])


def inference():
    ours, peer = medians(("jaxae.inference", {}), ("peers.inference", {}))
    for figure in ours:
        if figure.endswith("_ms"):
            ratio(figure, peer[figure], ours[figure])


def memory():
    for copies in (1, 10):
        case("jaxae.memory", copies=copies)
    case("jaxae.many_fits")


def dictionary_memory():
    short, long = (case("jaxae.dictionary_memory", arrays=arrays) for arrays in (32, 320))
    ratio("peak memory, with ten times the tokens", long["peak_MB"], short["peak_MB"])


def streaming():
    held, mapped = medians(*(("jaxae.streaming", {"mapped": m}) for m in (False, True)))
    for figure in ("fit_s", "predict_s"):
        ratio(f"{figure}, memmap against memory", held[figure], mapped[figure])


def open_core():
    case("jaxae.open_core")


def sweep():
    ours, peer = medians(("jaxae.sweep", {}), ("peers.sweep", {}))
    ratio("against torch.func.vmap", peer["seconds"], ours["cold_s"])
    ratio("against our own loop", case("jaxae.sweep", loop=True)["cold_s"], ours["cold_s"])


def command():
    """The whole of `jaxae train`: once to fill its cache, then three times more."""
    seconds, environment = [], os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder.name}/cache"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as in its usual folder
    for run in range(4):
        line = [sys.executable, "-m", "jaxae", "train", source, "--out", f"{folder.name}/{run}"]
        start = time.perf_counter()
        subprocess.run(line, env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    print(f"  first {seconds[0]:.1f} s, later {np.median(seconds[1:]):.1f} s")


def wide():
    for shape in [(150, 12), (300_000, 30), (2000, 1500)]:
        case("jaxae.wide", shape=[min(size, 200) for size in shape] if args.quick else shape)


def estimators():
    for name in ("classifier", "detector"):
        ours, peer = case(f"jaxae.{name}"), case(f"peers.{name}")
        ratio(f"{name} fit, cold", peer["fit_s"], ours["fit_s"])


def against():
    for name, options in (
        ("layer", {}),
        ("layer", {"lbfgs_steps": 20, "warm": False}),
        ("recipe", {"reference": False}),
        ("epoch", {"denoising": False}),
        ("epoch", {"denoising": True}),
        ("inference", {}),
    ):
        sides = ((f"jaxae.{name}", options | {"checkout": c}) for c in (args.against, None))
        theirs, ours = medians(*sides)
        for figure in ours:
            if figure.endswith(("_s", "_ms")) and figure != "GFLOP_s":
                ratio(figure, theirs[figure], ours[figure])


PARTS = [adam, textbook, layer_2, scipy, epochs, inference, memory, dictionary_memory]
PARTS += [streaming, open_core, sweep, command, wide, estimators]
with folder:
    for part in [against] if args.against else PARTS:
        if part.__name__ in (args.only or [part.__name__]):
            print(f"\n== {part.__name__}", flush=True)
            part()
