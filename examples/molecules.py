"""A neural wavefunction for a few electrons, its local energy, and a sampler.

Units are hartree and bohr. Nothing here knows about K-FAC.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Maps the electrons' positions, `(electrons, 3)`, to log|ψ|.
LogPsi = Callable[[Array], Array]


class System(NamedTuple):
    """The nuclei, the electrons of each spin, and the exact non-relativistic energy."""

    charges: tuple[int, ...]
    positions: tuple[tuple[float, float, float], ...]
    spins: tuple[int, int]
    energy: float


_ORIGIN = (0.0, 0.0, 0.0)
SYSTEMS = {
    "He": System((2,), (_ORIGIN,), (1, 1), -2.903724),
    "Li": System((3,), (_ORIGIN,), (2, 1), -7.478060),
    "Be": System((4,), (_ORIGIN,), (2, 2), -14.66736),
    "LiH": System((3, 1), (_ORIGIN, (0.0, 0.0, 3.015)), (2, 2), -8.070548),
}


class Wavefunction(nn.Module):
    """A sum of products of determinants, in the manner of FermiNet (Pfau et al., 2020).

    Each electron's features see the others only through means over each spin. So two
    electrons of one spin exchange two rows of a determinant, and ψ changes sign.
    """

    system: System
    width: int
    layers: int
    determinants: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps `(..., electrons, 3)` to ψ."""
        up, count = self.system.spins[0], sum(self.system.spins)
        to_nuclei = x[..., None, :] - np.array(self.system.positions, np.float32)
        between = x[..., None, :] - x[..., None, :, :]
        radii, distances = jnp.linalg.norm(to_nuclei, axis=-1), _pair_distances(between)

        def features(vectors: Array, lengths: Array) -> Array:
            # They grow like a logarithm, so that a distant electron saturates nothing.
            both = jnp.concatenate([vectors, lengths[..., None]], -1)
            return both / (1 + lengths[..., None]) ** 0.5

        one = features(to_nuclei, radii).reshape(*x.shape[:-1], -1)
        two = features(between, distances)
        spins = slice(0, up), slice(up, count)
        for layer in range(self.layers):
            means = [one[..., s, :].mean(-2, keepdims=True) for s in spins]
            means = [jnp.broadcast_to(mean, one.shape) for mean in means]
            means += [two[..., s, :].mean(-2) for s in spins]
            new = nn.tanh(nn.Dense(self.width)(jnp.concatenate([one, *means], -1)))
            one = (one + new) / 2**0.5 if layer else new
            if layer < self.layers - 1:
                two = nn.tanh(nn.Dense(self.width // 4)(two))

        psi = jnp.ones(())
        for name, s, n in zip(("up", "down"), spins, self.system.spins):
            orbitals = nn.Dense(
                self.determinants * n,
                kernel_init=nn.initializers.normal(0.1 / self.width**0.5),
                bias_init=nn.initializers.ones,
                name=name,
            )(one[..., s, :])
            decays = self.param(f"{name}_decay", self._decays, n)
            weights = self.param(f"{name}_weight", self._weights, n)
            decays = jnp.abs(decays).reshape(weights.shape)
            orbitals *= (weights * jnp.exp(-decays * radii[..., s, :, None])).sum(-2)
            psi *= _determinant(orbitals.reshape(*orbitals.shape[:-1], -1, n))
        # This factor has the cusps that ψ must have where two electrons meet.
        is_up = np.arange(count) < up
        cusps = np.triu(np.where(is_up[:, None] == is_up, 0.25, 0.5), 1).astype("f")
        return psi.mean(-1) * jnp.exp(-jnp.sum(cusps / (1 + distances), (-1, -2)))

    def _decays(self, key: Array, orbitals: int) -> Array:
        """The first orbital starts as a core's, and the second as a valence one."""
        first = [[charge, 0.8][:orbitals] for charge in self.system.charges]
        decays = jnp.tile(jnp.array(first, jnp.float32), self.determinants)
        return (decays * jnp.exp(0.1 * jax.random.normal(key, decays.shape))).ravel()

    def _weights(self, key: Array, orbitals: int) -> Array:
        last = len(self.system.charges) - 1
        first = [
            [i == 0, 1.0 if i == last else 0.3][:orbitals] for i in range(last + 1)
        ]
        return jnp.tile(jnp.array(first, jnp.float32), self.determinants)


def _pair_distances(between: Array) -> Array:
    """An electron's distance from itself is 0, where a norm has no derivative."""
    own = np.eye(between.shape[-2], dtype=np.float32)
    return jnp.linalg.norm(between + own[..., None], axis=-1) * (1 - own)


def _determinant(orbitals: Array) -> Array:
    """Maps `(..., electrons, determinants, orbitals)`, for one or two electrons."""
    if orbitals.shape[-1] == 1:
        return orbitals[..., 0, :, 0]
    a, b = orbitals[..., 0, :, :], orbitals[..., 1, :, :]
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def local_energy(system: System, log_psi: LogPsi, x: Array) -> Array:
    """Returns Hψ / ψ at one arrangement of the electrons."""
    gradient, product = jax.linearize(jax.grad(log_psi), x)
    units = jnp.eye(x.size).reshape(-1, *x.shape)
    laplacian = jnp.sum(jax.vmap(product)(units) * units)
    kinetic = -(laplacian + jnp.sum(gradient**2)) / 2

    def coulomb(positions: Array, charges: np.ndarray) -> Array:
        i, j = np.triu_indices(len(charges), 1)
        distances = jnp.linalg.norm(positions[i] - positions[j], axis=-1)
        return jnp.sum(charges[i] * charges[j] / distances)

    particles = jnp.concatenate([x, np.array(system.positions, np.float32)])
    return kinetic + coulomb(particles, np.array([-1] * len(x) + [*system.charges]))


def first_walkers(system: System, key: Array, count: int) -> Array:
    """Scatters each spin's electrons around the first nucleus and the last."""
    nuclei = [system.positions[-i] for n in system.spins for i in range(n)]
    scatter = jax.random.normal(key, (count, len(nuclei), 3))
    return jnp.array(nuclei, jnp.float32) + scatter


def walk(
    system: System, log_psi: LogPsi, walkers: Array, key: Array, moves: int
) -> Array:
    """Moves the walkers towards samples of ψ², by Metropolis and Hastings.

    An electron's steps are shorter near a nucleus, where ψ changes faster.
    """

    def widths(x: Array) -> Array:
        nuclei = np.array(system.positions, np.float32)
        radii = jnp.linalg.norm(x[..., None, :] - nuclei, axis=-1, keepdims=True)
        return (0.7 / sum(system.spins) ** 0.5 * radii.min(-2)).clip(0.05, 1.0)

    def log_proposal(start: Array, end: Array) -> Array:
        width = widths(start)
        return -jnp.sum(((end - start) / width) ** 2 / 2 + jnp.log(width), (-1, -2))

    def move(carry: tuple[Array, Array], draws: Any) -> tuple[Any, None]:
        x, here = carry
        proposed = x + widths(x) * draws[0]
        there = log_psi(proposed)
        back, forth = log_proposal(proposed, x), log_proposal(x, proposed)
        accepted = jnp.log(draws[1]) < 2 * (there - here) + back - forth
        x = jnp.where(accepted[:, None, None], proposed, x)
        return (x, jnp.where(accepted, there, here)), None

    step_key, accept_key = jax.random.split(key)
    draws = (
        jax.random.normal(step_key, (moves, *walkers.shape)),
        jax.random.uniform(accept_key, (moves, len(walkers))),
    )
    return jax.lax.scan(move, (walkers, log_psi(walkers)), draws)[0][0]
