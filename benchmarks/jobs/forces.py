"""A neural force field, fitted to the energies and forces of simulated clusters."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, apply

SPECIES, CUTOFF = 4, 2.5  # A bond is about 1 long.


def neighbours(positions: Array) -> tuple[Array, Array, Array]:
    """Returns each pair's distance, direction and a weight that ends at the cutoff."""
    own = np.eye(len(positions), dtype=np.float32)
    vectors = positions[None] - positions[:, None]
    # An atom's distance from itself would be 0, where a norm has no derivative.
    distances = jnp.sqrt(jnp.sum(vectors**2, -1) + own)
    weights = (1 + jnp.cos(jnp.pi * jnp.minimum(distances / CUTOFF, 1))) / 2
    return distances, vectors / distances[..., None], weights * (1 - own)


class PaiNN(nn.Module):
    """Passes scalar and vector messages (Schütt et al., 2021), to give an energy."""

    layers: int
    width: int

    @nn.compact
    def __call__(self, species: Array, positions: Array) -> Array:
        def mlp(x: Array) -> Array:
            return nn.Dense(3 * self.width)(nn.silu(nn.Dense(self.width)(x)))

        distances, directions, weights = jax.vmap(neighbours)(positions)
        r = distances[..., None]
        basis = jnp.sin(r * np.pi / CUTOFF * np.arange(1, 21, dtype=np.float32)) / r
        # Messages are divided by about the usual number of neighbours.
        weights /= species.shape[1] / 2
        s = nn.Embed(SPECIES, self.width, name="species")(species)
        v = jnp.zeros((*positions.shape, self.width))
        for _ in range(self.layers):
            filters = nn.Dense(3 * self.width)(basis) * weights[..., None]
            scalar, kept, along = jnp.split(filters * mlp(s)[:, None], 3, -1)
            s += scalar.sum(2)
            v += jnp.einsum("bijf,bjxf->bixf", kept, v)
            v += jnp.einsum("bijf,bijx->bixf", along, directions)

            u, w = (nn.Dense(self.width, use_bias=False)(v) for _ in range(2))
            lengths = jnp.sqrt(jnp.sum(w**2, 2) + 1e-8)
            a, b, c = jnp.split(mlp(jnp.concatenate([s, lengths], -1)), 3, -1)
            s, v = s + a + b * jnp.sum(u * w, 2), v + c[:, :, None] * u
        s = nn.silu(nn.Dense(self.width // 2)(s))
        return nn.Dense(1, name="head")(s).sum((1, 2))


def potential(species: Array, positions: Array) -> Array:
    """An embedded-atom energy of one cluster, with a term that depends on angles."""
    draws = np.random.default_rng(0).uniform(0.85, 1.15, (3, SPECIES, SPECIES))
    tables = jnp.asarray((draws + draws.mT) / 2, jnp.float32)
    length, repulsion, hopping = tables[:, species[:, None], species]
    distances, directions, weights = neighbours(positions)
    stretch = distances / length - 1
    density = weights * hopping * jnp.exp(-3 * stretch)
    dipoles = jnp.einsum("ij,ijx->ix", density, directions)
    pairs = 0.2 * weights * repulsion * jnp.exp(-8 * stretch)
    embedding = jnp.sqrt(density.sum(1) + 0.01)
    return pairs.sum() - 1.5 * embedding.sum() + 0.05 * jnp.sum(dipoles**2)


@jax.jit(static_argnums=(0, 1))
def simulate(count: int, atoms: int) -> Any:
    """Returns clusters after Langevin dynamics, with their energies and forces."""
    sites = np.indices((3, 3, 3), np.float32).reshape(3, -1).T
    sites = sites[np.argsort(sites.sum(1), kind="stable")[:atoms]]

    def one(key: Array) -> Any:
        species_key, noise_key = jax.random.split(key)
        species = jax.random.randint(species_key, (atoms,), 0, SPECIES)

        def move(x: Array, noise: Array) -> tuple[Array, None]:
            drift = 0.01 * jax.grad(potential, 1)(species, x)
            return x - drift.clip(-0.1, 0.1) + 0.04 * noise, None

        noise = jax.random.normal(noise_key, (50, atoms, 3))
        positions = jax.lax.scan(move, jnp.asarray(sites), noise)[0]
        return species, positions, jax.value_and_grad(potential, 1)(species, positions)

    keys = jax.random.split(jax.random.key(0), count)
    species, positions, (energies, slopes) = jax.lax.map(one, keys, batch_size=1024)
    scale = slopes.std()
    return species, positions, ((energies - energies.mean()) / scale, -slopes / scale)


def predict(model: nn.Module, params: Any, species: Array, positions: Array) -> Any:
    """Returns each cluster's energy, and the forces that are minus its gradient."""

    def total(positions: Array) -> tuple[Array, Array]:
        energies = apply(model, params, species, positions)
        return energies.sum(), energies

    slopes, energies = jax.grad(total, has_aux=True)(positions)
    return energies, -slopes


def errors(losses: Any, predicted: Any, true: Any) -> Array:
    energies, forces = map(losses.squared_error, predicted, true)
    return 0.1 * energies / forces.shape[1] + forces.mean((1, 2))


def load(size: str, paths: Paths) -> Job:
    model, atoms, count, batch, steps = PaiNN(3, 128), 20, 32_768, 64, 600
    if size == "small":
        model, atoms, count, batch, steps = PaiNN(2, 16), 7, 4096, 16, 300
    return _recipes.on_rows(
        *(model, errors, _data.hold_out(simulate(count, atoms), count // 16), batch),
        predict=predict,
        finish=jnp.log10,
        metric="decimal logarithm of the test loss",
        source=f"{count:,} simulated clusters of {atoms} atoms",
        steps=steps,
        rate=4e-3 if size == "full" else 32e-3,
        weight_decay=1e-3,
        clip=1.0,
        edges=("species", "head"),
    )
