"""A plain classifier of three dense layers, at a small batch."""

import flax.linen as nn
from jax import Array

from benchmarks.jobs import _classification
from benchmarks.jobs.job import Job, Paths


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(128)(x[:, ::2, ::2].reshape(len(x), -1)))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(128)(x)))


def load(size: str, paths: Paths) -> Job:
    return _classification.stateless_job(
        *(MLP(), 32, size, paths),
        steps=600,
        rate=4e-3,
        weight_decay=0.01,
        edges=("head",),
    )
