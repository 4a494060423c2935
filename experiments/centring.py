"""What do centred coordinates gain? Layer 1 of the sparse recipe, with and without them.

The default `Adam()` is set against optax's Adam on the model's own weights, with the same steps,
batches, betas and schedule, at several rates. `--only` picks the starts: data, textbook.
"""

import jax
import optax
from common import arguments, over_seeds

import jaxae

args = arguments(__doc__)
data = jaxae.datasets.load(args.data)
recipe = jaxae.recipes.sparse(data)
RATES = (0.01,) if args.quick else (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)


def plain_adam(rate, steps):
    """The optimizer inside `Adam`, without its change of variables."""

    def schedule(step):
        return rate * jax.numpy.minimum((step + 1) / (0.02 * steps + 4), 1) * (1 - step / steps)

    return jaxae.Optax(optimizer=optax.adam(schedule, b1=0.8, b2=0.985, eps=1e-10), steps=steps)


def run(key, start):
    def train(solver):
        stack, (history,) = jaxae.pretrain(
            key, data.x, recipe.hidden[0], recipe.objective, solver, start=start
        )
        return float(jaxae.loss(key, stack, data.x, recipe.objective)), int(history.steps)

    centred, steps = train(jaxae.Adam())
    plain = {f"plain, rate {rate}": train(plain_adam(rate, steps))[0] for rate in RATES}
    return {"steps": steps, "centred": centred, "plain, best rate": min(plain.values())} | plain


for start in args.only or ("data", "textbook"):
    over_seeds(f"training objective, {start} start", lambda key, s=start: run(key, s), args.seeds)
