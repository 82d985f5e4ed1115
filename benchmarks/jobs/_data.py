"""Finds the jobs' data. A small job takes the bundled data unless it is given other."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs.job import Paths
from examples import _mnist_data, _text_data
from examples._errors import UserError


def league_file(size: str, paths: Paths, name: str) -> Path | None:
    """Returns a file or folder in --league_data, or None for the bundled data."""
    if paths.league_data is None and size == "small":
        return None
    path = Path(paths.league_data or "").expanduser() / name
    if paths.league_data is None or not path.exists():
        raise UserError(
            f"This job needs {name} in the folder that --league_data names. "
            "docs/benchmarks.md says how to get it. With --size=small and no such "
            "folder, it runs on bundled data."
        )
    return path


def corpus(size: str, paths: Paths) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the tokens to train on, those held out, and the vocabulary's size."""
    if file := league_file(size, paths, "corpus.npz"):
        with np.load(file) as arrays:
            train, validation = arrays["train"], arrays["validation"]
    else:
        train, validation, _ = _text_data.load(None)
    return train, validation, int(max(train.max(), validation.max())) + 1


def mnist(size: str, paths: Paths) -> tuple[Any, str]:
    """Returns MNIST's splits, and a job's `source`."""
    return _splits(size, paths.data_dir, "--data_dir", "")


def fashion(size: str, paths: Paths) -> tuple[Any, str]:
    """The same for Fashion-MNIST."""
    folder = league_file(size, paths, "fashion-mnist")
    name = "" if folder is None else "Fashion-MNIST's "
    return _splits(size, None if folder is None else str(folder), "--league_data", name)


def pixels(images: Array) -> Array:
    return images.astype(jnp.float32) / 255


def draw(split: Any, key: Array, batch: int) -> Any:
    """Draws rows of each array, with replacement."""
    rows = jax.random.randint(key, (batch,), 0, len(jax.tree.leaves(split)[0]))
    return take(split, rows)


def take(split: Any, rows: Array) -> Any:
    return jax.tree.map(lambda x: x[rows], split)


def augment(images: Array, key: Array) -> Array:
    """Shifts each image by up to 2 pixels, and mirrors half of them."""
    shift_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 5)
    padded = jnp.pad(images, [(0, 0), (2, 2), (2, 2)])
    crops = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, at, (28, 28)))(
        padded, corners
    )
    flips = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1))
    return jnp.where(flips, crops[:, :, ::-1], crops)


def _splits(size: str, folder: str | None, flag: str, name: str) -> tuple[Any, str]:
    images = _mnist_data.load(folder)
    counts = len(images.train_images), len(images.test_images)
    source = f"{name}{counts[0]:,} training and {counts[1]:,} test images"
    if size == "full" and counts != (60_000, 10_000):
        raise UserError(
            f"The full job needs all 70,000 images, but "
            f"{folder or 'the bundled subset'} has {source}. Point {flag} at the full "
            "data, or pass --size=small."
        )
    return images.splits(), source
