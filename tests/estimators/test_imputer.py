from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow
import pytest
from messy import as_polars, people, with_gaps

import jaxae
from jaxae.methods.tables import factors, knots, linear
from jaxae.sklearn import AutoencoderImputer

WHOLE = people(1500)
GAPPY = with_gaps(WHOLE)


@pytest.fixture(scope="module")
def imputer():
    wild = GAPPY.assign(height=GAPPY.height.mask(np.arange(1500) < 30, -9999))
    return AutoencoderImputer(members=2, epochs=80, random_state=0).fit(wild)


def test_the_same_frame_comes_back_whole(imputer):
    before = GAPPY.copy()
    filled = imputer.transform(GAPPY)
    pd.testing.assert_frame_equal(GAPPY, before)
    pd.testing.assert_frame_equal(filled.mask(GAPPY.isna().to_numpy()), GAPPY)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(imputer.transform(WHOLE), WHOLE)


def test_fills_are_near_the_truth_and_within_the_range(imputer):
    truth = people(1500, seed=1)
    gappy = with_gaps(truth, seed=1)
    filled = imputer.transform(gappy)
    gap = (gappy.height.isna() & gappy.mass.notna()).to_numpy()
    assert (filled.height - truth.height).to_numpy()[gap].std() < 1.7  # at best, √2
    gap = (gappy.zone.isna() & gappy.town.notna()).to_numpy()
    assert (filled.zone == truth.zone)[gap].all()
    assert (filled.tall == truth.tall)[gappy.tall.isna().to_numpy()].mean() > 0.9
    assert filled.visits.min() == 0
    far = imputer.transform(gappy.assign(mass=np.float32(2e5), height=np.nan))
    assert far.height.max() <= GAPPY.height.max()


def test_polars_and_arrays_get_the_same_fills(imputer):
    expected, frame = imputer.transform(GAPPY), as_polars(GAPPY)
    filled = imputer.transform(frame)
    assert filled.schema == frame.schema
    with pytest.warns(UserWarning, match="feature names"):
        array = imputer.transform(GAPPY.to_numpy())
    for name in GAPPY:
        if name == "mass":  # float32 in pandas
            np.testing.assert_allclose(filled[name], expected[name], 1e-6)
        else:
            assert filled[name].to_list() == expected[name].tolist()
    assert array[:, 4].tolist() == expected.town.tolist()


def test_one_row_whose_empty_cells_have_no_dtype(imputer):
    row = {"height": [190.0], "mass": [None], "visits": [3], "tall": [True], "town": [np.nan]}
    row = pd.DataFrame(row | {"zone": [20]})
    for filled in (imputer.transform(row), imputer.transform(as_polars(row))):
        assert filled["town"][0] == "Lima"
        assert filled["mass"][0] == pytest.approx(9e4, rel=0.05)


def test_draws_have_the_right_spread_and_agree_within_a_row(imputer):
    blank = WHOLE.assign(height=np.nan, mass=np.float32("nan"))
    first, second = imputer.sample(blank, 2)
    assert first.height.std() == pytest.approx(WHOLE.height.std(), rel=0.15)
    assert np.corrcoef(first.height, first.mass)[0, 1] > 0.9
    assert (first.height != second.height).mean() > 0.9
    assert first.height.between(GAPPY.height.min(), GAPPY.height.max()).all()
    pd.testing.assert_frame_equal(imputer.sample(blank, 1)[0], first)


def test_draws_are_as_narrow_as_a_small_table_allows():
    a, noise, c = np.random.default_rng(0).normal(size=(3, 300))
    table = pd.DataFrame({"a": a, "b": a + 0.3 * noise, "c": c})
    (drawn,) = (
        AutoencoderImputer(members=1, random_state=0).fit(table).sample(table.assign(b=np.nan), 1)
    )
    assert (drawn.b - a).std() == pytest.approx(0.3, abs=0.1)


