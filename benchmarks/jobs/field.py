"""A SIREN (Sitzmann et al., 2020), fitted to one photograph.

The photograph is the U.S. Navy's portrait of Grace Hopper, which Matplotlib ships.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _recipes
from benchmarks.jobs.job import Job, Paths


class Siren(nn.Module):
    layers: int
    width: int
    frequency: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def uniform(variance: float) -> Any:
            return nn.initializers.variance_scaling(variance, "fan_in", "uniform")

        stem = nn.Dense(self.width, kernel_init=uniform(1 / 6), name="stem")
        x = jnp.sin(self.frequency * stem(x))
        for _ in range(self.layers - 1):
            x = jnp.sin(nn.Dense(self.width, kernel_init=uniform(2))(x))
        return nn.Dense(3, kernel_init=uniform(0.01), name="head")(x)


def load(size: str, paths: Paths) -> Job:
    from matplotlib import cbook, image

    model, side, batch, steps = Siren(5, 256, 60), 512, 65_536, 500
    if size == "small":
        model, side, batch, steps = Siren(4, 64, 30), 64, 1024, 300
    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photograph = image.imread(path)[:512]
    colours = photograph.reshape(side, -1, side, 512 // side, 3).mean((1, 3)) / 128 - 1
    places = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), -1)
    data = jax.tree.map(lambda x: np.float32(x).reshape(side**2, -1), (places, colours))
    return _recipes.on_rows(
        *(model, _recipes.squared_error, {"train": data}, batch),
        finish=jnp.log10,
        metric="decimal logarithm of the squared error",
        source=f"a photograph of {side} by {side} pixels",
        steps=steps,
        rate=2e-3,
        edges=("stem", "head"),
    )
