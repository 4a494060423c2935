import functools
import gzip
import hashlib
import http.server
import struct
import threading
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from idx_files import CODES, IMAGES, LABELS, ROWS, idx, write_folder
from mutations import mutations

from jaxae import datasets
from jaxae.datasets import downloads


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
