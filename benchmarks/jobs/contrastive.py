"""Two towers that match the top half of an image with its bottom half, as in CLIP."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths


class Towers(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def tower(x: Array, name: str) -> Array:
            x = nn.Dense(self.width, name=f"{name}_stem")(x)
            for _ in range(2):
                x = nn.Dense(self.width)(nn.gelu(nn.LayerNorm()(x)))
            x = nn.Dense(64, name=f"{name}_head")(nn.gelu(nn.LayerNorm()(x)))
            return x / jnp.linalg.norm(x, axis=1, keepdims=True)

        # The four rows between the halves are left out, as they would give it away.
        top, bottom = (x.reshape(len(x), -1) for x in (images[:, :12], images[:, 16:]))
        return 10 * tower(top, "top") @ tower(bottom, "bottom").T


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = Towers(512), 500, 800
    if size == "small":
        model, batch, steps = Towers(64), 100, 300
    splits, source = _data.fashion(size, paths)
    return _recipes.on_rows(
        *(model, _recipes.cross_entropy, {k: x for k, (x, _) in splits.items()}, batch),
        convert=lambda x: (_data.standardised(x), jnp.arange(len(x))),
        metric="contrastive test loss",
        source=source,
        steps=steps,
        rate=2e-3,
        weight_decay=0.05,
        clip=1.0,
        edges=("top_stem", "bottom_stem", "top_head", "bottom_head"),
    )
