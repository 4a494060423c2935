"""The data sets that are fetched by name, and their cache."""

import os
from pathlib import Path

FILES = [
    f"{s}-{kind}-ubyte.gz" for s in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
# For each name: where to download from, and the checksums of FILES.
SOURCES = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "md5:25c81989df183df01b3e8a0aad5dffbe",
        "md5:bef4ecab320f06d8554ea6380940ec79",
        "md5:bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


def download(name: str) -> Path:
    import pooch

    url, *checksums = SOURCES[name]
    folder = Path(os.environ.get("JAXAE_DATA") or pooch.os_cache("jaxae")).expanduser() / name
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=10)
    registry = dict(zip(FILES, checksums, strict=True))
    cache = pooch.create(folder, url, registry=registry, retry_if_failed=2)
    for file in FILES:
        try:
            cache.fetch(file, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if type(error) is ValueError else type(error).__name__
            raise ValueError(
                f"could not download {url}{file} ({cause}); put {', '.join(FILES)} in {folder}, "
                "or pass the path of a folder that has them"
            ) from error
    return folder
