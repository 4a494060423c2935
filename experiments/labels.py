"""Does pretraining help? 100, 1,000 and all labels, from pretrained and from random weights.

Rows without labels still feed the consistency term. The random start has its own rate and radius
and extra steps that outlast the pretraining it goes without. The settings of both starts were
chosen with 10,000 further labels.

`--only` picks numbers of labels (100, 1000, all) and variants (pretrained, no-term, random). Adding
`validation` to it trains without the last 10,000 training rows, and scores on those instead of the
test set: use that to compare settings.
"""

import jax
import numpy as np
from common import accuracy, arguments, over_seeds, with_validation

import jaxae

args = arguments(__doc__)
data, parts = jaxae.datasets.load(args.data), args.only or []
split = "validation" if "validation" in parts else "test"
data = with_validation(data) if split == "validation" else data
recipe = jaxae.recipes.denoising(data)
hidden, scale = ((32,), 0.02) if args.quick else (recipe.hidden, 1)
# labels: steps, then (rate, share of the recipe's radius) when pretrained and when random
SETTINGS = {
    "100": (4000, (0.003, 0.5), (0.001, 0.5)),
    "1000": (4000, (0.003, 1.0), (0.009, 1.0)),
    "all": (20_000, (0.005, 1.0), (0.012, 1.0)),
}
VARIANTS = {
    "pretrained": "pretrained",
    "no-term": "pretrained, no consistency term",
    "random": "random start",
}
if unknown := set(parts) - {*SETTINGS, *VARIANTS, "validation"}:
    raise SystemExit(f"unknown parts {sorted(unknown)}; see --help")


def picked(names):
    return [name for name in names if name in parts] or names


def run(key, labels, variant):
    pretrained = variant != "random"
    steps, *choices = SETTINGS[labels]
    rate, share = choices[not pretrained]
    keys = jax.random.split(key, 4)
    order = np.asarray(jax.random.permutation(keys[0], len(data.y)))
    each = None if labels == "all" else int(labels) // 10
    known = np.concatenate([order[data.y[order] == digit][:each] for digit in range(10)])
    if pretrained:
        stack, _ = jaxae.pretrain(keys[1], data.x, hidden, recipe.objective, **recipe.pretrain)
    else:
        stack, steps = jaxae.init(keys[1], data.x, hidden, activation="relu"), steps + 1500
    x, y = data.x[known], data.y[known]
    model, _ = jaxae.fit_head(keys[2], stack, x, y)
    options = recipe.finetune | {
        "solver": jaxae.Adam(None, 256, rate, int(scale * steps)),
        "radius": share * recipe.finetune["radius"],
        "unlabelled": None if labels == "all" else data.x,
    }
    if variant == "no-term":
        options |= {"radius": None, "unlabelled": None}
    model, _ = jaxae.finetune(keys[3], model, x, y, **options)
    return {f"{split} error": 100 - accuracy(model, data.x_test, data.y_test)}


for labels in picked(SETTINGS):
    for variant in picked(VARIANTS):
        name = f"{labels} labels, {VARIANTS[variant]}"
        over_seeds(name, lambda key, n=labels, v=variant: run(key, n, v), args.seeds)
