"""Ordinary Linen models: nothing in them knows about K-FAC."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Autoencoder(nn.Module):
    """The deep autoencoder of Hinton and Salakhutdinov (2006), with tanh units.

    Maps `(batch, pixels)` to logits of the same shape. `widths` are the encoder's; the
    last is the linear code layer, and the decoder mirrors the rest.
    """

    widths: Sequence[int] = (1000, 500, 250, 30)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        pixels = x.shape[-1]
        *hidden, code = self.widths
        for width in hidden:
            x = nn.tanh(nn.Dense(width)(x))
        x = nn.Dense(code)(x)
        for width in reversed(hidden):
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(pixels)(x)


class ConvNet(nn.Module):
    """Strided convolutions and a dense head: `(batch, 28, 28, 1)` to ten logits."""

    widths: Sequence[int] = (16, 32, 32)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.relu(nn.Conv(width, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class ResNet(nn.Module):
    """A convolution and a residual block a stage: `(batch, 28, 28, 1)` to logits."""

    widths: Sequence[int] = (32, 64, 128)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv_norm(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (3, 3), strides=stride, use_bias=False)(x)
            return nn.GroupNorm(num_groups=4)(x)

        for stage, width in enumerate(self.widths):
            x = nn.relu(conv_norm(x, width, stride=2 if stage else 1))
            x = nn.relu(x + conv_norm(nn.relu(conv_norm(x, width)), width))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class Block(nn.Module):
    """Causal self-attention and an MLP, each behind a LayerNorm."""

    heads: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, time, width = x.shape

        def dense(features: int, name: str) -> nn.Dense:
            return nn.Dense(features, dtype=self.dtype, name=name)

        y = nn.LayerNorm(dtype=self.dtype, name="attention_norm")(x)
        q, k, v = (
            dense(width, name)(y).reshape(batch, time, self.heads, -1)
            for name in ("query", "key", "value")
        )
        causal = jnp.tri(time, dtype=bool)
        y = nn.dot_product_attention(q, k, v, mask=causal, force_fp32_for_softmax=True)
        x = x + dense(width, "out")(y.reshape(x.shape))
        y = nn.LayerNorm(dtype=self.dtype, name="mlp_norm")(x)
        return x + dense(width, "down")(nn.gelu(dense(4 * width, "up")(y)))


class GPT(nn.Module):
    """A decoder-only transformer: `(batch, time)` tokens to float32 logits.

    `dtype` is that of the computation; the parameters stay in float32. With `remat`
    each block's activations are recomputed in the backward pass instead of stored.
    """

    vocab_size: int
    context: int
    layers: int = 6
    width: int = 384
    heads: int = 6
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocab_size, self.width, dtype=self.dtype, name="tokens")
        places = nn.Embed(self.context, self.width, dtype=self.dtype, name="positions")
        x = words(tokens) + places(jnp.arange(tokens.shape[1]))
        block = nn.remat(Block) if self.remat else Block
        for layer in range(self.layers):
            x = block(self.heads, self.dtype, name=f"block_{layer}")(x)
        x = nn.LayerNorm(dtype=self.dtype, name="final_norm")(x)
        logits = nn.Dense(self.vocab_size, dtype=self.dtype, name="head")(x)
        return logits.astype(jnp.float32)
