"""Predicts the HOMO-LUMO gap of QM9's molecules, by passing messages between atoms."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class SchNet(nn.Module):
    """Continuous-filter convolutions (Schütt et al., 2017). Element 0 is padding."""

    layers: int
    width: int

    @nn.compact
    def __call__(self, elements: Array, positions: Array) -> Array:
        dtype = half_precision()
        dense = functools.partial(nn.Dense, self.width, dtype=dtype)
        present = elements > 0
        pairs = present[:, None] & ~np.eye(elements.shape[1], dtype=bool)
        distances = jnp.linalg.norm(positions[:, None] - positions[:, :, None], axis=-1)
        basis = jnp.exp(-10 * (distances[..., None] - np.linspace(0.8, 6, 32)) ** 2)
        x = nn.Embed(10, self.width, name="elements")(elements).astype(dtype)
        for _ in range(self.layers):
            filters = dense()(nn.silu(dense()(basis))) * pairs[..., None]
            messages = (filters * dense()(nn.LayerNorm(dtype=dtype)(x))[:, None]).sum(2)
            x += dense()(nn.silu(dense()(messages / 4)))
        x = nn.silu(dense()(nn.LayerNorm(dtype=dtype)(x))).astype(jnp.float32)
        return nn.Dense(1, name="head")(x.mean(1, where=present[..., None]))[:, 0]


def _generated(count: int = 12_000, atoms: int = 8) -> dict[str, np.ndarray]:
    """Clouds of atoms, with a property that is a smooth function of their pairs."""
    rng = np.random.default_rng(0)
    elements = rng.choice([1, 6, 7, 8], (count, atoms))
    positions = rng.normal(size=(count, atoms, 3))
    distances = np.linalg.norm(positions[:, None] - positions[:, :, None], axis=-1)
    pairs = np.cos(elements[:, None] * elements[:, :, None] + 2 * distances)
    gaps = np.tanh((pairs * np.exp(-distances / 2)).sum(2)).mean(1)
    return {"elements": elements, "positions": positions, "gaps": gaps}


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = SchNet(4, 128), 128, 1000
    if size == "small":
        model, batch, steps = SchNet(2, 32), 32, 400
    path = _data.league_file(size, paths, "qm9.npz")
    arrays = dict(np.load(path)) if path else _generated()
    gaps = arrays["gaps"]
    columns = (
        arrays["elements"].astype(np.int32),
        arrays["positions"].astype(np.float32),
        ((gaps - gaps.mean()) / gaps.std()).astype(np.float32),
    )
    order = np.random.default_rng(0).permutation(len(gaps))
    data = _data.hold_out(_data.take(columns, order), len(gaps) // 12)
    return _recipes.on_rows(
        *(model, _recipes.squared_error, data, batch),
        errors_of=lambda _, predicted, gaps: jnp.abs(predicted - gaps),
        metric="test error, in standard deviations",
        source=f"{len(gaps):,} {'molecules of QM9' if path else 'generated molecules'}",
        steps=steps,
        rate=2e-3,
        weight_decay=0.01,
        clip=1.0,
        edges=("elements", "head"),
    )
