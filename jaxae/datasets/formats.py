"""Readers of idx and .npz files that do not trust a header."""

import contextlib
import gzip
import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

MAX_BYTES = 2**34  # 16 GiB an array; the 8-million-image MNIST is 6.4 GB
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, struct.error, zipfile.BadZipFile)


def read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            # By content, since browsers unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _IDX_TYPES or not rank:
                raise ValueError("it has no idx header")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            return _read_body(file, shape, np.dtype(_IDX_TYPES[code])).reshape(shape)
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or not an idx file: {error}; fetch it again"
        ) from None


def _read_body(
    file: IO[bytes] | io.BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Reads piece by piece, so that memory follows what the file holds, not what it declares."""
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= MAX_BYTES:
        raise ValueError(f"its header declares {size} bytes, over the limit of {MAX_BYTES}")
    body = bytearray()
    while len(body) <= size and (piece := file.read(2**22)):
        body += piece
    if len(body) != size:
        held = "more" if len(body) > size else len(body)
        raise ValueError(f"its header declares {size} bytes but it holds {held}")
    return np.frombuffer(body, dtype)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    )
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    return _read_body(file, shape, dtype).reshape(shape, order="F" if fortran else "C")


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (*_DAMAGE, RuntimeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"{path} is truncated or not an .npz file: {error}; "
            "give a file from np.savez, or a folder of idx files"
        ) from None


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        return _read_npy(file)


def read_npz(path: Path) -> list[np.ndarray]:
    """Training rows and labels, then test rows and labels if there are any."""
    layouts = [["x_train", "y_train", "x_test", "y_test"], ["x", "y", "x_test", "y_test"]]
    layouts += [["train_images", "train_labels", "test_images", "test_labels"]]
    with _archive(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        for layout in layouts:
            names = layout if set(layout[2:]) & set(members) else layout[:2]
            if set(names) <= set(members):
                return [_read_member(archive, members[name]) for name in names]
    hint = "; if each array has its own file, give their folder" if len(members) == 1 else ""
    raise ValueError(
        f"{path} holds {list(members)}; "
        f"it needs x_train, y_train, x_test and y_test, or x and y{hint}"
    )


def read_sole_array(path: Path) -> np.ndarray:
    """The array of an .npz file that holds just one."""
    with _archive(path) as archive:
        names = archive.namelist()
        if len(names) == 1:
            return _read_member(archive, names[0])
    raise ValueError(f"{path} holds {len(names)} arrays; each .npz file in a folder must hold one")
