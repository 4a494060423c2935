"""A dictionary from a stream of a language model's activations: train, splice back, and read.

It needs the `language` extra, and downloads the model.
"""

import argparse
import time
from pathlib import Path

import jax
import language
import numpy as np

import jaxae

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a text file, which may be gzipped")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--block", type=int, default=3, help="counted from 0")
parser.add_argument("--kind", default="top-k")
parser.add_argument("--latents", type=int, default=3072)
parser.add_argument("--k", type=int, default=32)
parser.add_argument("--out", type=Path, default=Path("runs/dictionary"))
args = parser.parse_args()

network = language.Tapped(args.model, args.block)
contexts = network.contexts(args.text)
test, training = np.split(contexts, [min(128, len(contexts) // 5)])
solver, start = jaxae.Adam(steps=training.size // 256, batch_size=256), time.perf_counter()
stream = jaxae.Stream(network.activations(training), buffer_rows=2**14)
model, _ = jaxae.fit_dictionary(
    jax.random.key(0), stream, args.latents, k=args.k, kind=args.kind, solver=solver
)
print(f"{training.size:,} tokens in {time.perf_counter() - start:.0f} s, with the language model")

x = np.concatenate(list(network.activations(test)))
metrics = jaxae.dictionary_metrics(model, x)
print(f"on {test.size:,} test tokens:", {n: f"{v:.4g}" for n, v in metrics.items() if not v.ndim})
changes = (lambda x: jaxae.reconstruct(model, x)), (lambda x: x), np.zeros_like
spliced, clean, ablated = (network.loss(test, change) for change in changes)
print(f"the model's loss: {clean:.3f}; spliced, {spliced:.3f}; with zeros, {ablated:.3f}")
print(f"loss recovered: {language.recovered(spliced, clean, ablated):.2%}")

_, rows = jaxae.top_examples(model, x, 4)
common = np.flatnonzero(rows[:, -1] >= 0)
for latent in np.random.default_rng(0).choice(common, 6, replace=False):
    print(f"latent {latent}, on in {metrics['frequencies'][latent]:.2%} of the tokens")
    for context, place in zip(*np.unravel_index(rows[latent], test.shape), strict=True):
        before, token = test[context, max(0, place - 8) : place], test[context, place]
        print(f"    {network.tokenizer.decode(before)!r:>60} {network.tokenizer.decode(token)!r}")

jaxae.save_dictionary(args.out, model)
jaxae.plots.frequencies(metrics).savefig(args.out / "frequencies.png", dpi=90)
