"""An MLP that learns what an ODE solver makes of its eight parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths


class Surrogate(nn.Module):
    layers: int
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.gelu(nn.Dense(self.width, name="stem")(x))
        for _ in range(self.layers - 1):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(self.outputs, name="head")(x)


def populations(parameters: Array) -> Array:
    """Returns the logarithms of prey and predators at 16 times.

    The parameters, each in [-1, 1], set six rates and the two first populations.
    """
    growth, crowding, hunting, handling, gain, death = jnp.exp(0.3 * parameters[:6])

    def slope(y: Array) -> Array:
        prey, predators = jnp.exp(y)
        caught = hunting / (1 + 0.2 * handling * prey)
        own = growth - 0.2 * crowding * prey - caught * predators
        return jnp.stack([own, gain * caught * prey - 0.7 * death])

    def advance(y: Array, _: None) -> tuple[Array, Array]:
        y = _data.runge_kutta(slope, y, 0.05)
        return y, y

    return jax.lax.scan(advance, 0.5 * parameters[6:], length=160)[1][9::10].ravel()


@jax.jit(static_argnums=0)
def simulate(count: int) -> tuple[Array, Array]:
    parameters = jax.random.uniform(jax.random.key(0), (count, 8), minval=-1)
    outputs = jax.vmap(populations)(parameters)
    return parameters, (outputs - outputs.mean(0)) / outputs.std()


def load(size: str, paths: Paths) -> Job:
    model, count, batch, steps = Surrogate(4, 256, 32), 262_144, 1024, 1500
    if size == "small":
        model, count, batch, steps = Surrogate(4, 64, 32), 65_536, 256, 1000
    return _recipes.on_rows(
        *(model, _recipes.squared_error, _data.hold_out(simulate(count), 8192), batch),
        finish=jnp.log10,
        metric="decimal logarithm of the squared test error",
        source=f"{count:,} solutions of a predator-prey model",
        steps=steps,
        rate=4e-3,
        edges=("stem", "head"),
    )
