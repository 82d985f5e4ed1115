"""An encoder-decoder transformer, translating between two generated languages.

Words follow Zipf's law. A word's translation depends on the word before it, and may be
a synonym. Adjectives move behind the next word, and particles are dropped.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _recipes
from benchmarks.jobs.job import Job, Paths, half_precision

ADJECTIVE, PARTICLE, KINDS = 0, 1, 6
SENSES, SYNONYM_CHANCE = 3, 0.1


class Transformer(nn.Module):
    """That of Vaswani et al. (2017), with its norms first. Token 0 is padding."""

    vocabulary: int
    layers: int
    width: int
    heads: int

    @nn.compact
    def __call__(self, source: Array, previous: Array) -> Array:
        dtype = half_precision()
        dense = functools.partial(nn.Dense, dtype=dtype)
        norm = functools.partial(nn.LayerNorm, dtype=dtype)

        def embed(tokens: Array, name: str) -> Array:
            rates = np.geomspace(1, 1e-3, self.width // 2)
            angles = np.arange(tokens.shape[1])[:, None] * rates
            places = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
            words = nn.Embed(self.vocabulary, self.width, name=name)(tokens)
            return (words * self.width**0.5 + places[None]).astype(dtype)

        def attend(x: Array, memory: Array | None, **masks: Any) -> Array:
            x = norm()(x)
            memory = x if memory is None else memory
            q, k, v = (
                dense(self.width)(y).reshape(*y.shape[:2], self.heads, -1)
                for y in (x, memory, memory)
            )
            y = jax.nn.dot_product_attention(q, k, v, **masks)
            return dense(self.width)(y.reshape(x.shape))

        def mlp(x: Array) -> Array:
            return dense(self.width)(nn.relu(dense(4 * self.width)(norm()(x))))

        x, present = embed(source, "source"), (source > 0)[:, None, None]
        for _ in range(self.layers):
            x += attend(x, None, mask=present)
            x += mlp(x)
        memory, y = norm()(x), embed(previous, "target")
        for _ in range(self.layers):
            y += attend(y, None, is_causal=True)
            y += attend(y, memory, mask=present)
            y += mlp(y)
        return dense(self.vocabulary, name="head")(norm()(y)).astype(jnp.float32)


def sentences(grammar: Any, key: Array, shape: tuple[int, int]) -> Any:
    """Returns new sentences, their translations a word late, and those translations."""
    kinds, lexicon = grammar
    word_key, length_key, synonym_key = jax.random.split(key, 3)
    count, longest = shape
    places = jnp.arange(longest)
    lengths = jax.random.randint(length_key, (count, 1), longest // 2, longest + 1)
    words = (len(kinds) - 1) ** jax.random.uniform(word_key, shape)
    source = words.astype(jnp.int32) * (places < lengths)

    kind = kinds[source]
    sense = _delayed(kind) % SENSES
    synonym = jax.random.bernoulli(synonym_key, SYNONYM_CHANCE, shape)
    kept = (source > 0) & (kind != PARTICLE)
    target = lexicon[source, sense, synonym.astype(jnp.int32)] * kept
    order = jnp.where(kept, places + 1.5 * (kind == ADJECTIVE), jnp.inf).argsort()
    target = jnp.take_along_axis(target, order, 1)
    return source, _delayed(target), target


def _delayed(x: Array) -> Array:
    return jnp.pad(x[:, :-1], [(0, 0), (1, 0)])


def entropies(losses: Any, logits: Array, target: Array) -> Array:
    """Returns the mean over each translation's words."""
    each = losses.softmax_cross_entropy_with_integer_labels(logits, target)
    return jnp.sum(each * (target > 0), 1) / jnp.maximum(jnp.sum(target > 0, 1), 1)


def load(size: str, paths: Paths) -> Job:
    model, shape, steps = Transformer(4096, 3, 256, 4), (256, 32), 800
    if size == "small":
        model, shape, steps = Transformer(128, 1, 48, 2), (32, 10), 400
    rng, words = np.random.default_rng(0), model.vocabulary
    kinds = np.arange(words, dtype=np.int32)[::-1] % KINDS
    lexicon = rng.integers(1, words, (words, SENSES, 2), np.int32)
    return _recipes.of_model(
        model,
        entropies,
        metric="loss on new sentences",
        source=f"generated languages of {words:,} words",
        data=(kinds, lexicon),
        sample=lambda data, key, step: sentences(data, key, shape),
        held_out=lambda data, rows: sentences(data, jax.random.key(rows[0]), shape),
        count=32 * shape[0],
        steps=steps,
        rate=2e-3 if size == "full" else 8e-3,
        weight_decay=0.01,
        clip=1.0,
        edges=("source", "target", "head"),
    )
