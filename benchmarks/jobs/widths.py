"""Forty layers of forty widths, which is the hardest case for compilation."""

import flax.linen as nn
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths


class Funnel(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in range(188, 32, -4):
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(10, name="head")(x)


def load(size: str, paths: Paths) -> Job:
    data, source = _data.mnist(size, paths)
    return _recipes.on_rows(
        *(Funnel(), _recipes.cross_entropy, data, 64),
        convert=lambda rows: (_data.pixels(rows[0]).reshape(-1, 784), rows[1]),
        metric="test loss",
        source=source,
        steps=500,
        rate=2e-4,
        edges=("head",),
    )
