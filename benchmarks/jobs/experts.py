"""A Switch transformer (Fedus et al., 2022): each token visits one expert a layer."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths, half_precision


class Experts(nn.Module):
    """In each sequence, an expert has room for twice its share of the tokens."""

    count: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _, time, width = x.shape
        gates = nn.softmax(nn.Dense(self.count, use_bias=False, name="router")(x))
        chosen = jax.nn.one_hot(gates.argmax(-1), self.count)
        seats = (chosen.cumsum(1) * chosen).astype(jnp.int32) - 1
        routes = jax.nn.one_hot(seats, 2 * time // self.count, dtype=x.dtype)

        init = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", init, (self.count, width, 2 * width)).astype(x.dtype)
        down = self.param("down", init, (self.count, 2 * width, width)).astype(x.dtype)
        y = jnp.einsum("btec,bti->ebci", routes, x)
        y = nn.gelu(jnp.einsum("ebci,eih->ebch", y, up))
        y = jnp.einsum("btec,ebco->bto", routes, jnp.einsum("ebch,eho->ebco", y, down))
        return y * gates.max(-1, keepdims=True).astype(x.dtype)


class Switch(nn.Module):
    vocabulary: int
    layers: int
    width: int
    experts: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        dtype = half_precision()
        dense = functools.partial(nn.Dense, use_bias=False, dtype=dtype)
        norm = functools.partial(nn.RMSNorm, dtype=dtype)
        flash: Any = "cudnn" if jax.default_backend() == "gpu" else None
        time = tokens.shape[1]
        x = nn.Embed(self.vocabulary, self.width, name="tokens")(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), (time, self.width))
        x = x.astype(dtype)
        for _ in range(self.layers):
            y = norm()(x)
            q, k, v = (dense(self.width)(y).reshape(len(x), time, 4, -1) for _ in "qkv")
            y = jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation=flash
            )
            x += dense(self.width)(y.reshape(x.shape))
            x += Experts(self.experts)(norm()(x))
        return dense(self.vocabulary, name="head")(norm()(x)).astype(jnp.float32)


def load(size: str, paths: Paths) -> Job:
    text = _data.corpus(size, paths)
    model, context, batch, steps = Switch(text.vocabulary, 4, 256, 8), 256, 64, 500
    if size == "small":
        model, context, batch, steps = Switch(text.vocabulary, 2, 48, 4), 32, 16, 300
    return _recipes.language(
        *(model, text, context, batch),
        steps=steps,
        rate=2e-3,
        weight_decay=0.1,
        clip=1.0,
        stacks=("up", "down"),
    )
