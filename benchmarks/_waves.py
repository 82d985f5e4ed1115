"""Evolution equations, for t in [0, 1] and a periodic x in [-1, 1].

Each has a physics-informed loss, and a reference solution by a Fourier method.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Maps a point (t, x) to the solution there.
Solution = Callable[[Array], Array]

# The reference is compared at this many times and places.
_TIMES, _PLACES = 101, 256


class Wave(NamedTuple):
    """The equation ``uₜ = Σ cₙ ∂ⁿu/∂xⁿ + rest(u, uₓ)``, from ``u = start(xp, x)``.

    Attributes:
        linear: Each n with its cₙ.
        modes, steps: The reference's resolution in space and in time.
    """

    linear: tuple[tuple[int, float], ...]
    rest: Callable[[Any, Any], Any]
    start: Callable[[Any, Any], Any]
    modes: int
    steps: int

    def residual(self, u: Solution, point: Array) -> Array:
        def along(axis: int, f: Callable[[Array], Any]) -> Callable[[Array], Any]:
            return lambda p: jax.jvp(f, (p,), (jnp.eye(2, dtype=p.dtype)[axis],))

        # Each nested product holds the next lower derivative beside its own.
        nested: Any = u
        for _ in range(order := max(self.linear)[0]):
            nested = along(1, nested)
        every = jax.tree.leaves(nested(point))
        derivatives = [every[2**n - 1] for n in range(order + 1)]
        linear = sum(c * derivatives[n] for n, c in self.linear)
        return along(0, u)(point)[1] - linear - self.rest(*derivatives[:2])

    def residuals(self, u: Solution, batch: Any) -> tuple[Array, Array]:
        """Returns the equation's errors inside, and the errors at the start."""
        inside, first = batch
        return (
            jax.vmap(functools.partial(self.residual, u))(inside),
            jax.vmap(u)(first) - self.start(jnp, first[:, 1]),
        )


WAVES = {
    "kdv": Wave(
        linear=((3, -(0.022**2)),),
        rest=lambda u, slope: -u * slope,
        start=lambda xp, x: xp.cos(xp.pi * x),
        modes=512,
        steps=20_000,
    ),
    # The start has a kink where x wraps around, so the reference needs many modes.
    "allen-cahn": Wave(
        linear=((2, 1e-4),),
        rest=lambda u, slope: 5 * u - 5 * u * u * u,
        start=lambda xp, x: x**2 * xp.cos(xp.pi * x),
        modes=32_768,
        steps=500,
    ),
    "burgers-0.01": Wave(
        linear=((2, 0.01),),
        rest=lambda u, slope: -u * slope,
        start=lambda xp, x: -xp.sin(xp.pi * x),
        modes=2048,
        steps=10_000,
    ),
    # This is the chaotic case of Wang et al. (arXiv 2308.08468), moved to [-1, 1].
    "kuramoto": Wave(
        linear=((2, -100 / (16 * np.pi) ** 2), (4, -100 / (16 * np.pi) ** 4)),
        rest=lambda u, slope: -100 / (16 * np.pi) * u * slope,
        start=lambda xp, x: -xp.cos(xp.pi * x) * (1 - xp.sin(xp.pi * x)),
        modes=512,
        steps=20_000,
    ),
}


def periodic(point: Array) -> Array:
    """Returns inputs for a network that make it periodic in x."""
    t, x = point
    return jnp.stack([2 * t - 1, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)])


def draw(key: Array, count: int) -> tuple[Array, Array]:
    """Returns fresh points, of which an eighth are at the start."""
    points = jax.random.uniform(key, (count, 2)) * jnp.array([1, 2]) - jnp.array([0, 1])
    return points[count // 8 :], points[: count // 8].at[:, 0].set(0)


@functools.cache
def reference(wave: Wave) -> tuple[np.ndarray, np.ndarray]:
    """Returns points on a grid, and the solution there.

    The method is ETDRK4, with the contour integrals of Kassam and Trefethen (2005).
    """
    x, h = np.linspace(-1, 1, wave.modes, endpoint=False), 1 / wave.steps
    derivative = 1j * np.pi * np.arange(wave.modes // 2 + 1)
    linear: Any = h * sum(c * derivative**n for n, c in wave.linear)
    z = linear[:, None] + np.exp(2j * np.pi * (np.arange(32) + 0.5) / 32)
    half_weight, first, middle, last = (
        h * terms.mean(1)
        for terms in (
            (np.exp(z / 2) - 1) / z,
            (-4 - z + np.exp(z) * (4 - 3 * z + z**2)) / z**3,
            (2 + z + np.exp(z) * (z - 2)) / z**3,
            (-4 - 3 * z - z**2 + np.exp(z) * (4 - z)) / z**3,
        )
    )
    half = np.exp(linear / 2)

    def rest(v: np.ndarray) -> np.ndarray:
        return np.fft.rfft(wave.rest(*np.fft.irfft([v, derivative * v])))

    v, rows = np.fft.rfft(wave.start(np, x)), []
    for step in range(wave.steps + 1):
        if step % (wave.steps // (_TIMES - 1)) == 0:
            rows.append(np.fft.irfft(v)[:: wave.modes // _PLACES])
        a = half * v + half_weight * (at_v := rest(v))
        b = half * v + half_weight * (at_a := rest(a))
        c = half * a + half_weight * (2 * (at_b := rest(b)) - at_v)
        v = half**2 * v + first * at_v + 2 * middle * (at_a + at_b) + last * rest(c)
    grid = np.meshgrid(np.linspace(0, 1, _TIMES), x[:: wave.modes // _PLACES])
    return np.stack([x.T.ravel() for x in grid], 1), np.ravel(rows)


def error(u: Solution, points: Any, exact: Any) -> Array:
    """Returns the relative L2 error."""
    return jnp.linalg.norm(jax.vmap(u)(points) - exact) / jnp.linalg.norm(exact)
