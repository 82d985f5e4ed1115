"""A Llama-style language model, on text that it sees once."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _language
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


def variant(
    size: str,
    paths: Paths,
    *,
    batches: float = 1,
    length: float = 1,
    tied: bool = False,
    shape: tuple[int, int, int] = (6, 512, 8),
) -> Job:
    """Returns the job with `batches` times the batch and `length` times the steps.

    Args:
        shape: The layers, the width and the heads, at the full size.
    """
    train, validation, vocabulary = _data.corpus(size, paths)
    model, context, batch, steps = Llama(vocabulary, *shape, tied), 512, 64, 500
    if size == "small":
        model, context, batch, steps = Llama(vocabulary, 2, 64, 2, tied), 32, 16, 300
    batch = round(batch * batches)
    count = max((len(train) - 1) // context, 1)
    order = np.random.default_rng(0).permutation(count).astype(np.int32) * context

    def starts(key: Array, step: Array) -> Array:
        return jnp.asarray(order)[(step * batch + jnp.arange(batch)) % count]

    return _language.job(
        *(model, train, validation, context, batch, starts),
        source=f"{len(train) + len(validation):,} tokens",
        steps=round(steps * length),
        rate=2e-3,
        weight_decay=0.1,
        clip=1.0,
    )


def load(size: str, paths: Paths) -> Job:
    return variant(size, paths)
