"""Which files of a folder are its images and labels."""

import re
from pathlib import Path

import numpy as np

from jaxae.datasets.downloads import FILES
from jaxae.datasets.formats import read_idx


def read_folder(folder: Path) -> list[np.ndarray]:
    found: dict[tuple[bool, str], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        kind = re.search(r"[-.]idx(\d)-\w+(\.gz)?$", path.name.lower())
        if kind and not path.name.startswith("."):
            path = path / path.name if path.is_dir() else path  # as some archivers unpack them
            is_test = bool(re.search("t10k|test", path.name.lower()))
            role = "labels" if kind[1] == "1" else "images"
            found.setdefault((is_test, role), []).extend([path] if path.is_file() else [])
    arrays = []
    for is_test in sorted({is_test for is_test, _ in found} or {False}):
        for role in ("images", "labels"):
            paths = found.get((is_test, role), [])
            sources = {p.name.lower().removesuffix(".gz").replace(".idx", "-idx") for p in paths}
            if len(sources) != 1:
                raise ValueError(
                    f"{folder} has {len(sources)} idx files of {'test' if is_test else 'training'} "
                    f"{role}; it needs one, named like {FILES[2 * is_test + (role == 'labels')]}"
                )
            arrays.append(read_idx(paths[0]))
    return arrays
