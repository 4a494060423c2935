"""The ladder recipe with 100, 1,000 and all labels. Each seed draws its own labels.

`--only` picks numbers of labels (100, 1000, all). Adding `denoising` runs that recipe instead.
Adding `validation` trains without the last 10,000 training rows, and scores on those instead of the
test set: use that to compare settings.
"""

from common import arguments, over_seeds, with_validation

import jaxae

args = arguments(__doc__)
LABELS = {"100": 100, "1000": 1000, "all": None}
parts = args.only or (["100"] if args.quick else [])
if unknown := set(parts) - {*LABELS, "denoising", "validation"}:
    raise SystemExit(f"unknown parts {sorted(unknown)}; see --help")
recipe = "denoising" if "denoising" in parts else "ladder"
split, data = "test", jaxae.datasets.load(args.data)
if "validation" in parts:
    split, data = "validation", with_validation(data)

for name in [name for name in LABELS if name in parts] or LABELS:

    def run(key, labels=LABELS[name]):
        metrics = jaxae.recipes.train(key, data, recipe, labels).metrics
        return {f"{split} error": 100 - 100 * metrics["test_accuracy"]}

    over_seeds(f"{recipe}, {name} labels", run, args.seeds)
