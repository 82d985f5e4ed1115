"""Finds the jobs' data. A small job takes the bundled data unless it is given other."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs.job import Paths
from examples import mnist_data, text_data
from examples.errors import UserError


class Text(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    vocabulary: int
    source: str

    def check_length(self, context: int) -> None:
        if len(self.validation) <= context:
            raise UserError(
                f"The text is too short: {len(self.validation)} tokens are held out, "
                f"and one example takes {context + 1}. Give a longer one."
            )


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


def corpus(size: str, paths: Paths) -> Text:
    if file := league_file(size, paths, "corpus.npz"):
        with np.load(file) as arrays:
            return _text(arrays["train"], arrays["validation"], "tokens")
    return _text(*text_data.load(None)[:2], "tokens")


def characters(path: str | None) -> Text:
    return _text(*text_data.load(path)[:2], "characters")


def _text(train: np.ndarray, validation: np.ndarray, unit: str) -> Text:
    source = f"{len(train) + len(validation):,} {unit}"
    return Text(train, validation, int(max(train.max(), validation.max())) + 1, source)


def mnist(size: str, paths: Paths) -> tuple[Any, str]:
    """Returns MNIST's splits, and a job's `source`."""
    return _splits(size, paths.data_dir, "--data_dir", "")


def fashion(size: str, paths: Paths) -> tuple[Any, str]:
    """The same for Fashion-MNIST."""
    folder = league_file(size, paths, "fashion-mnist")
    return _splits(size, folder, "--league_data", "Fashion-MNIST's " if folder else "")


def _splits(size: str, folder: Any, flag: str, name: str) -> tuple[Any, str]:
    splits = mnist_data.load(folder)
    source = name + mnist_data.describe(splits)
    if size == "full" and [len(x) for x, _ in splits.values()] != [60_000, 10_000]:
        raise UserError(
            f"The full job needs all 70,000 images, but "
            f"{folder or 'the bundled subset'} has {source}. Point {flag} at the full "
            "data, or pass --size=small."
        )
    return splits, source


def windows(tokens: Array, starts: Array, context: int) -> tuple[Array, Array]:
    """Returns the `context` tokens from each start, and the token after each."""
    found = tokens[starts[:, None] + jnp.arange(context + 1)].astype(jnp.int32)
    return found[:, :-1], found[:, 1:]


def standardised(images: Array) -> Array:
    return (pixels(images)[..., None] - 0.29) / 0.35


def pixels(images: Array) -> Array:
    return images.astype(jnp.float32) / 255


def draw(split: Any, key: Array, batch: int) -> Any:
    """Draws rows of each array, with replacement."""
    rows = jax.random.randint(key, (batch,), 0, len(jax.tree.leaves(split)[0]))
    return take(split, rows)


def take(split: Any, rows: Any) -> Any:
    return jax.tree.map(lambda x: x[rows], split)


def hold_out(arrays: Any, count: int) -> dict[str, Any]:
    """Splits the first `count` rows off for testing."""
    return {"train": take(arrays, np.s_[count:]), "test": take(arrays, np.s_[:count])}


def augment(images: Array, key: Array) -> Array:
    """Shifts each image by up to 2 pixels, and mirrors half of them."""
    shift_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 5)
    padded = jnp.pad(images, [(0, 0), (2, 2), (2, 2)])
    crops = jax.vmap(jax.lax.dynamic_slice, (0, 0, None))(padded, corners, (28, 28))
    flips = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1))
    return jnp.where(flips, crops[:, :, ::-1], crops)


def runge_kutta(slope: Callable[[Array], Array], y: Array, dt: float) -> Array:
    """Takes one step of the classical fourth-order method."""
    a = slope(y)
    b = slope(y + dt / 2 * a)
    c = slope(y + dt / 2 * b)
    return y + dt / 6 * (a + 2 * b + 2 * c + slope(y + dt * c))
