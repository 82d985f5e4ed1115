"""A residual network with batch normalisation."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class ResNet(nn.Module):
    widths: Sequence[int]
    stem_stride: int

    @nn.compact
    def __call__(self, x: Array, training: bool = True) -> Array:
        dtype = half_precision()
        conv = functools.partial(nn.Conv, use_bias=False, dtype=dtype)

        def layer(x: Array, width: int, stride: int = 1, name: Any = None) -> Array:
            x = conv(width, (3, 3), stride, name=name)(x)
            return nn.BatchNorm(not training, momentum=0, dtype=dtype)(x)

        for stage, width in enumerate(self.widths):
            stride, name = (2, None) if stage else (self.stem_stride, "stem")
            x = nn.relu(layer(x, width, stride, name))
            x = nn.relu(x + layer(nn.relu(layer(x, width)), width))
        logits = nn.Dense(10, dtype=dtype, name="head")(x.mean((1, 2)))
        return logits.astype(jnp.float32)


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = ResNet((64, 128, 256), 1), 512, 500
    if size == "small":
        model, batch, steps = ResNet((8, 16, 32), 2), 128, 300

    def for_testing(params: Any, data: Any) -> Any:
        # The statistics for testing are those of one batch of training images.
        images = _data.standardised(data["train"][0][:512])
        _, statistics = model.apply({"params": params}, images, mutable="batch_stats")
        return lambda x: model.apply({"params": params, **statistics}, x, False)

    return _recipes.classification(
        *(model, batch, size, paths),
        for_testing=for_testing,
        steps=steps,
        rate=8e-3,
        weight_decay=0.05,
    )
