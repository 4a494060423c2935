import gzip
import struct

import numpy as np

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
