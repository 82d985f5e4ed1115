"""Predicts a character from the six before it, as in Bengio et al. (2003)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.jobs import _language
from benchmarks.jobs.job import Job, Paths, apply, initialiser
from examples import _text_data

CONTEXT, BATCH = 6, 64


class Ngram(nn.Module):
    alphabet: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.alphabet, 16, name="tokens")(tokens).reshape(len(tokens), -1)
        x = nn.tanh(nn.Dense(128)(x))
        return nn.Dense(self.alphabet, name="head")(x)


def load(size: str, paths: Paths) -> Job:
    text = _text_data.load(paths.text)
    _language.check_length(text.train, text.validation, CONTEXT)
    model = Ngram(len(text.alphabet))

    def windows(tokens: Array, starts: Array) -> tuple[Array, Array]:
        inputs, following = _language.windows(tokens, starts, CONTEXT)
        return inputs, following[:, -1]

    def sample(data: Any, key: Array, step: Array) -> Any:
        starts = jax.random.randint(key, (BATCH,), 0, len(text.train) - CONTEXT)
        return windows(data["train"], starts)

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        logits = apply(model, params, batch[0])
        return losses.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def score(params: Any, data: Any) -> Array:
        starts = jnp.arange(len(text.validation) - CONTEXT)
        return loss(optax.losses, params, windows(data["validation"], starts))

    return Job(
        metric="validation loss",
        source=f"{len(text.train) + len(text.validation):,} characters",
        data={"train": text.train, "validation": text.validation},
        init=initialiser(model, np.zeros((1, CONTEXT), np.int32)),
        sample=sample,
        loss=loss,
        score=score,
        steps=800,
        rate=8e-3,
        edges=("tokens", "head"),
    )
