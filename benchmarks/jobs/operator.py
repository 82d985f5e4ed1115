"""A Fourier neural operator (Li et al., 2021), on a two-dimensional viscous flow."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths


class Operator(nn.Module):
    layers: int
    width: int
    modes: int

    @nn.compact
    def __call__(self, vorticity: Array) -> Array:
        side, m = vorticity.shape[1], self.modes
        x = nn.Dense(self.width, name="stem")(vorticity[..., None])
        for i in range(self.layers):
            x = nn.gelu(nn.Dense(self.width)(x) + Spectral(side, m, name=f"f{i}")(x))
        x = nn.gelu(nn.Dense(2 * self.width)(x))
        return nn.Dense(1, name="head")(x)[..., 0]


class Spectral(nn.Module):
    """Multiplies each of the lowest Fourier modes by a complex matrix of its own."""

    side: int
    modes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        m, width = self.modes, x.shape[-1]
        init = nn.initializers.normal(1 / width, jnp.complex64)
        weights = self.param("modes", init, (2 * m, m, width, width))
        low = jnp.roll(jnp.fft.rfft2(x, axes=(1, 2))[:, :, :m], m, 1)[:, : 2 * m]
        low = jnp.einsum("bxyi,xyio->bxyo", low, weights)
        whole = jnp.pad(low, [(0, 0), (0, self.side - 2 * m), (0, 0), (0, 0)])
        return jnp.fft.irfft2(jnp.roll(whole, -m, 1), x.shape[1:3], axes=(1, 2))


@functools.partial(jax.jit, static_argnums=(0, 1))
def simulate(count: int, side: int) -> tuple[Array, Array]:
    """Returns random vorticities on a torus, and what Navier-Stokes makes of them."""
    kx, ky = np.fft.fftfreq(side, 1 / side)[:, None], np.arange(side // 2 + 1)[None]
    # A finer grid needs a shorter time step to stay stable.
    squares, dt, viscosity = kx**2 + ky**2, 0.8 / side, 0.02
    resolved, decay = squares < (side / 3) ** 2, np.exp(-viscosity * squares * dt)
    to_grid = functools.partial(jnp.fft.irfft2, s=(side, side))

    def advection(w: Any) -> Array:
        stream = w / np.maximum(squares, 1)
        u, v, wx, wy = (
            to_grid(1j * k * x)
            for k, x in [(ky, stream), (-kx, stream), (kx, w), (ky, w)]
        )
        return -jnp.fft.rfft2(u * wx + v * wy) * resolved

    def heun(_: Array, w: Array) -> Array:
        slope = advection(w)
        guess = decay * (w + dt * slope)
        return decay * (w + dt / 2 * slope) + dt / 2 * advection(guess)

    noise = jnp.fft.rfft2(jax.random.normal(jax.random.key(0), (count, side, side)))
    first = to_grid(noise * resolved * (squares > 0) * (squares + 4.0) ** -1.25)
    first /= first.std()
    last = jax.lax.fori_loop(0, round(2.5 / dt), heun, jnp.fft.rfft2(first))
    return first, to_grid(last)


def load(size: str, paths: Paths) -> Job:
    model, side, count, batch, steps = Operator(4, 32, 12), 64, 4096, 32, 600
    if size == "small":
        model, side, count, batch, steps = Operator(3, 12, 4), 16, 2048, 16, 300
    data = _data.hold_out(simulate(count, side), count // 8)
    return _recipes.on_rows(
        *(model, _recipes.squared_error, data, batch),
        finish=jnp.log10,
        metric="decimal logarithm of the squared test error",
        source=f"{count:,} simulated flows of {side} by {side}",
        steps=steps,
        rate=4e-3,
        weight_decay=1e-4,
        edges=("stem", "head"),
        stacks=("modes",),
    )
