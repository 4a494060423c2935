import numpy as np
import pytest
from idx_files import IMAGES, LABELS, ROWS

from jaxae import datasets


def load_arrays(folder, x, x_test):
    np.savez(folder / "d.npz", x=x, y=LABELS, x_test=x_test, y_test=LABELS)
    return datasets.load(folder / "d.npz")


@pytest.mark.parametrize("dtype", ["u1", "i8", "f8"])
def test_a_table_keeps_its_own_units(tmp_path, dtype):
    data = load_arrays(tmp_path, (2 * ROWS).astype(dtype), ROWS.astype("u1"))
    np.testing.assert_array_equal(data.x, 2 * ROWS)
    np.testing.assert_array_equal(data.x_test, ROWS)


PIXELS = {
    "uint8": 2 * IMAGES,
    "int64": 2 * IMAGES.astype("i8"),
    "to 255": 2.0 * IMAGES,
    "to 1": 2 * IMAGES.astype("f4") / 255,
}


@pytest.mark.parametrize("train", PIXELS)
@pytest.mark.parametrize("test", PIXELS)
def test_mixed_images_end_in_the_same_units(tmp_path, train, test):
    data = load_arrays(tmp_path, PIXELS[train], PIXELS[test])
    expected = 2 * ROWS if train == test == "to 255" else 2 * ROWS / 255
    np.testing.assert_array_equal(data.x, expected)
    np.testing.assert_array_equal(data.x_test, expected)


@pytest.mark.parametrize(
    ("train", "test", "divisors"),
    [
        (IMAGES // 8, IMAGES // 8 * 1.0, (255, 255)),
        (IMAGES // 8, IMAGES // 8 / 255, (255, 1)),
        (IMAGES // 64, IMAGES // 64 * 1.0, (255, 255)),
        (2 * IMAGES, IMAGES > 63, (255, 1)),
        (PIXELS["int64"], PIXELS["int64"] // 9, (255, 255)),
        (PIXELS["int64"], PIXELS["int64"] * 2, (1, 1)),
    ],
)
def test_dim_and_deep_images(tmp_path, train, test, divisors):
    data = load_arrays(tmp_path, train, test)
    np.testing.assert_allclose(data.x.ravel(), train.ravel() / divisors[0], rtol=1e-6)
    np.testing.assert_allclose(data.x_test.ravel(), test.ravel() / divisors[1], rtol=1e-6)


@pytest.mark.parametrize(
    "pair",
    [
        (2 * IMAGES, IMAGES / 64 - 1),
        (2 * IMAGES, IMAGES / 8),
        (2 * IMAGES, IMAGES.astype("u2") * 512),
        (IMAGES // 8, IMAGES // 8 / 15),
    ],
)
def test_images_in_unclear_units_are_refused(tmp_path, pair):
    for train, test in (pair, pair[::-1]):
        with pytest.raises(ValueError, match=rf"are {train.dtype} from.*are {test.dtype} from"):
            load_arrays(tmp_path, train, test)


STEPS = np.arange(20)


def with_column(column):
    table = ROWS.astype(column.dtype)
    table[:, 5] = column
    return table


@pytest.mark.parametrize(
    "column", [1.7e9 + STEPS / 4, 1_700_000_000 + STEPS, -(2**60) - STEPS, 1 + 1e-9 * STEPS]
)
def test_a_column_that_float32_would_flatten_is_refused(tmp_path, column):
    with pytest.raises(ValueError, match=r"column 5 of training x.*subtract its offset"):
        load_arrays(tmp_path, with_column(column), ROWS)


@pytest.mark.parametrize(
    "column",
    [
        1.7e9 + STEPS**5 * 4.0,  # months, though some rows are seconds apart
        np.full(20, 1_700_000_001),
        np.where(LABELS, 0.1 + 0.2, 0.3),
        2000 + STEPS,
    ],
)
def test_a_column_that_float32_holds_is_kept(tmp_path, column):
    data = load_arrays(tmp_path, with_column(column), ROWS)
    np.testing.assert_array_equal(data.x[:, 5], column.astype("f"))


def test_images_are_judged_by_all_their_pixels(tmp_path):
    with pytest.raises(ValueError, match=r"training pixels.*subtract its offset"):
        load_arrays(tmp_path, IMAGES + 1.7e9, IMAGES + 1.7e9)
    images = with_column(1 + 1e-9 * STEPS).reshape(IMAGES.shape)
    assert load_arrays(tmp_path, images, images).image_shape == (3, 4)