def test_unusual_dtypes_get_fills_of_their_own_kind(imputer):
    rows = pd.RangeIndex(100)
    table = pd.DataFrame(
        {"bin": pd.cut(rows, 3), "day": pd.to_datetime(rows // 50).astype("category")}
    )
    table = with_gaps(table.assign(count=pd.Series(rows // 7, dtype=object)))
    filled = AutoencoderImputer(16, 1, epochs=5).fit_transform(table)
    assert filled.notna().all().all()
    assert filled.dtypes.equals(table.dtypes)
    assert set(map(type, filled["count"])) == {int}
    row = pl.read_csv(b"height,mass,visits,tall,town,zone\n190,,,,Lima,\n")
    assert imputer.transform(row).dtypes[1:4] == [pl.Float64, pl.Int64, pl.Boolean]
    money = as_polars(GAPPY).cast(
        {"height": pl.Decimal(6, 2), "town": pl.Enum(["Oslo", "Asti", "Lima"])}
    )
    assert imputer.transform(money).schema == money.schema


def test_an_empty_column_is_named():
    with pytest.raises(ValueError, match="'mass' is NaN in every row"):
        AutoencoderImputer().fit(GAPPY.assign(mass=np.nan))


def test_the_linear_fill_is_the_normal_distributions_conditional_mean():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(5, 5)) / 2 + np.eye(5)
    x, covariance = rng.normal(size=(8000, 5)) @ root, root.T @ root
    precision = linear.fit_precision(np.where(rng.random(x.shape) < 0.2, np.nan, x))
    np.testing.assert_allclose(np.linalg.inv(precision), covariance, atol=0.15)
    gappy = np.c_[x[:9, :2], np.full((9, 3), np.nan)]
    expected = x[:9, :2] @ np.linalg.solve(covariance[:2, :2], covariance[:2, 2:])
    filled = linear.filled(np.linalg.inv(covariance), gappy)
    np.testing.assert_allclose(filled[:, 2:], expected, atol=1e-3)


def from_factors(rows, columns, noise):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, columns))
    x = rng.normal(size=(rows, 3)) @ loadings + noise * rng.normal(size=(rows, columns))
    return x.astype("f"), rng.random(x.shape) < 0.3, loadings


def test_a_wide_tables_linear_fill_is_the_conditional_mean_under_its_true_factors():
    noise = np.geomspace(0.2, 3, 120)
    x, gaps, loadings = from_factors(2000, 120, noise)
    found = factors.fit_factors(np.random.default_rng(0), gappy := np.where(gaps, np.nan, x))
    covariance = loadings.T @ loadings + np.diag(noise**2)
    np.testing.assert_allclose(found.diagonal(), np.linalg.inv(covariance).diagonal(), rtol=0.2)
    for row, gap, filled in zip(x, gaps, np.asarray(found.filled(gappy[:5])), strict=False):
        best = row[~gap] @ np.linalg.solve(covariance[~gap][:, ~gap], covariance[~gap][:, gap])
        assert np.mean(((filled[gap] - best) / noise[gap]) ** 2) < 0.03
        np.testing.assert_array_equal(filled[~gap], row[~gap])


def test_a_wide_table_is_filled_to_twice_its_noise_and_saves(tmp_path):
    x, gaps, _ = from_factors(300, 100, noise=0.1)
    imputer = AutoencoderImputer(16, 1, epochs=20, random_state=0)
    filled = imputer.fit_transform(gappy := np.where(gaps, np.nan, x))
    assert np.sqrt(np.mean((filled - x)[gaps] ** 2)) < 0.2  # a column's mean gives 1.7
    jaxae.save(tmp_path / "wide", imputer)
    np.testing.assert_array_equal(jaxae.load(tmp_path / "wide").transform(gappy), filled)


def related(rows=2000):
    rng = np.random.default_rng(0)
    cause, town = rng.normal(size=rows), rng.integers(3, size=rows)
    table = pd.DataFrame(cause[:, None] + 0.7 * rng.normal(size=(rows, 3)), columns=[*"abc"])
    return table.assign(a=table.a + 2 * (town == 1), town=np.array([*"xyz"])[town]), rng


@pytest.mark.parametrize(
    "chance",
    [
        lambda t: 0.7 * t.a.rank(pct=True) ** 2,  # without the tilt, fills are 0.6 too low
        lambda t: 0.7 * (-t.a).rank(pct=True) ** 2,
        lambda t: 0.6 * (t.town == "y"),
        lambda t: 0.7 * (t.b > 0.5),
        lambda t: 0.2 * (t.b > 0) + 0.2 * (t.c > 0),
    ],
    ids=["high", "low", "by a category", "by a threshold", "by two columns"],
)
def test_fills_are_unbiased_whatever_the_gaps_follow(chance):
    table, rng = related()
    gaps = rng.random(len(table)) < chance(table)
    imputer = AutoencoderImputer(32, 1, epochs=40, random_state=0)
    filled = imputer.fit_transform(table.assign(a=table.a.mask(gaps)))
    assert abs((filled.a - table.a)[gaps].mean()) < 0.25


def test_arrow_codes_and_decimal_objects_keep_their_types():
    codes = pd.Categorical([10, 20, None, 20] * 10)
    price = [Decimal("1.50"), Decimal("2.25"), Decimal("2.00"), None] * 10
    table, imputer = pd.DataFrame({"code": codes, "price": price}), AutoencoderImputer(8, 1, 2)
    assert set(map(type, imputer.fit_transform(table).price)) == {Decimal}
    arrow = pyarrow.Table.from_pandas(table)
    filled = imputer.fit_transform(arrow)
    assert filled.schema.types == arrow.schema.types
    assert set(filled["code"].to_pylist()) == {10, 20}


@pytest.mark.parametrize("on_cpu", [True, False])
def test_knots_are_summed_and_spread_by_column(monkeypatch, on_cpu):
    monkeypatch.setattr(knots, "on_cpu", lambda: on_cpu)
    owner = np.array([0, 0, 0, 1, 2, 2])
    some = knots.Knots(np.ones(3, bool), owner, *[None] * 5)
    values = np.random.default_rng(0).normal(size=(6, 4)).astype("f")
    totals = some.totals(jnp.asarray(values))
    np.testing.assert_allclose(totals, np.add.reduceat(values, [0, 3, 4]), 1e-5)
    np.testing.assert_array_equal(some.spread(totals), np.repeat(totals, [3, 1, 2], 0))
