"""Fits an MLP to noisy values of Friedman's (1991) function, at a small batch."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs.job import Job, Paths, apply, initialiser

FEATURES, BATCH, NOISE = 10, 32, 0.1


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(3):
            x = nn.gelu(nn.Dense(64)(x))
        return nn.Dense(1, name="head")(x)[:, 0]


def friedman(x: Array) -> Array:
    """Takes inputs from -1 to 1, and returns values with a deviation of about 1."""
    a, b, c, d, e = (x.T[:5] + 1) / 2
    y = 10 * jnp.sin(jnp.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return (y - 14) / 5


def load(size: str, paths: Paths) -> Job:
    model = Regressor()

    def sample(data: Any, key: Array, step: Array) -> tuple[Array, Array]:
        input_key, noise_key = jax.random.split(key)
        x = jax.random.uniform(input_key, (BATCH, FEATURES), minval=-1)
        return x, friedman(x) + NOISE * jax.random.normal(noise_key, (BATCH,))

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        return losses.squared_error(apply(model, params, batch[0]), batch[1]).mean()

    def score(params: Any, x: Array) -> Array:
        return jnp.sqrt(jnp.mean((apply(model, params, x) - friedman(x)) ** 2))

    return Job(
        metric="root mean squared error without the noise",
        source="generated data",
        data=np.random.default_rng(0).uniform(-1, 1, (4096, FEATURES)).astype("f"),
        init=initialiser(model, np.zeros((1, FEATURES), np.float32)),
        sample=sample,
        loss=loss,
        score=score,
        steps=600,
        rate=4e-3,
        edges=("head",),
    )
