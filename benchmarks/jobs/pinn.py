"""A plain tanh network that solves the Allen-Cahn equation, on fresh points."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import _waves
from benchmarks.jobs.job import Job, Paths, apply, initialiser

_START_WEIGHT = 100


class Network(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, point: Array) -> Array:
        x = nn.tanh(nn.Dense(self.width, name="stem")(_waves.periodic(point)))
        for _ in range(self.layers - 1):
            x = nn.tanh(nn.Dense(self.width)(x))
        return nn.Dense(1, name="head")(x)[0]


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = Network(4, 128), 2048, 2000
    if size == "small":
        model, batch, steps = Network(4, 32), 512, 1000
    wave = _waves.WAVES["allen-cahn"]

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        residuals = wave.residuals(lambda x: apply(model, params, x), batch)
        inside, start = (losses.squared_error(x).mean() for x in residuals)
        return inside + _START_WEIGHT * start

    def score(params: Any, data: Any) -> Array:
        return jnp.log10(_waves.error(lambda x: apply(model, params, x), *data))

    return Job(
        metric="decimal logarithm of the relative error",
        source="a Fourier method's solution",
        data=jax.tree.map(np.float32, _waves.reference(wave)),
        init=initialiser(model, np.zeros(2, np.float32)),
        sample=lambda data, key, step: _waves.draw(key, batch),
        loss=loss,
        score=score,
        steps=steps,
        rate=4e-3,
        edges=("stem", "head"),
    )
