"""Forty layers of forty widths, which is the hardest case for compilation."""

from typing import Any

import flax.linen as nn
import numpy as np
import optax
from jax import Array

from benchmarks.jobs import _data
from benchmarks.jobs.job import Job, Paths, apply, initialiser


class Funnel(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in range(188, 32, -4):
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(10, name="head")(x)


def load(size: str, paths: Paths) -> Job:
    model, (data, source) = Funnel(), _data.mnist(size, paths)

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        logits = apply(model, params, _data.pixels(batch[0]).reshape(-1, 784))
        return losses.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return Job(
        metric="test loss",
        source=source,
        data=data,
        init=initialiser(model, np.zeros((1, 784), np.float32)),
        sample=lambda data, key, step: _data.draw(data["train"], key, 64),
        loss=loss,
        score=lambda params, data: loss(optax.losses, params, data["test"]),
        steps=500,
        rate=2e-4,
        edges=("head",),
    )
