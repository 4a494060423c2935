"""Top-k dictionaries beside sparsify and SAELens: tokens, seconds, dead latents, loss recovered.

Each peer takes its best settings on validation tokens; jaxae takes its defaults. Figures are on
test tokens. Every context's first token is left out, as the peers want, and is not spliced.
It needs the `peers` extra, and downloads the models.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import dictionary_peers as peers
import jax
import numpy as np
import torch
from bench_tools import timed
from scipy.optimize import linear_sum_assignment

import jaxae

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
import language

K = 32
DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {  # the model, its block, latents, batch size and steps
    "narrow": (DISTILGPT2, 3, 3072, 256, 1024),
    "wide": (DISTILGPT2, 1, 6144, 256, 1024),
    "large-batch": (DISTILGPT2, 3, 3072, 4096, 128),
    "other-model": (SMOLLM2, 12, 2304, 256, 1024),
    "kinds": (DISTILGPT2, 3, 3072, 256, 1024),  # the others beside top-k, with no peers
}
SHARES = (0.15, 0.2, 0.25, 0.3, 1 / 3, 0.4, 0.45, 0.5, 0.6, 0.8, 1)  # of the peers' steps


class Problem(NamedTuple):
    x: np.ndarray
    validation: np.ndarray
    latents: int
    k: int
    batch: int
    steps: int


class Run(NamedTuple):
    name: str
    model: jaxae.Autoencoder
    seconds: float
    explained: float  # on the validation rows


def scored(name, model, seconds, problem):
    explained = float(jaxae.dictionary_metrics(model, problem.validation)["explained_variance"])
    print(f"  {name}: {explained:.4f} on validation, {seconds:.1f} s", flush=True)
    return Run(name, model, seconds, explained)


def ours(problem, steps, kind="top-k"):
    solver = jaxae.Adam(steps=steps, batch_size=problem.batch)

    def fit():
        options = {"k": problem.k, "kind": kind, "solver": solver}
        return jaxae.fit_dictionary(jax.random.key(0), problem.x, problem.latents, **options)[0]

    name = f"jaxae {kind}, {steps} steps"
    return scored(name, *timed(lambda: jax.block_until_ready(fit())), problem)


def theirs(problem, trainer, rate, **options):
    with tempfile.TemporaryDirectory() as folder:
        seconds = trainer(problem.x, folder, *problem[2:], rate, **options)
        name = f"{trainer.__name__}, rate {rate or 'default'} {options or ''}".strip()
        return scored(name, jaxae.load_dictionary(folder), seconds, problem)


def tuned(problem, trainer, rate, **options):
    """Halves or doubles the rate until both neighbours are worse."""
    runs = {}
    while missing := [r for r in (rate, rate * 2, rate / 2) if r not in runs]:
        runs[missing[0]] = theirs(problem, trainer, missing[0], **options)
        rate = max(runs, key=lambda r: runs[r].explained)
    return rate, runs[rate]


def best_peers(problem, rates):
    """sparsify's AuxK is slow on a CPU, so it is tried at the best rate, and kept if it helps."""
    rate, plain = tuned(problem, peers.sparsify, rates[0], auxk=0)
    revived = theirs(problem, peers.sparsify, rate)
    default = theirs(problem, peers.sparsify, None, optimizer="signum", auxk=0)
    sparsify = max(plain, revived, default, key=lambda run: run.explained)
    return [sparsify, tuned(problem, peers.saelens, rates[1])[1]]


def report(run, test, extra):
    metrics = jaxae.dictionary_metrics(run.model, test)
    figures = (f"{name} {metrics[name]:.4f}" for name in ("explained_variance", "l0", "dead"))
    print(f"{run.name}: {run.seconds:.1f} s,", ", ".join(figures), extra(run.model), flush=True)


