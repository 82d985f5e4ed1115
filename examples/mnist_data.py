"""Reads MNIST or Fashion-MNIST from IDX files, gzipped or not, and downloads MNIST."""

import gzip
import hashlib
import http.client
import math
import urllib.request
import zlib
from pathlib import Path

import numpy as np
from absl import flags

from examples import devices, files
from examples.errors import UserError

BUNDLED = Path(__file__).parent / "data" / "mnist"
CACHE = "~/.cache/kfac_lite/mnist"
MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
# These are of the uncompressed bytes, which do not depend on who compressed them.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
# Under "train" and "test", uint8 images of shape (N, 28, 28) and int32 labels.
Splits = dict[str, tuple[np.ndarray, np.ndarray]]
flags.disclaim_key_flags()  # So --help lists these flags as the example's own.


def define_flags() -> None:
    flags.DEFINE_string("data_dir", None, "The IDX files of MNIST or Fashion-MNIST.")
    flags.DEFINE_bool("download", False, f"Fetch MNIST into --data_dir, or {CACHE}.")


def from_flags() -> Splits:
    """Reads the data that the flags ask for, and says which it is."""
    folder = flags.FLAGS.data_dir
    if flags.FLAGS.download:
        folder = folder or CACHE
        download(Path(folder).expanduser())
    splits = load(folder)
    source = folder or "the bundled subset of MNIST (--download gets all of it)"
    devices.say(f"Data: {describe(splits)} from {source}")
    return splits


def describe(splits: Splits) -> str:
    train, test = (len(splits[name][1]) for name in ("train", "test"))
    return f"{train:,} training and {test:,} test images"


def load(data_dir: str | Path | None) -> Splits:
    """Reads the four files in `data_dir`, or the bundled subset given `None`."""
    folder = BUNDLED if data_dir is None else Path(data_dir).expanduser()
    paths = [_find(folder, name) for name in MD5]
    return {"train": _read_split(*paths[:2]), "test": _read_split(*paths[2:])}


def download(folder: Path) -> None:
    """Fetches the files that `folder` lacks. The rest are checked, never replaced."""
    paths = {name: _find(folder, name) for name in MD5}
    for name, path in paths.items():
        if path.is_file() and not _is_genuine(name, _read_bytes(path)):
            raise UserError(
                f"{path} is not MNIST's file: its checksum differs. Delete it, choose "
                "another --data_dir, or leave out --download to use it as it is."
            )
    for name, path in paths.items():
        if not path.is_file():
            files.write_whole(folder / f"{name}.gz", _fetch(name))


def _fetch(name: str) -> bytes:
    failures = []
    for url in (f"{mirror}{name}.gz" for mirror in MIRRORS):
        print(f"Downloading {url}")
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


def _find(folder: Path, name: str) -> Path:
    # MNIST's archives hold `train-images.idx3-ubyte`, and some tools keep that name.
    paths = [folder / x for x in (name, f"{name}.gz", name.replace("-idx", ".idx"))]
    return next(filter(Path.is_file, paths), paths[0])


def _read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except FileNotFoundError as error:
        raise UserError(
            f"{path} is missing, and so is {path.name}.gz. Point --data_dir at a "
            "folder with the four IDX files, or add --download to fetch MNIST."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _bad_file(path, f"is truncated or damaged ({error})") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _read_split(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _read_idx(images_path, rank=3), _read_idx(labels_path, rank=1)
    if images.shape[1:] != (28, 28):
        height, width = images.shape[1:]
        raise _bad_file(images_path, f"holds {height}x{width} images, not 28x28")
    if len(images) != len(labels):
        raise UserError(
            f"{images_path} holds {len(images)} images but {labels_path} holds "
            f"{len(labels)} labels. Take both files from the same data set and split."
        )
    if labels.max() > 9:
        raise _bad_file(labels_path, f"holds the label {labels.max()}, outside 0 to 9")
    return images, labels.astype(np.int32)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    content = _read_bytes(path)
    header = 4 + 4 * rank
    if len(content) < header:
        raise _bad_file(path, f"is truncated: it has only {len(content)} bytes")
    if content[:4] != bytes([0, 0, 8, rank]):
        kind = "images" if rank == 3 else "labels"
        raise _bad_file(path, f"is not an IDX file of {kind}")
    shape = np.frombuffer(content, ">u4", count=rank, offset=4).tolist()
    found, expected = len(content) - header, math.prod(shape)
    if found != expected:
        fault = "truncated" if found < expected else "too long"
        raise _bad_file(
            path, f"is {fault}: its header promises {expected} bytes, not {found}"
        )
    if not expected:
        raise _bad_file(path, "holds no examples")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def _bad_file(path: Path, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}. Replace it, or for MNIST delete it and add --download."
    )
