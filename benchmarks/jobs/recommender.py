"""Hashed tables, a cross network and an MLP: does this token follow those eight?"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths

HISTORY = 8
# Each table is looked up by a hash of these tokens. The candidate is the last.
FEATURES = (*([i] for i in range(HISTORY + 1)), [7, 8], [6, 8], [6, 7, 8])


class Recommender(nn.Module):
    """The deep and cross network of Wang et al. (2021)."""

    rows: int
    features: int
    width: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        found = []
        for i, places in enumerate(FEATURES):
            key = jnp.zeros(len(tokens), jnp.uint32)
            for place in places:
                key = (key + tokens[:, place].astype(jnp.uint32)) * np.uint32(
                    2654435761
                )
                key ^= key >> 15
            table = nn.Embed(self.rows, self.features, name=f"table{i}")
            found.append(table(key % self.rows))
        x = first = jnp.hstack(found)
        for _ in range(2):
            x += first * nn.Dense(x.shape[1])(x)
        for width in (self.width, self.width // 2, self.width // 4):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1, name="head")(x)[:, 0]


def load(size: str, paths: Paths) -> Job:
    model, batch, steps = Recommender(65_536, 32, 1024), 8192, 1000
    if size == "small":
        model, batch, steps = Recommender(2048, 8, 128), 256, 400
    corpus = _data.corpus(size, paths)
    corpus.check_length(HISTORY)

    def pairs(text: Array, key: Array) -> tuple[Array, Array]:
        """Half the candidates are the next token, and half are from anywhere."""
        starts, others = jax.random.randint(key, (2, batch), 0, len(text) - HISTORY)
        history, following = _data.windows(text, starts, HISTORY)
        labels = jnp.arange(batch) % 2
        candidates = jnp.where(labels, following[:, -1], text[others])
        return jnp.hstack([history, candidates[:, None]]), labels.astype(jnp.float32)

    return _recipes.of_model(
        model,
        lambda losses, *pair: losses.sigmoid_binary_cross_entropy(*pair),
        metric="validation loss",
        source=corpus.source,
        data=corpus[:2],
        sample=lambda data, key, step: pairs(data[0], key),
        held_out=lambda data, rows: pairs(data[1], jax.random.key(rows[0])),
        count=64 * batch,
        steps=steps,
        rate=2e-3,
        edges=("head", *(f"table{i}" for i in range(len(FEATURES)))),
    )
