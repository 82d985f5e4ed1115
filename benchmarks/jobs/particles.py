"""A transformer that learns the softened pull of a set of masses on one another."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths

BODIES = 8


class SetTransformer(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(self.width, name="stem")(x)
        for _ in range(self.layers):
            y = nn.LayerNorm()(x)
            q, k, v = (
                nn.Dense(self.width)(y).reshape(len(x), BODIES, 4, -1) for _ in "qkv"
            )
            x += nn.Dense(self.width)(
                nn.dot_product_attention(q, k, v).reshape(x.shape)
            )
            y = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(y)
        return nn.Dense(3, name="head")(nn.LayerNorm()(x))


@jax.jit(static_argnums=0)
def simulate(count: int) -> tuple[Array, Array]:
    """Returns each body's position and mass, and its acceleration."""
    bodies = jax.random.uniform(jax.random.key(0), (count, BODIES, 4), minval=-1)
    apart = bodies[:, None, :, :3] - bodies[:, :, None, :3]
    masses = 1 + bodies[:, None, :, 3:] / 2
    pulls = jnp.sum(
        masses * apart / (jnp.sum(apart**2, -1, keepdims=True) + 1) ** 1.5, 2
    )
    return bodies, pulls / pulls.std()


def load(size: str, paths: Paths) -> Job:
    model, count, batch, steps = SetTransformer(3, 128), 262_144, 256, 1000
    if size == "small":
        model, count, batch, steps = SetTransformer(2, 32), 16_384, 32, 300
    data = _data.hold_out(simulate(count), count // 32)
    return _recipes.on_rows(
        *(model, _recipes.squared_error, data, batch),
        finish=jnp.log10,
        metric="decimal logarithm of the squared test error",
        source=f"{count:,} sets of {BODIES} bodies",
        steps=steps,
        rate=2e-3,
        edges=("stem", "head"),
    )
