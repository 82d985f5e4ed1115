"""Classifies MNIST with a convolutional net.

python -m examples.mnist
python -m examples.mnist --download --config.model=resnet --config.batch_size=512
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import kfac_lite
from examples import cli, mnist_data, runs
from kfac_lite import accumulators, baselines, losses


class ConvNet(nn.Module):
    """Strided convolutions and a dense head."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = images[..., None] / 255
        for width in (16, 32, 32):
            x = nn.relu(nn.Conv(width, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class ResNet(nn.Module):
    """Three stages, each of a convolution and a residual block."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def conv_norm(x: Array, width: int, stride: int = 1) -> Array:
            x = nn.Conv(width, (3, 3), strides=stride, use_bias=False)(x)
            return nn.GroupNorm(num_groups=4)(x)

        x = images[..., None] / 255
        for width, stride in [(32, 1), (64, 2), (128, 2)]:
            x = nn.relu(conv_norm(x, width, stride))
            x = nn.relu(x + conv_norm(nn.relu(conv_norm(x, width)), width))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


MODELS = {"convnet": ConvNet(), "resnet": ResNet()}
PLOTTED = "loss", "test_error_percent"


def cross_entropy(model: Any, params: Any, batch: Any) -> Array:
    images, labels = batch
    logits = model.apply({"params": params}, images)
    # K-FAC: the loss comes from kfac_lite.losses instead of optax.
    return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit(static_argnames="model")
def evaluate(model: Any, params: Any, test: Any) -> dict[str, Array]:
    def scores(batch: Any) -> dict[str, Array]:
        wrong = model.apply({"params": params}, batch[0]).argmax(-1) != batch[1]
        loss = cross_entropy(model, params, batch)
        return {"test_loss": loss, "test_error_percent": 100 * wrong.mean()}

    return accumulators.mean_over_chunks(scores, test, chunk_size=500)


def train(run: runs.Run) -> None:
    config, data, model = run.config, run.data, MODELS[run.config.model]
    init_key, batch_key = jax.random.split(jax.random.key(config.seed))
    loss_fn = functools.partial(cross_entropy, model)

    def sample(split: Any, number: Any) -> Any:
        key = jax.random.fold_in(batch_key, number)
        rows = jax.random.randint(key, (config.batch_size,), 0, len(split[1]))
        return jax.tree.map(lambda x: x[rows], split)

    peak = config.learning_rate[run.optimizer]
    rate = baselines.warmup_cosine(peak, run.length, floor=0.01)
    if run.optimizer == "kfac":
        # K-FAC: it takes the loss, and a batch to trace it with.
        tx = kfac_lite.kfac(rate, loss_fn, jax.eval_shape(sample, data["train"], 0))
    else:
        tx = getattr(baselines, run.optimizer)(rate)

    def init() -> runs.State:
        params = model.init(init_key, jnp.zeros((1, 28, 28)))["params"]
        return runs.State(jnp.int32(0), params, tx.init(params))

    def train_step(state: runs.State, split: Any) -> tuple[runs.State, runs.Trace]:
        number, params, opt_state, _ = state
        batch = run.split(sample(split, number))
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
            run.log(state, evaluate(model, state.params, data["test"]))


def define_flags() -> None:
    rates = {"kfac": 1e-2, "adam": 5e-3, "sgd": 5e-2}
    config = cli.config(model="convnet", batch_size=128, learning_rate=rates)
    cli.define_flags(config, steps=600)
    mnist_data.define_flags()


def main() -> dict[str, runs.Run]:
    cli.start(model=MODELS)
    return runs.compare("mnist", train, mnist_data.from_flags(), PLOTTED)


if __name__ == "__main__":
    cli.run(define_flags, main)
