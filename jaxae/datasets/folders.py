"""Which files of a folder are its images and labels."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxae.datasets.downloads import FILES
from jaxae.datasets.formats import read_idx, read_sole_array

_IDX_NAME = re.compile(r"(?P<stem>.*)[-.]idx(?P<rank>\d)-\w+(\.gz)?")
_NPZ_NAME = re.compile(r"(?P<stem>.*(train|test)[-_](imgs|images|labels))\.npz")
_SPLIT_NAME = re.compile(r"(emnist-)?(?P<split>.*?)(^|[-_.])(train|t10k|test|images|labels)")


class _File(NamedTuple):
    path: Path
    split: str
    is_test: bool
    is_labels: bool


def read_folder(folder: Path, split: str | None) -> list[np.ndarray]:
    """Training images and labels, then test images and labels if there are any."""
    files = _chosen(_data_files(folder), folder, split)
    paths = []
    for is_test in sorted({False} | {file.is_test for file in files}):
        for is_labels in (False, True):
            found = [f.path for f in files if (f.is_test, f.is_labels) == (is_test, is_labels)]
            if len(found) != 1:
                role = f"{'test' if is_test else 'training'} {'labels' if is_labels else 'images'}"
                raise ValueError(
                    f"{folder} has {len(found)} files of {role}; "
                    f"it needs one, named like {FILES[2 * is_test + is_labels]}"
                )
            paths += found
    return [_read(path) for path in paths]


def _data_files(folder: Path) -> list[_File]:
    # The same array may be there packed, unpacked, and in a second format.
    distinct: dict[tuple[str, bool], _File] = {}
    for path in sorted(folder.iterdir()):
        name = path.name.lower()
        match = _IDX_NAME.fullmatch(name) or _NPZ_NAME.fullmatch(name)
        if not match or name.startswith("."):
            continue
        path = path / path.name if path.is_dir() else path  # as some archivers unpack them
        if path.is_file():
            stem = match["stem"]
            prefix = _SPLIT_NAME.match(stem)
            is_test = "train" not in stem and ("test" in stem or "t10k" in stem)
            is_labels = stem.endswith("labels") or match.groupdict().get("rank") == "1"
            file = _File(path, (prefix and prefix["split"]) or "unnamed", is_test, is_labels)
            distinct.setdefault((stem, is_labels), file)
    return list(distinct.values())


def _chosen(files: list[_File], folder: Path, split: str | None) -> list[_File]:
    splits = sorted({file.split for file in files})
    if split is not None:
        if split not in splits:
            raise ValueError(
                f"{folder} has no split {split!r}; it has {', '.join(splits) or 'none'}"
            )
        return [file for file in files if file.split == split]
    # QMNIST comes with xnist, the pool that its training and test digits were drawn from.
    files = [file for file in files if file.split != "xnist"] or files
    roles = {(file.is_test, file.is_labels) for file in files}
    if len(roles) < len(files) and len(splits) > 1:
        raise ValueError(
            f"{folder} holds several splits: {', '.join(splits)}; "
            f"pick one, as with split={splits[0]!r} or --split {splits[0]}"
        )
    return files


def _read(path: Path) -> np.ndarray:
    name = path.name.lower()
    if name.endswith(".npz"):
        return read_sole_array(path)
    array = read_idx(path)
    if name.startswith("emnist") and array.ndim == 3:  # stored column by column
        return array.transpose(0, 2, 1)
    if name.startswith(("qmnist", "xnist")) and array.ndim == 2 and array.size:
        return array[:, 0]  # the class; the other columns say who wrote the digit
    return array
