"""A Conformer, naming the phone in each frame of synthetic speech.

Words of four phones follow Zipf's law. Each phone has three formants, which glide into
its neighbours'. Speakers differ in their vocal tract and pitch, and there is noise.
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

PHONES, BANDS, STRIDE = 40, 40, 2


class Block(nn.Module):
    """Attention and a depthwise convolution between two MLPs (Gulati et al., 2020)."""

    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, dtype = x.shape[-1], half_precision()
        dense = functools.partial(nn.Dense, dtype=dtype)
        norm = functools.partial(nn.LayerNorm, dtype=dtype)

        def mlp(x: Array) -> Array:
            return dense(width)(nn.silu(dense(4 * width)(norm()(x))))

        x += mlp(x) / 2
        y = norm()(x)
        q, k, v = (dense(width)(y).reshape(*x.shape[:2], self.heads, -1) for _ in "qkv")
        x += dense(width)(jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
        y = nn.glu(dense(2 * width)(norm()(x)))
        conv = nn.Conv(width, 15, feature_group_count=width, dtype=dtype, name="depth")
        x += dense(width)(nn.silu(norm()(conv(y))))
        return norm()(x + mlp(x) / 2)


class Conformer(nn.Module):
    layers: int
    width: int
    heads: int

    @nn.compact
    def __call__(self, spectra: Array) -> Array:
        dtype = half_precision()
        x = nn.gelu(nn.Conv(self.width, 3, dtype=dtype, name="stem")(spectra))
        x = nn.gelu(nn.Conv(self.width, 3, STRIDE, dtype=dtype)(x))
        for _ in range(self.layers):
            x = Block(self.heads)(x)
        return nn.Dense(PHONES, dtype=dtype, name="head")(x).astype(jnp.float32)


def utterance(language: Any, frames: int, key: Array) -> tuple[Array, Array]:
    """Returns a log-mel spectrogram, and the phone in every second frame."""
    lexicon, formants = language
    word_key, duration_key, speaker_key, noise_key = jax.random.split(key, 4)
    words = len(lexicon) ** jax.random.uniform(word_key, (-(-frames // 12),))
    spoken = lexicon[words.astype(jnp.int32) - 1].ravel()
    ends = jax.random.randint(duration_key, spoken.shape, 3, 9).cumsum()
    times = np.arange(frames)
    phones = spoken[jnp.sum(times[:, None] >= ends[None], 1)]

    tract, pitch, loudness = jax.random.uniform(speaker_key, (3,))
    glide = jax.nn.softmax(-((times[:, None] - times) ** 2) / 3)
    peaks = (0.85 + 0.3 * tract) * glide @ formants[phones]
    hertz = 700 * (np.geomspace(1.15, 6.7, BANDS) - 1)
    envelope = jnp.sum(1 / (1 + (8 * jnp.log(hertz / peaks[..., None])) ** 2), 1)
    harmonics = 1 + 0.7 * jnp.cos(2 * np.pi * hertz / (90 + 160 * pitch))
    noise = jax.random.exponential(noise_key, (frames, BANDS))
    power = (0.5 + 2 * loudness) * envelope**2 * harmonics[None] + 0.3 * noise
    return jnp.log(power + 1e-3), phones[::STRIDE]


def load(size: str, paths: Paths) -> Job:
    model, words, frames, batch, steps = Conformer(4, 144, 4), 4096, 256, 64, 600
    if size == "small":
        model, words, frames, batch, steps = Conformer(1, 32, 2), 128, 48, 16, 300
    rng = np.random.default_rng(0)
    lexicon = rng.integers(PHONES, size=(words, 4), dtype=np.int32)
    formants = rng.uniform((250, 900, 2300), (850, 2300, 3400), (PHONES, 3))

    def utterances(language: Any, key: Array) -> tuple[Array, Array]:
        one = functools.partial(utterance, language, frames)
        return jax.vmap(one)(jax.random.split(key, batch))

    return _recipes.of_model(
        model,
        _recipes.cross_entropy,
        metric="loss on new utterances",
        source=f"synthetic speech with {words:,} words",
        data=(lexicon, formants.astype(np.float32)),
        sample=lambda data, key, step: utterances(data, key),
        held_out=lambda data, rows: utterances(data, jax.random.key(rows[0])),
        count=32 * batch,
        steps=steps,
        rate=2e-3 if size == "full" else 16e-3,
        weight_decay=0.01,
        clip=1.0,
        edges=("stem", "depth", "head"),
    )
