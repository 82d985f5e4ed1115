"""Classifies Fashion-MNIST, with crops, flips and label smoothing."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array

from benchmarks.jobs import _data
from benchmarks.jobs.job import Job, Paths, apply, initialiser, mean_in_chunks

# Maps the parameters and a batch of images to logits.
Predict = Callable[[Any, Array], Array]


def job(
    model: nn.Module,
    predict: Predict,
    for_testing: Callable[[Any, Array], Predict],
    batch: int,
    size: str,
    paths: Paths,
    **fields: Any,
) -> Job:
    """`for_testing(params, training images)` gives the function to score."""
    data, source = _data.fashion(size, paths)

    def sample(data: Any, key: Array, step: Array) -> Any:
        rows_key, augment_key = jax.random.split(key)
        images, labels = _data.draw(data["train"], rows_key, batch)
        return _inputs(_data.augment(images, augment_key)), labels

    def entropies(losses: Any, logits: Array, labels: Array) -> Array:
        smoothed = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return losses.softmax_cross_entropy(logits, smoothed)

    def loss(losses: Any, params: Any, batch: Any) -> Array:
        return entropies(losses, predict(params, batch[0]), batch[1]).mean()

    def score(params: Any, data: Any) -> Array:
        test = for_testing(params, _inputs(data["train"][0][: max(batch, 512)]))

        def each(rows: Array) -> Array:
            images, labels = _data.take(data["test"], rows)
            return entropies(optax.losses, test(params, _inputs(images)), labels)

        return mean_in_chunks(each, len(data["test"][1]), batch)

    return Job(
        metric="smoothed test loss",
        source=source,
        data=data,
        init=initialiser(model, np.zeros((1, 28, 28, 1), np.float32)),
        sample=sample,
        loss=loss,
        score=score,
        clip=1.0,
        **fields,
    )


def stateless_job(
    model: nn.Module, batch: int, size: str, paths: Paths, **fields: Any
) -> Job:
    """The job for a model that is tested just as it is trained."""
    predict = functools.partial(apply, model)
    return job(model, predict, lambda *_: predict, batch, size, paths, **fields)


def _inputs(images: Array) -> Array:
    return (_data.pixels(images)[..., None] - 0.29) / 0.35
