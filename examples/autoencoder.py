"""Trains a deep autoencoder on MNIST, a problem on which first-order methods crawl.

python -m examples.autoencoder --optimizer=kfac,adam
python -m examples.autoencoder --download --config.widths=1000,500,250,30
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

import kfac_lite
from examples import _cli, _experiment, _figures, _mnist_data, _mnist_flags, _models
from examples._trainer import BASELINES, Task, sample_rows
from kfac_lite import accumulators, losses


def get_config() -> ConfigDict:
    return _cli.config(
        widths=(256, 128, 64, 30),
        batch_size=256,
        learning_rate={"kfac": 2e-2, "adam": 3e-3, "sgd": 3e-3},
    )


def make_task(model: _models.Autoencoder, mnist: _mnist_data.Mnist) -> Task:
    def loss_fn(params: Any, images: jax.Array) -> jax.Array:
        pixels = images / 255
        logits: Any = model.apply({"params": params}, pixels)
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        return losses.sigmoid_binary_cross_entropy(logits, pixels).sum(-1).mean()

    def optimizer(name: str, rate: optax.Schedule, example_batch: Any) -> Any:
        if name == "kfac":
            # K-FAC: it takes the loss, and a batch to trace it with.
            return kfac_lite.kfac(rate, loss_fn, example_batch)
        return BASELINES[name](rate)

    def evaluate(params: Any, data: Any) -> dict[str, jax.Array]:
        def error(images: jax.Array) -> jax.Array:
            difference = reconstruct(model, params, images) - images / 255
            return jnp.square(difference).sum(-1).mean()

        return {
            f"{split}_error": accumulators.mean_over_chunks(error, images, 1000)
            for split, images in data.items()
        }

    return Task(
        name="autoencoder",
        data={
            "train": mnist.train_images.reshape(-1, 784),
            "test": mnist.test_images.reshape(-1, 784),
        },
        init=lambda key: model.init(key, jnp.zeros((1, 784)))["params"],
        sample=sample_rows,
        loss_fn=loss_fn,
        optimizer=optimizer,
        evaluate=evaluate,
        score="train_error",
    )


def reconstruct(model: _models.Autoencoder, params: Any, images: Any) -> jax.Array:
    logits: Any = model.apply({"params": params}, images / 255)
    return jax.nn.sigmoid(logits)


def draw(rows: dict[str, Any], path: Path) -> None:
    """Draws each entry's flat images side by side."""
    with _figures.drawing(path, size=(10, 0.85 * len(rows))) as figure:
        for panel, (name, images) in zip(figure.subplots(len(rows)), rows.items()):
            strip = np.concatenate(np.reshape(images, (-1, 28, 28)), axis=1)
            panel.imshow(strip, cmap="gray_r", vmin=0, vmax=1)
            panel.set(ylabel=name, xticks=[], yticks=[])


def main(argv: Sequence[str]) -> _experiment.Results:
    options = _cli.parse(argv, __doc__, _mnist_flags.define(), get_config(), steps=600)
    model = _models.Autoencoder(options.config.widths)
    task = make_task(model, _mnist_flags.load(options.flags))

    def draw_reconstructions(results: _experiment.Results, folder: Path | None) -> None:
        if folder is not None:
            images = task.data["test"][:12]
            rows = {k: reconstruct(model, r.params, images) for k, r in results.items()}
            draw({"test data": images / 255, **rows}, folder / "reconstructions.png")

    return _experiment.run(task, options, draw_reconstructions)


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
