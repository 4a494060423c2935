"""The staged recipes of `jaxae train`, over several seeds. `--only` picks some."""

from common import arguments, over_seeds

import jaxae

args = arguments(__doc__)
data = jaxae.datasets.load(args.data)
for name in args.only or ("sparse", "ufldl", "denoising"):

    def run(key, name=name):
        metrics = jaxae.recipes.train(key, data, name).metrics
        figures = {figure: 100 * v for figure, v in metrics.items() if "accuracy" in figure}
        return figures | {
            f"layer {i} objective": v for i, v in enumerate(metrics["layer_losses"], 1)
        }

    over_seeds(name, run, args.seeds)
