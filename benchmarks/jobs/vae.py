"""A variational autoencoder of Fashion-MNIST, made of two MLPs in float32."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths

LATENTS = 32


class VAE(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, noise: Array) -> tuple[Array, Array, Array]:
        x = nn.gelu(nn.Dense(self.width, name="stem")(x))
        x = nn.gelu(nn.Dense(self.width)(x))
        mean, log_deviation = jnp.split(nn.Dense(2 * LATENTS)(x), 2, axis=-1)
        x = nn.gelu(nn.Dense(self.width)(mean + jnp.exp(log_deviation) * noise))
        x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(784, name="head")(x), mean, log_deviation


def bounds(losses: Any, outputs: Any, pixels: Array) -> Array:
    """Returns each image's loss. `losses` is Optax's module, or one like it."""
    logits, mean, log_deviation = outputs
    divergence = (mean**2 + jnp.exp(2 * log_deviation) - 1) / 2 - log_deviation
    entropy = losses.sigmoid_binary_cross_entropy(logits, pixels)
    return entropy.sum(1) + divergence.sum(1)


def noised(images: Array, key: Array) -> tuple[Array, Array, Array]:
    """Returns a batch: the model's two inputs, and then its targets."""
    pixels = _data.pixels(images).reshape(-1, 784)
    return pixels, jax.random.normal(key, (len(images), LATENTS)), pixels


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = VAE(512), 256, 2000
    if size == "small":
        model, batch, steps = VAE(96), 128, 500
    splits, source = _data.fashion(size, paths)
    return _recipes.on_rows(
        *(model, bounds, {name: images for name, (images, _) in splits.items()}, batch),
        noised=noised,
        metric="negative ELBO on test images",
        source=source,
        steps=steps,
        rate=2e-3,
        weight_decay=0.01,
        clip=100.0,
        edges=("stem", "head"),
    )
