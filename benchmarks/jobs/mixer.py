"""An MLP-Mixer (Tolstikhin et al., 2021), at a small batch."""

import flax.linen as nn
from jax import Array

from benchmarks.jobs import _classification
from benchmarks.jobs.job import Job, Paths


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def mix(x: Array) -> Array:
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(64)(x)))

        x = nn.Conv(32, (7, 7), 7, name="stem")(x).reshape(len(x), 16, 32)
        for _ in range(2):
            x += mix(nn.LayerNorm()(x).mT).mT
            x += mix(nn.LayerNorm()(x))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


def load(size: str, paths: Paths) -> Job:
    return _classification.stateless_job(
        *(Mixer(), 16, size, paths),
        steps=600,
        rate=4e-3,
        weight_decay=0.01,
        edges=("stem", "head"),
    )
