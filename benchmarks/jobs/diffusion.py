"""A small U-Net with time embeddings, trained by flow matching on Fashion-MNIST."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class UNet(nn.Module):
    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        dense = functools.partial(nn.Dense, dtype=half_precision())
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=half_precision())
        norm = functools.partial(nn.GroupNorm, 4, dtype=half_precision())
        angles = time[:, None] * np.geomspace(1, 1000, 16, dtype=np.float32)
        t = jnp.hstack([jnp.sin(angles), jnp.cos(angles)])
        t = nn.silu(dense(self.widths[-1], name="time")(t))
        t = nn.silu(dense(self.widths[-1])(t))

        def block(x: Array) -> Array:
            width = x.shape[-1]
            y = conv(width)(nn.silu(norm()(x))) + dense(width)(t)[:, None, None]
            return x + conv(width)(nn.silu(norm()(y)))

        x, skips = conv(self.widths[0], name="stem")(x), []
        for width in self.widths[1:]:
            skips.append(block(x))
            x = conv(width, strides=2)(skips[-1])
        x = block(x)
        for skip in reversed(skips):
            x = x.repeat(2, 1).repeat(2, 2)
            x = block(conv(skip.shape[-1])(x) + skip)
        return conv(1, name="head")(nn.silu(norm()(x))).astype(jnp.float32)


def load(size: str, paths: Paths) -> Job:
    model, batch, steps, stride = UNet((32, 64, 128)), 128, 800, 1
    if size == "small":
        model, batch, steps, stride = UNet((8, 16)), 32, 300, 2
    data, source = _data.fashion(size, paths)

    def noised(images: Array, key: Array) -> tuple[Array, Array, Array]:
        """Returns a point between noise and each image, its time and its velocity."""
        clean = 2 * _data.pixels(images[:, ::stride, ::stride, None]) - 1
        noise_key, time_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, clean.shape)
        time = jax.random.uniform(time_key, (len(clean),))
        return noise + time[:, None, None, None] * (clean - noise), time, clean - noise

    def errors(losses: Any, predicted: Array, velocity: Array) -> Array:
        return losses.squared_error(predicted, velocity).mean((1, 2, 3))

    return _recipes.on_rows(
        *(model, errors, {name: images for name, (images, _) in data.items()}, batch),
        noised=noised,
        metric="test loss",
        source=source,
        steps=steps,
        rate=4e-3,
        weight_decay=0.01,
        clip=1.0,
        edges=("stem", "time", "head"),
    )