def activations(text, name, block, latents, batch, steps):
    """The problem, its test rows, and what reports a model's loss recovered."""
    network = language.Tapped(name, block)
    contexts = network.contexts(text)
    rows = np.concatenate([x[:, 1:] for x in network.activations(contexts)])
    validation, test, x = (a.reshape(-1, a.shape[-1]) for a in np.split(rows, [64, 192]))
    problem = Problem(x, validation, latents, K, batch, steps)

    def loss(change):
        return network.loss(contexts[64:192], lambda x: np.hstack([x[:, :1], change(x[:, 1:])]))

    clean, ablated = loss(lambda x: x), loss(np.zeros_like)

    def recovered(model):
        spliced = loss(lambda x: jaxae.reconstruct(model, x))
        share = language.recovered(spliced, clean, ablated)
        return f"loss {spliced:.3f} for {clean:.3f}, recovered {share:.4f}"

    return problem, test, recovered


def kinds(problem, test, recovered):
    for kind in ("batch-top-k", "matryoshka", "jump-relu", "l1"):
        for steps in (problem.steps // 4, 3 * problem.steps):
            report(ours(problem, steps, kind), test, recovered)


def against_peers(problem, test, recovered):
    steps = problem.steps
    rivals = best_peers(problem, (6e-3, 2e-3) if problem.batch < 1024 else (1e-2, 4e-3))
    tried = []
    for rival in rivals:
        while not any(run.explained >= rival.explained for run in tried) and SHARES[len(tried) :]:
            tried.append(ours(problem, round(SHARES[len(tried)] * steps)))
    for run in (*rivals, tried[-1], ours(problem, steps), ours(problem, 4 * steps)):
        report(run, test, recovered)
    for rival in rivals:
        reached = (
            s for s, run in zip(SHARES, tried, strict=False) if run.explained >= rival.explained
        )
        if (share := next(reached, None)) is None:
            print(f"  => {rival.name}: NOT REACHED")
            continue
        jax.clear_caches()
        cold, warm = (ours(problem, round(share * steps)).seconds for _ in range(2))
        sooner = f"{rival.seconds / warm:.1f}x sooner warm, {rival.seconds / cold:.1f}x cold"
        print(f"  => {rival.name}: reached on {share:.2f} of the tokens, {sooner}", flush=True)


def synthetic(features=1024, width=256, active=16, rows=2**18):
    """SAELens's generator, with features of unequal frequency. Recovery is their matched cosine."""
    from sae_lens.synthetic import ActivationGenerator, FeatureDictionary

    torch.manual_seed(0)
    truth = FeatureDictionary(features, width, bias=True, initializer=None)
    shares = (1.0 + torch.arange(features)) ** -0.5
    generator = ActivationGenerator(features, active * shares / shares.sum(), 0.25)
    with torch.no_grad():
        x = torch.cat([truth(generator.sample(4096)) for _ in range(rows // 4096 + 6)]).numpy()
        directions = torch.nn.functional.normalize(truth.feature_vectors).numpy()
    validation, test, x = np.split(x, [8192, 3 * 8192])
    problem = Problem(x, validation, features, active, 256, rows // 256)

    def recovery(model):
        w = np.asarray(model.decoder.w)
        cosines = np.abs(directions @ w.T) / np.linalg.norm(w, axis=1)
        return f"recovery {cosines[linear_sum_assignment(-cosines)].mean():.4f}"

    for run in (*best_peers(problem, (6e-3, 2e-3)), ours(problem, problem.steps)):
        report(run, test, recovery)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, nargs="?", help="of about 290,000 tokens; may be gzipped")
parser.add_argument("--only", nargs="+", choices=["synthetic", *CASES])
parser.add_argument("--quick", action="store_true", help="a short run on synthetic data")
args = parser.parse_args()
if args.quick:
    synthetic(64, 32, 3, 2**14)
    sys.exit()
if args.text is None and args.only != ["synthetic"]:
    parser.error("give a text file, or --only synthetic")
for case in args.only or ["synthetic", *CASES]:
    print(f"\n== {case} {CASES.get(case, '')}", flush=True)
    if case == "synthetic":
        synthetic()
    else:
        (kinds if case == "kinds" else against_peers)(*activations(args.text, *CASES[case]))
