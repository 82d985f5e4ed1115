"""Classifies MNIST with a convolutional net.

python -m examples.mnist
python -m examples.mnist --download --config.model=resnet --config.batch_size=512
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

import kfac_lite
from examples import _cli, _experiment, _mnist_data, _mnist_flags, _models
from examples._trainer import BASELINES, Task, sample_rows
from kfac_lite import accumulators, losses

MODELS = {"convnet": _models.ConvNet, "resnet": _models.ResNet}


def get_config() -> ConfigDict:
    return _cli.config(
        model="convnet",
        batch_size=128,
        learning_rate={"kfac": 1e-2, "adam": 5e-3, "sgd": 5e-2},
    )


def predict(config: ConfigDict, params: Any, images: jax.Array) -> Any:
    """The logits for uint8 images of shape `(batch, 28, 28)`."""
    return MODELS[config.model]().apply({"params": params}, images[..., None] / 255)


def make_task(config: ConfigDict, mnist: _mnist_data.Mnist) -> Task:
    _cli.check_choice("--config.model", config.model, list(MODELS))

    def init(key: jax.Array) -> Any:
        images = mnist.train_images[:1, ..., None] / 255
        return MODELS[config.model]().init(key, images)["params"]

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        images, labels = batch
        logits = predict(config, params, images)
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def optimizer(name: str, rate: optax.Schedule, example_batch: Any) -> Any:
        if name == "kfac":
            # K-FAC: it takes the loss, and a batch to trace it with.
            return kfac_lite.kfac(rate, loss_fn, example_batch)
        return BASELINES[name](rate)

    def evaluate(params: Any, data: Any) -> dict[str, jax.Array]:
        def scores(batch: Any) -> dict[str, jax.Array]:
            images, labels = batch
            wrong = predict(config, params, images).argmax(-1) != labels
            return {
                "test_loss": loss_fn(params, batch),
                "test_error_percent": 100 * wrong.mean(),
            }

        return accumulators.mean_over_chunks(scores, data["test"], chunk_size=500)

    return Task(
        name="mnist",
        data=mnist.splits(),
        init=init,
        sample=sample_rows,
        loss_fn=loss_fn,
        optimizer=optimizer,
        evaluate=evaluate,
        score="test_error_percent",
    )


def main(argv: Sequence[str]) -> _experiment.Results:
    options = _cli.parse(argv, __doc__, _mnist_flags.define(), get_config(), steps=600)
    task = make_task(options.config, _mnist_flags.load(options.flags))
    return _experiment.run(task, options)


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
