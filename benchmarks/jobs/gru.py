"""A character-level recurrent network, at a small batch."""

import flax.linen as nn
from jax import Array

from benchmarks.jobs import _language
from benchmarks.jobs.job import Job, Paths
from examples import _text_data


class Recurrent(nn.Module):
    alphabet: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.alphabet, 32, name="tokens")(tokens)
        return nn.Dense(self.alphabet, name="head")(nn.RNN(nn.GRUCell(64))(x))


def load(size: str, paths: Paths) -> Job:
    text = _text_data.load(paths.text)
    return _language.job(
        *(Recurrent(len(text.alphabet)), text.train, text.validation, 24, 8),
        source=f"{len(text.train) + len(text.validation):,} characters",
        steps=500,
        rate=8e-3,
        clip=1.0,
    )
