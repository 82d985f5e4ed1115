"""The deep autoencoder of MNIST, in float32, scored on its training images."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths
from examples.autoencoder import Autoencoder


def entropies(losses: Any, logits: Array, pixels: Array) -> Array:
    return losses.sigmoid_binary_cross_entropy(logits, pixels).sum(-1)


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = Autoencoder((1000, 500, 250, 30)), 1024, 1600
    if size == "small":
        model, batch, steps = Autoencoder((256, 128, 64, 30)), 256, 200
    images = _data.mnist(size, paths)[0]["train"][0].reshape(-1, 784)
    return _recipes.on_rows(
        *(model, entropies, {"train": images}, batch),
        convert=lambda images: (_data.pixels(images),) * 2,
        errors_of=lambda _, logits, x: jnp.sum((jax.nn.sigmoid(logits) - x) ** 2, 1),
        metric="squared reconstruction error",
        source=f"{len(images):,} images",
        steps=steps,
        rate=4e-3,
    )
