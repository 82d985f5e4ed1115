"""A vision transformer on patches of 4 by 4 pixels."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class ViT(nn.Module):
    layers: int
    width: int
    heads: int
    patch: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        dense = functools.partial(nn.Dense, dtype=half_precision())
        norm = functools.partial(nn.LayerNorm, dtype=half_precision())
        side = 28 // self.patch
        x = images.reshape(-1, side, self.patch, side, self.patch).swapaxes(2, 3)
        x = dense(self.width, name="stem")(x.reshape(len(x), side**2, -1))
        positions = self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        x += positions.astype(x.dtype)
        for _ in range(self.layers):
            y = norm()(x)
            q, k, v = (
                dense(self.width)(y).reshape(*x.shape[:2], self.heads, -1)
                for _ in "qkv"
            )
            x += dense(self.width)(nn.dot_product_attention(q, k, v).reshape(x.shape))
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(10, name="head")(norm()(x).mean(1)).astype(jnp.float32)


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = ViT(6, 192, 3, 4), 512, 800
    if size == "small":
        model, batch, steps = ViT(2, 48, 2, 7), 128, 400
    return _recipes.classification(
        model, batch, size, paths, steps=steps, rate=2e-3, weight_decay=0.05
    )
