"""Six small models of other kinds, at batches of 8 to 64. Only their data has sizes."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job, Paths

_CLASSIFIER: dict[str, Any] = {"steps": 600, "rate": 4e-3, "weight_decay": 0.01}


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(128)(x[:, ::2, ::2].reshape(len(x), -1)))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(128)(x)))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(16, (3, 3), 2, name="stem")(x))
        x = nn.relu(nn.Conv(16, (3, 3), 2)(x))
        x = nn.relu(nn.Conv(16, (3, 3), 2)(x))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


class Mixer(nn.Module):
    """The MLP-Mixer of Tolstikhin et al. (2021)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def mix(x: Array) -> Array:
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(64)(x)))

        x = nn.Conv(32, (7, 7), 7, name="stem")(x).reshape(len(x), 16, 32)
        for _ in range(2):
            x += mix(nn.LayerNorm()(x).mT).mT
            x += mix(nn.LayerNorm()(x))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


class Recurrent(nn.Module):
    alphabet: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.alphabet, 32, name="tokens")(tokens)
        return nn.Dense(self.alphabet, name="head")(nn.RNN(nn.GRUCell(64))(x))


class Ngram(nn.Module):
    """Predicts a character from those before it, as in Bengio et al. (2003)."""

    alphabet: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.alphabet, 16, name="tokens")(tokens).reshape(len(tokens), -1)
        x = nn.tanh(nn.Dense(128)(x))
        return nn.Dense(self.alphabet, name="head")(x)


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(3):
            x = nn.gelu(nn.Dense(64)(x))
        return nn.Dense(1, name="head")(x)[:, 0]


def mlp(size: str, paths: Paths) -> Job:
    return _recipes.classification(MLP(), 32, size, paths, **_CLASSIFIER)


def convnet(size: str, paths: Paths) -> Job:
    return _recipes.classification(ConvNet(), 16, size, paths, **_CLASSIFIER)


def mixer(size: str, paths: Paths) -> Job:
    return _recipes.classification(Mixer(), 16, size, paths, **_CLASSIFIER)


def gru(size: str, paths: Paths) -> Job:
    text = _data.characters(paths.text)
    model = Recurrent(text.vocabulary)
    return _recipes.language(model, text, 24, 8, steps=500, rate=8e-3, clip=1.0)


def ngram(size: str, paths: Paths) -> Job:
    text, context = _data.characters(paths.text), 6
    text.check_length(context)

    def windows(tokens: Array, starts: Array) -> tuple[Array, Array]:
        inputs, following = _data.windows(tokens, starts, context)
        return inputs, following[:, -1]

    def sample(data: Any, key: Array, step: Array) -> Any:
        starts = jax.random.randint(key, (64,), 0, len(text.train) - context)
        return windows(data[0], starts)

    return _recipes.of_model(
        Ngram(text.vocabulary),
        _recipes.cross_entropy,
        metric="validation loss",
        source=text.source,
        data=text[:2],
        sample=sample,
        held_out=lambda data, rows: windows(data[1], rows),
        count=len(text.validation) - context,
        steps=800,
        rate=8e-3,
        edges=("tokens", "head"),
    )


def regression(size: str, paths: Paths) -> Job:
    """Fits noisy values of Friedman's (1991) function, scaled to a deviation of 1."""

    def friedman(x: Array) -> Array:
        a, b, c, d, e = (x.T[:5] + 1) / 2
        y = 10 * jnp.sin(jnp.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        return (y - 14) / 5

    def sample(data: Any, key: Array, step: Array) -> tuple[Array, Array]:
        input_key, noise_key = jax.random.split(key)
        x = jax.random.uniform(input_key, (32, 10), minval=-1)
        return x, friedman(x) + 0.1 * jax.random.normal(noise_key, (32,))

    return _recipes.of_model(
        Regressor(),
        _recipes.squared_error,
        metric="root mean squared error without the noise",
        source="generated data",
        data=np.random.default_rng(0).uniform(-1, 1, (4096, 10)).astype("f"),
        sample=sample,
        held_out=lambda x, rows: (x[rows], friedman(x[rows])),
        count=4096,
        finish=jnp.sqrt,
        steps=600,
        rate=4e-3,
        edges=("head",),
    )
