"""A Llama-style language model, on text that it sees once."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class Llama(nn.Module):
    """Pre-norm blocks with SwiGLU, rotary positions and normalised queries and keys."""

    vocabulary: int
    layers: int
    width: int
    heads: int
    tied: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        dtype = half_precision()
        dense = functools.partial(nn.Dense, use_bias=False, dtype=dtype)
        norm = functools.partial(nn.RMSNorm, dtype=dtype)
        flash: Any = "cudnn" if jax.default_backend() == "gpu" else None
        hidden = 32 * math.ceil(self.width * 2.75 / 32)
        table = nn.Embed(self.vocabulary, self.width, dtype=dtype, name="tokens")
        # The lookup stays in float32: a GPU is slow to sum its gradient in bfloat16.
        x = table.embedding[tokens].astype(dtype)
        for _ in range(self.layers):
            y = norm()(x)
            q, k, v = (
                dense(self.width)(y).reshape(*x.shape[:2], self.heads, -1)
                for _ in "qkv"
            )
            y = jax.nn.dot_product_attention(
                _rotate(norm()(q)),
                _rotate(norm()(k)),
                v,
                is_causal=True,
                implementation=flash,
            )
            x += dense(self.width)(y.reshape(x.shape))
            y = norm()(x)
            x += dense(self.width)(nn.silu(dense(hidden)(y)) * dense(hidden)(y))
        head = table.attend if self.tied else dense(self.vocabulary, name="head")
        return head(norm()(x)).astype(jnp.float32)


def _rotate(x: Array) -> Array:
    time, half = x.shape[1], x.shape[-1] // 2
    angles = np.arange(time)[:, None, None] * 1e4 ** (-np.arange(half) / half)
    cos, sin = (jnp.asarray(f(angles)[None], x.dtype) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def load(
    size: str,
    paths: Paths,
    batches: float = 1,
    length: float = 1,
    tied: bool = False,
    shape: tuple[int, int, int] = (6, 512, 8),
    rate: float = 2e-3,
) -> Job:
    """Returns the job with `batches` times the batch and `length` times the steps."""
    text = _data.corpus(size, paths)
    context, batch, steps = 512, 64, 500
    if size == "small":
        shape, context, batch, steps = (2, 64, 2), 32, 16, 300
    batch = round(batch * batches)
    count = max((len(text.train) - 1) // context, 1)
    order = np.random.default_rng(0).permutation(count).astype(np.int32) * context

    def starts(step: Array) -> Array:
        return jnp.asarray(order)[(step * batch + jnp.arange(batch)) % count]

    return _recipes.language(
        *(Llama(text.vocabulary, *shape, tied), text, context, batch, starts),
        steps=round(steps * length),
        rate=rate,
        weight_decay=0.1,
        clip=1.0,
    )


def lm_batch(size: str, paths: Paths) -> Job:
    """Four times the batch, where the gradient has less noise."""
    return load(size, paths, batches=4, length=0.5 if size == "full" else 0.25)


def lm_long(size: str, paths: Paths) -> Job:
    """Four times as long, with the embedding as the head."""
    return load(size, paths, length=4 if size == "full" else 2, tied=True)


def lm_1b(size: str, paths: Paths) -> Job:
    """A billion parameters, to show what a step costs at that size."""
    return load(size, paths, batches=0.25, length=0.4, shape=(12, 2560, 20), rate=3e-4)
