"""A table as users have them, whose true relations are known."""

import numpy as np
import pandas as pd


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=rows)
    town = rng.choice(["Oslo", "Asti", "Lima"], rows)
    return pd.DataFrame(
        {
            "height": 170 + 10 * size + rng.normal(size=rows),
            "mass": (7e4 + 1e4 * size + 1e3 * rng.normal(size=rows)).astype("f"),
            "visits": pd.array(rng.poisson(np.exp(1.5 * size - 1)), "Int64"),
            "tall": pd.array(size > 0.5, "boolean"),
            "town": town,
            "zone": pd.Categorical(np.where(town == "Lima", 20, 10)),
        },
        index=rng.permutation(rows) // 2,  # neither sorted nor unique
    )


def with_gaps(table, share=0.15, seed=0):
    return table.mask(np.random.default_rng(seed).random(table.shape) < share)


def as_polars(table):
    import polars as pl

    columns = {n: [None if pd.isna(v) else v for v in c.tolist()] for n, c in table.items()}
    return pl.DataFrame(columns)
