import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from messy import as_polars, people, with_gaps

import jaxae
from jaxae.data.columns import read_table

TABLE = with_gaps(people(300))
RNG = np.random.default_rng(0)


def fit_columns(*args):
    return read_table(*args)[0]


def test_numbers_are_standardised_and_categories_one_hot():
    columns = fit_columns(TABLE)
    cells = columns.cells(TABLE)
    numbers = TABLE[["height", "mass", "tall"]].astype(float)
    expected = (numbers - numbers.mean()) / numbers.std(ddof=0)
    np.testing.assert_allclose(cells[:, [0, 1, 3]], expected, atol=1e-5)
    features, towns = columns.features(cells), list(columns.categories[4])
    np.testing.assert_array_equal(features[:, 4:7], pd.get_dummies(TABLE.town)[towns])
    np.testing.assert_array_equal(features[:, -6:], TABLE.isna())


@pytest.mark.parametrize(
    "form",
    [
        as_polars,
        lambda table: table.convert_dtypes(),
        lambda table: table.astype(object),
        lambda table: table.astype({"town": "category"}),
        lambda table: as_polars(table).cast({"town": pl.Categorical}),
        lambda table: table.to_numpy(),
        lambda table: table.to_numpy().tolist(),
        lambda table: table.iloc[:, ::-1].assign(unused=1),
    ],
)
def test_every_form_of_a_table_reads_alike(form):
    columns = fit_columns(TABLE)
    np.testing.assert_allclose(columns.cells(form(TABLE)), columns.cells(TABLE), atol=1e-6)


def test_numbered_columns_and_single_rows_are_matched_too():
    table = pd.DataFrame(RNG.normal(size=(50, 3)))
    columns = fit_columns(table)
    for other in (table[[2, 0, 1]], table.add_prefix("c")):
        np.testing.assert_array_equal(columns.cells(other), columns.cells(table))
    np.testing.assert_array_equal(columns.cells(table.iloc[0][[1, 0, 2]]), columns.cells(table)[0])


def test_new_rows_may_have_unseen_categories_and_empty_columns():
    columns = fit_columns(TABLE)
    new = people(2).assign(town=["Rome", "Oslo"], height=None, zone=np.nan)
    features = columns.features(columns.cells(new))
    assert features[:, 4:7].sum(1).tolist() == [0, 1]
    assert features[0, -6:].tolist() == [1, 0, 0, 0, 0, 1]
    np.testing.assert_array_equal(columns.cells(new.iloc[1]), columns.cells(new)[1])


@given(
    share=st.sampled_from([0.001, 0.015, 0.3]),
    sentinel=st.sampled_from([-9999, 99999, 1e30]),
    kind=st.sampled_from(["normal", "binary", "counts"]),
    rows=st.sampled_from([1000, 20_000]),
)
def test_a_sentinel_leaves_its_column_as_it_was(share, sentinel, kind, rows):
    x = np.random.default_rng(0).normal(size=(rows, 1))
    x = {"normal": x, "binary": 1.0 * (x > 0), "counts": np.exp(x).round()}[kind]
    wild, count = x.copy(), round(share * rows)
    wild[1 : 1 + count] = sentinel
    columns = fit_columns(wild)
    assert columns.scale == pytest.approx(fit_columns(x[1 + count :]).scale, rel=0.1)
    assert np.isnan(columns.tamed(columns.cells(wild))).sum() == count


@pytest.mark.parametrize(
    "x",
    [
        RNG.lognormal(0, 1.5, 5000),
        RNG.exponential(size=5000) * (RNG.random(5000) < 0.03),
        1.0 * (np.arange(50_000) == 7),
        RNG.normal(size=5000) + 1000 * (RNG.random(5000) < 0.15),
        RNG.choice([0.0, 1, 2, 50, 100], 300),
        np.full(10, 3.0),
    ],
)
def test_tails_rare_flags_and_clusters_are_not_wild(x):
    columns = fit_columns(x[:, None])
    cells = columns.tamed(columns.cells(x[:, None]))
    assert np.ptp(cells) <= 10.001
    np.testing.assert_allclose(columns.values(cells)[:, 0], x, atol=1e-4 * x.std())


def test_traced_rows_are_scaled_as_others_are():
    x = RNG.normal(size=(500, 3)).astype("f") * [1, 10, 0]
    x[3, 0], x[4, 1] = -9999, np.nan
    traced, plain = (
        jax.jit(lambda x: fit_columns(x))(x),
        fit_columns(x),
    )
    np.testing.assert_allclose(traced.cells(x), plain.cells(x), 1e-4, 1e-4)


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(i % 9) for i in range(300)]


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("day", DAYS, "dates"),
        ("day", [datetime.datetime(2020, 1, 1)] * 300, "dates"),
        ("day", list(map(str, DAYS)), "dates"),
        ("who", [f"row {i}" for i in range(300)], "identifiers"),
        ("customer_id", range(300), "identifiers"),
        ("price", ["?", *map(str, np.arange(299) / 4)], "numbers as text, such as '\\?'"),
    ],
)
def test_what_cannot_be_learnt_from_is_named(form, name, values, message):
    with pytest.raises(ValueError, match=f"column '{name}' of x .*{message}"):
        fit_columns(form({"a": RNG.normal(size=300), name: values}))


def test_the_functions_refuse_polars_dates_too(key):
    with pytest.raises(ValueError, match="'day' of x holds dates"):
        jaxae.init(key, pl.DataFrame({"a": np.arange(300), "day": DAYS}), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="mass"), r"lacks the columns \['mass'\]"),
        (lambda table: table.assign(mass="heavy"), "'mass' of x must hold numbers"),
        (lambda table: table.assign(zone="10"), "'zone' of x holds text"),
        (lambda table: table.assign(town=1.0), "'town' of x holds numbers"),
        (lambda table: table.assign(mass=np.inf), "infinity at row 0, column 'mass'"),
    ],
)
def test_mistakes_in_new_rows_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit_columns(TABLE).cells(change(TABLE))


def test_a_negative_mark_is_wild_however_wide_its_column():
    x = np.random.default_rng(0).uniform([1500, -30_000], [4000, 4000], (200, 2))
    x[:4] = -9999
    columns, raw = read_table(x)
    wild = np.isnan(columns.tamed(columns.scaled(raw)))
    assert np.argwhere(wild).tolist() == [[row, 0] for row in range(4)]
    assert columns.scale[0] == pytest.approx(x[4:, 0].std(), rel=1e-4)
