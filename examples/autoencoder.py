"""Trains a deep autoencoder on MNIST, a problem on which first-order methods crawl.

python -m examples.autoencoder --optimizer=kfac,adam
python -m examples.autoencoder --download --config.widths=1000,500,250,30
"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import kfac_lite
from examples import cli, mnist_data, reports, runs
from kfac_lite import accumulators, baselines, losses


class Autoencoder(nn.Module):
    """The deep autoencoder of Hinton and Salakhutdinov (2006), with tanh units.

    Maps `(batch, 784)` pixels to logits. `widths` are the encoder's; the last is the
    linear code layer, and the decoder mirrors the rest.
    """

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        *hidden, code = self.widths
        for width in hidden:
            x = nn.tanh(nn.Dense(width)(x))
        x = nn.Dense(code)(x)
        for width in reversed(hidden):
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(784)(x)


@jax.jit(static_argnames="model")
def reconstruct(model: Any, params: Any, images: Any) -> Array:
    return jax.nn.sigmoid(model.apply({"params": params}, images / 255))


@jax.jit(static_argnames="model")
def evaluate(model: Any, params: Any, data: Any) -> dict[str, Array]:
    def error(images: Array) -> Array:
        difference = reconstruct(model, params, images) - images / 255
        return jnp.square(difference).sum(-1).mean()

    return {
        f"{split}_error": accumulators.mean_over_chunks(error, images, 1000)
        for split, images in data.items()
    }


def train(run: runs.Run) -> None:
    config, data, model = run.config, run.data, Autoencoder(run.config.widths)
    init_key, batch_key = jax.random.split(jax.random.key(config.seed))

    def loss_fn(params: Any, images: Array) -> Array:
        logits: Any = model.apply({"params": params}, images / 255)
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        return losses.sigmoid_binary_cross_entropy(logits, images / 255).sum(-1).mean()

    def sample(images: Array, number: Any) -> Array:
        key = jax.random.fold_in(batch_key, number)
        return images[jax.random.randint(key, (config.batch_size,), 0, len(images))]

    peak = config.learning_rate[run.optimizer]
    rate = baselines.warmup_cosine(peak, run.length, floor=0.01)
    if run.optimizer == "kfac":
        # K-FAC: it takes the loss, and a batch to trace it with.
        tx = kfac_lite.kfac(rate, loss_fn, jax.eval_shape(sample, data["train"], 0))
    else:
        tx = getattr(baselines, run.optimizer)(rate)

    def init() -> runs.State:
        params = model.init(init_key, jnp.zeros((1, 784)))["params"]
        return runs.State(jnp.int32(0), params, tx.init(params))

    def train_step(state: runs.State, images: Array) -> tuple[runs.State, runs.Trace]:
        number, params, opt_state, _ = state
        batch = run.split(sample(images, number))
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        # K-FAC: it measures the curvature on `batch=`, which the others ignore.
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch)
        params = optax.apply_updates(params, updates)
        trace = runs.Trace({"loss": loss}, grads, updates)
        return runs.State(number + 1, params, opt_state), trace

    state = run.start(init)
    step = run.compile(train_step, state, data["train"])
    for _ in run.steps():
        state, trace = step(state, data["train"])
        run.add(trace)
        if run.is_due:
            run.log(state, evaluate(model, state.params, data))


def define_flags() -> None:
    rates = {"kfac": 2e-2, "adam": 3e-3, "sgd": 3e-3}
    config = cli.config(widths=(256, 128, 64, 30), batch_size=256, learning_rate=rates)
    cli.define_flags(config, steps=600)
    mnist_data.define_flags()


def main() -> dict[str, runs.Run]:
    model = Autoencoder(cli.start().widths)
    data = {k: x.reshape(-1, 784) for k, (x, _) in mnist_data.from_flags().items()}

    def draw(finished: dict[str, runs.Run], folder: Path | None) -> None:
        if folder is None:
            return
        images = data["test"][:12]
        rows = {"test data": images / 255}
        rows |= {k: reconstruct(model, x.params, images) for k, x in finished.items()}
        size = 10, 0.85 * len(rows)
        with reports.drawing(folder / "reconstructions.png", size) as figure:
            for panel, (name, row) in zip(figure.subplots(len(rows)), rows.items()):
                strip = np.concatenate(np.reshape(row, (-1, 28, 28)), axis=1)
                panel.imshow(strip, cmap="gray_r", vmin=0, vmax=1)
                panel.set(ylabel=name, xticks=[], yticks=[])

    return runs.compare("autoencoder", train, data, ("loss", "train_error"), draw)


if __name__ == "__main__":
    cli.run(define_flags, main)
