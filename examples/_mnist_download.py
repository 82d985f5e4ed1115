"""Fetches all of MNIST from its public mirrors."""

import gzip
import hashlib
import http.client
import urllib.request
import zlib
from pathlib import Path

from examples import _files, _mnist_data
from examples._errors import UserError

MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
# Of the uncompressed bytes, which do not depend on who compressed them.
MD5 = dict(
    zip(
        _mnist_data.FILES,
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    )
)


def download(folder: Path) -> None:
    """Fetches the files that `folder` lacks. The rest are checked, never replaced."""
    found = {name: _mnist_data.find(folder, name) for name in MD5}
    for name, path in found.items():
        if path and not _is_genuine(name, _mnist_data.read_bytes(path)):
            raise UserError(
                f"{path} is not MNIST's file: its checksum differs. Delete it, choose "
                "another --data_dir, or leave out --download to use it as it is."
            )
    for name, path in found.items():
        if path is None:
            _files.write_whole(folder / f"{name}.gz", _fetch(name))


def _fetch(name: str) -> bytes:
    failures = []
    for mirror in MIRRORS:
        url = f"{mirror}{name}.gz"
        print(f"Downloading {url}", flush=True)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = response.read()
            if _is_genuine(name, gzip.decompress(content)):
                return content
            failures.append(f"  {url}: wrong checksum")
        except (OSError, EOFError, http.client.HTTPException, zlib.error) as error:
            failures.append(f"  {url}: {error}")
    advice = "Try again, or put the four files in a folder and pass it as --data_dir."
    raise UserError("\n".join([f"Could not download {name}.gz:", *failures, advice]))


def _is_genuine(name: str, content: bytes) -> bool:
    return hashlib.md5(content, usedforsecurity=False).hexdigest() == MD5[name]
