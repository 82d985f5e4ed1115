"""A convolutional classifier with no normalisation, at a small batch."""

import flax.linen as nn
from jax import Array

from benchmarks.jobs import _classification
from benchmarks.jobs.job import Job, Paths


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(16, (3, 3), 2, name="stem")(x))
        x = nn.relu(nn.Conv(16, (3, 3), 2)(x))
        x = nn.relu(nn.Conv(16, (3, 3), 2)(x))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


def load(size: str, paths: Paths) -> Job:
    return _classification.stateless_job(
        *(ConvNet(), 16, size, paths),
        steps=600,
        rate=4e-3,
        weight_decay=0.01,
        edges=("stem", "head"),
    )
