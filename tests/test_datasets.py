import functools
import gzip
import hashlib
import http.server
import itertools
import struct
import threading
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from mutations import mutations

from jaxae import datasets
from jaxae.datasets import downloads

IMAGES = np.random.default_rng(0).integers(0, 128, (20, 3, 4)).astype("u1")
LABELS = (np.arange(20) % 2).astype("u1")
ROWS = IMAGES.reshape(20, 12).astype("f")
CODES = {"u1": 8, "i1": 9, ">i2": 11, ">i4": 12, ">f4": 13, ">f8": 14}


def idx(array, dtype="u1"):
    header = struct.pack(f">HBB{array.ndim}I", 0, CODES[dtype], array.ndim, *array.shape)
    return header + array.astype(dtype).tobytes()


def write_folder(
    folder, dtype="u1", mark="-", suffix=".gz", pack=gzip.compress, splits=("train", "t10k")
):
    for split in splits:
        (folder / f"{split}-images{mark}idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES, dtype)))
        (folder / f"{split}-labels{mark}idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))
    return folder


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(
    "form", [("-", ".gz", gzip.compress), (".", "", bytes), ("-", ".gz", bytes)]
)
def test_idx_folders(tmp_path, dtype, form):
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
    data = datasets.load(write_folder(tmp_path, dtype, *form))
    assert (data.x.dtype, data.image_shape, data.held_out) == (np.float32, (3, 4), False)
    np.testing.assert_array_equal(data.x_test, ROWS / 255 if dtype == "u1" else ROWS)
    np.testing.assert_array_equal(data.y, LABELS)


@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_keras_npz(tmp_path, dtype):
    images, labels = np.asfortranarray(2 * IMAGES.astype(dtype)), LABELS[:, None]
    np.savez(
        tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images[:5], y_test=labels[:5]
    )
    data = datasets.load(tmp_path / "d.npz")
    np.testing.assert_array_equal(data.x, 2 * ROWS / 255)
    np.testing.assert_array_equal(data.y_test, LABELS[:5])


def test_a_missing_test_split_is_held_out_by_class(tmp_path):
    data = datasets.load(write_folder(tmp_path, splits=["train"]))
    assert data.held_out
    assert sorted(data.y_test) == [0, 0, 1, 1]
    assert sorted(map(tuple, [*data.x, *data.x_test])) == sorted(map(tuple, ROWS / 255))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": ROWS}, "needs x_train"),
        ({"arr_0": ROWS}, "give their folder"),
        ({"x": ROWS, "y": LABELS, "x_test": ROWS}, "needs x_train"),
        ({"x": ROWS, "y": LABELS[1:]}, "20 rows but"),
        ({"x": ROWS * np.nan, "y": LABELS}, "NaN at row 0"),
        ({"x": ROWS.astype(object), "y": LABELS}, "pickled"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        datasets.load(tmp_path / "d.npz")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("count", "message"), [(2**32 - 1, "over the limit"), (10**9, "holds 240")]
)
def test_a_header_that_declares_too_much_allocates_nothing(tmp_path, pack, count, message):
    lying = struct.pack(">4I", 0x803, count, 3, 4) + IMAGES.tobytes()
    (write_folder(tmp_path) / "train-images-idx3-ubyte.gz").write_bytes(pack(lying))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            datasets.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["idx", "gzip", "npz"])
def test_mutated_files_load_rightly_or_are_refused(tmp_path, form):
    source, path = write_folder(tmp_path), tmp_path / "train-images-idx3-ubyte.gz"
    if form == "npz":
        source = path = tmp_path / "d.npz"
        np.savez_compressed(path, x=IMAGES, y=LABELS, x_test=IMAGES, y_test=LABELS)

    @settings(max_examples=300)
    @given(mutations(idx(IMAGES) if form == "idx" else path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        try:
            data = datasets.load(source)
        except ValueError as error:
            assert type(error) is ValueError  # noqa: PT017
            return
        if form != "idx":
            assert set(map(tuple, [*data.x, *data.x_test])) == set(map(tuple, ROWS / 255))
        elif content[2] == 8:  # a bare idx file has no checksum: it means what it now says
            np.testing.assert_array_equal((data.x * 255).round().ravel(), list(content[16:]))

    check()


@pytest.mark.parametrize("failures", [[], ["unavailable", "cut short"], ["hang up", "wrong bytes"]])
def test_download_once_with_checksums_and_retries(monkeypatch, tmp_path, failures):
    pending = list(failures)

    class Flaky(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            failure = pending.pop() if pending else None
            if failure is None:
                super().do_GET()
            elif failure != "hang up":
                self.send_response(503 if failure == "unavailable" else 200)
                self.send_header("Content-Length", "9" if failure == "cut short" else "4")
                self.end_headers()
                self.wfile.write(b"oops")

    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the pause between attempts
    (remote := tmp_path / "remote").mkdir()
    files = [write_folder(remote) / name for name in downloads.FILES]
    checksums = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    handler = functools.partial(Flaky, directory=remote)
    monkeypatch.setenv("JAXAE_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        sources = {"mnist": (url, *checksums), "fashion-mnist": (url, *checksums[::-1])}
        monkeypatch.setattr(downloads, "SOURCES", sources)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        np.testing.assert_array_equal(datasets.load("mnist").x, ROWS / 255)
        with pytest.raises(ValueError, match="wrong checksum"):
            datasets.load("fashion-mnist")
        server.shutdown()
    np.testing.assert_array_equal(datasets.load("mnist").x, ROWS / 255)
    with pytest.raises(ValueError, match=r"ConnectionError.*put train-images.*cache"):
        datasets.load("fashion-mnist")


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


def assert_holds(data, labels=LABELS):
    assert (data.image_shape, data.held_out) == ((3, 4), False)
    for x, y in ((data.x, data.y), (data.x_test, data.y_test)):
        np.testing.assert_array_equal(x, ROWS / 255)
        np.testing.assert_array_equal(y, labels)


def test_qmnist(tmp_path):
    extended = np.column_stack([LABELS, *[2100 + STEPS] * 7])
    for stem, suffix in (("qmnist-train", ".gz"), ("qmnist-test", ".gz"), ("xnist", "")):
        pack = gzip.compress if suffix else bytes
        (tmp_path / f"{stem}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES)))
        (tmp_path / f"{stem}-labels-idx2-int{suffix}").write_bytes(pack(idx(extended, ">i4")))
        (tmp_path / f"{stem}-labels.tsv.gz").touch()
    (tmp_path / "xnist-images-idx3-ubyte.xz").touch()
    assert_holds(datasets.load(tmp_path))
    (tmp_path / "qmnist-test-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    assert_holds(datasets.load(tmp_path))
    assert datasets.load(tmp_path, split="xnist").held_out


def test_mnist_with_the_test_files_of_qmnist(tmp_path):
    assert_holds(datasets.load(write_folder(tmp_path, splits=["train", "qmnist-test"])))


def test_kmnist(tmp_path):
    def write(name, labels):
        for part in ("train", "test"):
            np.savez_compressed(tmp_path / f"{name}-{part}-imgs.npz", IMAGES)
            np.savez_compressed(tmp_path / f"{name}-{part}-labels.npz", labels)
        (tmp_path / f"{name}_classmap.csv").touch()

    write("kmnist", LABELS)
    assert_holds(datasets.load(tmp_path))
    write("k49", 48 * LABELS)
    with pytest.raises(ValueError, match="several splits: k49, kmnist, unnamed;"):
        datasets.load(write_folder(tmp_path))
    assert_holds(datasets.load(tmp_path, split="k49"), 48 * LABELS)
    assert_holds(datasets.load(tmp_path, split="unnamed"))
    np.savez(tmp_path / "k49-test-imgs.npz", IMAGES, IMAGES)
    with pytest.raises(ValueError, match="holds 2 arrays"):
        datasets.load(tmp_path, split="k49")
    (tmp_path / "k49-test-imgs.npz").unlink()
    with pytest.raises(ValueError, match="0 files of test images"):
        datasets.load(tmp_path, split="k49")


def test_emnist(tmp_path):
    def write(split, labels):
        stored = {"images-idx3": IMAGES.transpose(0, 2, 1), "labels-idx1": labels}
        for part, (kind, array) in itertools.product(("train", "test"), stored.items()):
            path = tmp_path / f"emnist-{split}-{part}-{kind}-ubyte.gz"
            path.write_bytes(gzip.compress(idx(array)))
        (tmp_path / f"emnist-{split}-mapping.txt").touch()

    write("letters", LABELS + 1)
    assert_holds(datasets.load(tmp_path), LABELS + 1)
    write("digits", LABELS)
    write("mnist", LABELS)
    with pytest.raises(ValueError, match="several splits: digits, letters, mnist; pick one"):
        datasets.load(tmp_path)
    with pytest.raises(ValueError, match="no split 'test'; it has digits, letters, mnist"):
        datasets.load(tmp_path, split="test")
    assert_holds(datasets.load(tmp_path, split="letters"), LABELS + 1)
    assert_holds(datasets.load(tmp_path, split="mnist"))
