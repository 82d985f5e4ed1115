"""Reads MNIST or Fashion-MNIST from IDX files, gzipped or not."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from examples._errors import UserError

BUNDLED = Path(__file__).parent / "data" / "mnist"
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class Mnist(NamedTuple):
    """Images of shape `(N, 28, 28)` and labels of shape `(N,)`, all uint8."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray

    def splits(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Images and int32 labels, under `"train"` and `"test"`."""
        return {
            "train": (self.train_images, self.train_labels.astype(np.int32)),
            "test": (self.test_images, self.test_labels.astype(np.int32)),
        }


def load(data_dir: str | None) -> Mnist:
    """Reads the four files in `data_dir`, or the bundled subset given `None`."""
    folder = BUNDLED if data_dir is None else Path(data_dir).expanduser()
    paths = []
    for name in FILES:
        path = find(folder, name)
        if path is None:
            raise UserError(
                f"{folder / name} is missing, and so is {name}.gz. Point --data_dir at "
                "a folder with the four IDX files, or add --download to fetch MNIST."
            )
        paths.append(path)
    return Mnist(*_read_split(*paths[:2]), *_read_split(*paths[2:]))


def find(folder: Path, name: str) -> Path | None:
    """The plain or gzipped file called `name`, if there is one."""
    # MNIST's archives hold `train-images.idx3-ubyte`, and some tools keep that name.
    paths = (
        folder / name,
        folder / f"{name}.gz",
        folder / name.replace("-idx", ".idx"),
    )
    return next((path for path in paths if path.is_file()), None)


def read_bytes(path: Path) -> bytes:
    """A file's content, decompressed if it is gzipped."""
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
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
    return images, labels


def _read_idx(path: Path, rank: int) -> np.ndarray:
    content = read_bytes(path)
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
