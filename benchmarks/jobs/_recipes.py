"""Makes a job of a Linen model. A batch holds the model's inputs, then its targets."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.jobs import _data
from benchmarks.jobs.job import Job, Paths, apply, initialiser, mean_in_chunks

# Maps a module of losses, a model's outputs and the targets to each example's losses.
Losses = Callable[[Any, Any, Any], Array]


def cross_entropy(losses: Any, logits: Array, labels: Array) -> Array:
    return losses.softmax_cross_entropy_with_integer_labels(logits, labels)


def squared_error(losses: Any, predictions: Array, targets: Array) -> Array:
    return losses.squared_error(predictions, targets)


def of_model(
    model: nn.Module,
    losses_of: Losses,
    *,
    held_out: Callable[[Any, Array], Any],
    count: int,
    predict: Callable[..., Any] = apply,
    errors_of: Losses | None = None,
    finish: Callable[[Array], Array] = jnp.asarray,
    for_testing: Callable[[Any, Any], Any] | None = None,
    **fields: Any,
) -> Job:
    """Trains on the mean of `losses_of`. The other `fields` are those of a `Job`.

    Args:
        held_out: Maps the data and some of `count` row numbers to a batch to score.
        predict: Maps the model, its parameters and its inputs to its outputs.
        errors_of: What the score is the mean of, if not of the losses.
        finish: Maps that mean to the score.
        for_testing: Maps the parameters and the data to the function to score, if that
            is not the model as it is trained.
    """
    example = jax.eval_shape(fields["sample"], fields["data"], jax.random.key(0), 0)

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        return losses_of(losses, predict(model, params, *batch[:-1]), batch[-1]).mean()

    def score(params: Any, data: Any) -> Array:
        trained = functools.partial(predict, model, params)
        tested = for_testing(params, data) if for_testing else trained

        def each(rows: Array) -> Array:
            *inputs, targets = held_out(data, rows)
            errors = (errors_of or losses_of)(optax.losses, tested(*inputs), targets)
            return errors.reshape(len(rows), -1).mean(1)

        return finish(mean_in_chunks(each, count, len(example[0])))

    return Job(init=initialiser(model, *example[:-1]), loss=loss, score=score, **fields)


def on_rows(
    model: nn.Module,
    losses_of: Losses,
    data: dict[str, Any],
    batch: int,
    *,
    convert: Callable[[Any], Any] = tuple,
    noised: Callable[[Any, Array], Any] | None = None,
    **fields: Any,
) -> Job:
    """Draws rows of `data["train"]`, and scores those of "test" if there are any.

    `convert(rows)` makes a batch of them, or `noised(rows, key)` if that takes chance.
    """
    test = "test" if "test" in data else "train"

    def sample(data: Any, key: Array, step: Array) -> Any:
        if noised is None:
            return convert(_data.draw(data["train"], key, batch))
        rows_key, noise_key = jax.random.split(key)
        return noised(_data.draw(data["train"], rows_key, batch), noise_key)

    def held_out(data: Any, rows: Array) -> Any:
        found = _data.take(data[test], rows)
        return noised(found, jax.random.key(rows[0])) if noised else convert(found)

    fields |= {"data": data, "count": len(jax.tree.leaves(data[test])[0])}
    return of_model(model, losses_of, sample=sample, held_out=held_out, **fields)


def classification(
    model: nn.Module, batch: int, size: str, paths: Paths, **fields: Any
) -> Job:
    """Classifies Fashion-MNIST, with crops, flips and label smoothing."""
    data, source = _data.fashion(size, paths)

    def sample(data: Any, key: Array, step: Array) -> Any:
        rows_key, augment_key = jax.random.split(key)
        images, labels = _data.draw(data["train"], rows_key, batch)
        return _data.standardised(_data.augment(images, augment_key)), labels

    def held_out(data: Any, rows: Array) -> Any:
        return _data.standardised(data["test"][0][rows]), data["test"][1][rows]

    def entropies(losses: Any, logits: Array, labels: Array) -> Array:
        smoothed = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return losses.softmax_cross_entropy(logits, smoothed)

    return of_model(
        model,
        entropies,
        metric="smoothed test loss",
        source=source,
        data=data,
        sample=sample,
        held_out=held_out,
        count=len(data["test"][1]),
        clip=1.0,
        edges=("stem", "positions", "head"),
        **fields,
    )


def language(
    model: nn.Module,
    text: _data.Text,
    context: int,
    batch: int,
    starts: Callable[[Array], Array] | None = None,
    **fields: Any,
) -> Job:
    """Predicts each next token. Windows begin at `starts(step)`, or else anywhere."""
    text.check_length(context)

    def sample(data: Any, key: Array, step: Array) -> tuple[Array, Array]:
        anywhere = jax.random.randint(key, (batch,), 0, len(text.train) - context)
        return _data.windows(data[0], starts(step) if starts else anywhere, context)

    return of_model(
        model,
        cross_entropy,
        metric="validation loss",
        source=text.source,
        data=text[:2],
        sample=sample,
        held_out=lambda data, rows: _data.windows(data[1], rows * context, context),
        count=(len(text.validation) - 1) // context,
        edges=("tokens", "positions", "head"),
        **fields,
    )
