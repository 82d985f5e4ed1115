"""A learned differential equation, trained through its own integrator."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths

SITES, HORIZON, DT, SCALE = 20, 4, 0.05, 4.0


class Dynamics(nn.Module):
    """A neural ODE (Chen et al., 2018) on a ring, whose slope sees five sites."""

    layers: int
    width: int

    @nn.compact
    def __call__(self, start: Array) -> Array:
        hidden = [nn.Dense(self.width, name="stem")]
        hidden += [nn.Dense(self.width) for _ in range(self.layers - 1)]
        head = nn.Dense(1, name="head")

        def slope(y: Array) -> Array:
            x = jnp.stack([jnp.roll(y, shift, 1) for shift in range(-2, 3)], -1)
            for layer in hidden:
                x = nn.silu(layer(x))
            return SCALE * head(x)[..., 0]

        path = [start]
        for _ in range(HORIZON):  # This is the midpoint method.
            path.append(path[-1] + DT * slope(path[-1] + DT / 2 * slope(path[-1])))
        return jnp.stack(path[1:], 1)


@jax.jit(static_argnums=0)
def simulate(count: int) -> tuple[Array, Array]:
    """Returns states on the attractor of Lorenz's 1996 model, and what follows them."""

    def slope(y: Array) -> Array:
        return (jnp.roll(y, -1, 1) - jnp.roll(y, 2, 1)) * jnp.roll(y, 1, 1) - y + 8

    def advance(y: Array, _: None) -> tuple[Array, Array]:
        y = _data.runge_kutta(slope, y, DT)
        return y, y / SCALE

    y = jax.random.normal(jax.random.key(0), (count, SITES))
    y = jax.lax.fori_loop(0, 100, lambda _, y: advance(y, None)[0], y)
    return y / SCALE, jax.lax.scan(advance, y, length=HORIZON)[1].swapaxes(0, 1)


def load(size: str, paths: Paths) -> Job:
    model, count, batch, steps = Dynamics(3, 128), 65_536, 128, 1000
    if size == "small":
        model, count, batch, steps = Dynamics(2, 32), 4096, 16, 300
    data = _data.hold_out(simulate(count), count // 16)
    return _recipes.on_rows(
        *(model, _recipes.squared_error, data, batch),
        finish=jnp.log10,
        metric="decimal logarithm of the squared test error",
        source=f"{count:,} simulated paths",
        steps=steps,
        rate=4e-3,
        edges=("stem", "head"),
    )
