"""Predicts the next token."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.jobs.job import Job, apply, initialiser, mean_in_chunks
from examples._errors import UserError


def check_length(train: np.ndarray, validation: np.ndarray, context: int) -> None:
    if min(len(train), len(validation)) <= context:
        raise UserError(
            f"The text is too short: {len(validation)} tokens are held out, and one "
            f"example takes {context + 1}. Give a longer one."
        )


def windows(tokens: Array, starts: Array, context: int) -> tuple[Array, Array]:
    """Returns the `context` tokens from each start, and the token after each."""
    found = tokens[starts[:, None] + jnp.arange(context + 1)].astype(jnp.int32)
    return found[:, :-1], found[:, 1:]


def job(
    model: nn.Module,
    train: np.ndarray,
    validation: np.ndarray,
    context: int,
    batch: int,
    starts: Callable[[Array, Array], Array] | None = None,
    **fields: Any,
) -> Job:
    """`starts(key, step)` says where a batch's windows begin. By default, anywhere."""
    check_length(train, validation, context)

    def sample(data: Any, key: Array, step: Array) -> tuple[Array, Array]:
        if starts:
            return windows(data["train"], starts(key, step), context)
        anywhere = jax.random.randint(key, (batch,), 0, len(train) - context)
        return windows(data["train"], anywhere, context)

    def entropies(losses: Any, params: Any, batch: Any) -> Array:
        logits = apply(model, params, batch[0])
        return losses.softmax_cross_entropy_with_integer_labels(logits, batch[1])

    def score(params: Any, data: Any) -> Array:
        def each(rows: Array) -> Array:
            held_out = windows(data["validation"], rows * context, context)
            return entropies(optax.losses, params, held_out).mean(1)

        return mean_in_chunks(each, (len(validation) - 1) // context, batch)

    return Job(
        metric="validation loss",
        data={"train": train, "validation": validation},
        init=initialiser(model, np.zeros((1, context), np.int32)),
        sample=sample,
        loss=lambda *arguments: entropies(*arguments).mean(),
        score=score,
        edges=("tokens", "positions", "head"),
        **fields,
    )
