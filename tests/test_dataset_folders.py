import gzip
import itertools

import numpy as np
import pytest
from idx_files import IMAGES, LABELS, ROWS, idx, write_folder

from jaxae import datasets


def assert_holds(data, labels=LABELS):
    assert (data.image_shape, data.held_out) == ((3, 4), False)
    for x, y in ((data.x, data.y), (data.x_test, data.y_test)):
        np.testing.assert_array_equal(x, ROWS / 255)
        np.testing.assert_array_equal(y, labels)


def test_qmnist(tmp_path):
    extended = np.column_stack([LABELS, *[2100 + np.arange(20)] * 7])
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
