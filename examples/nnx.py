"""Classifies MNIST with a Flax NNX model, where the installed `flax.nnx` imports.

python -m examples.nnx
"""

import sys
from typing import Any

import flax
import jax
import jax.numpy as jnp

import kfac_lite
from examples import cli, mnist_data, runs
from kfac_lite import baselines, losses

try:
    from flax import nnx
except (ImportError, AttributeError):
    sys.exit(
        f"Error: flax.nnx does not import with Flax {flax.__version__} and JAX "
        f"{jax.__version__}. Upgrade Flax, or run: pip install 'jax<0.12'. "
        "The other examples use Linen and need neither."
    )


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(784, 128, rngs=rngs)
        self.norm = nnx.LayerNorm(128, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.hidden(images.reshape(-1, 784) / 255)
        return self.head(nnx.relu(self.norm(x)))


def loss_fn(model: MLP, batch: Any) -> jax.Array:
    logits = model(batch[0])
    # K-FAC: the loss comes from kfac_lite.losses instead of optax.
    return losses.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


@jax.jit
def evaluate(model: MLP, test: Any) -> dict[str, jax.Array]:
    return {"test_error_percent": 100 * jnp.mean(model(test[0]).argmax(-1) != test[1])}


def train(run: runs.Run) -> None:
    config, data = run.config, run.data
    init_key, batch_key = jax.random.split(jax.random.key(config.seed))
    shapes = nnx.eval_shape(lambda: MLP(nnx.Rngs(0)))

    def sample(split: Any, number: Any) -> Any:
        key = jax.random.fold_in(batch_key, number)
        rows = jax.random.randint(key, (config.batch_size,), 0, len(split[1]))
        return jax.tree.map(lambda x: x[rows], split)

    peak = config.learning_rate[run.optimizer]
    rate = baselines.warmup_cosine(peak, run.length, floor=0.01)
    if run.optimizer == "kfac":
        # K-FAC: it takes the loss, and a batch and a model to trace it with.
        # This model overfits less with heavier damping than the default.
        example = jax.eval_shape(sample, data["train"], 0)
        tx = kfac_lite.kfac(rate, loss_fn, example, damping=3.0, example_params=shapes)
    else:
        tx = getattr(baselines, run.optimizer)(rate)

    def init() -> runs.State:
        params = nnx.to_pure_dict(nnx.state(MLP(nnx.Rngs(init_key))))
        return runs.State(jnp.int32(0), params, tx.init(params))

    def train_step(state: runs.State, split: Any) -> tuple[runs.State, runs.Trace]:
        # A checkpoint holds plain arrays, from which NNX's objects are made again.
        model = nnx.merge(nnx.graphdef(shapes), state.params)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.opt_state = shaped_like(optimizer.opt_state, state.opt_state)

        batch = run.split(sample(split, state.batches))
        loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
        # K-FAC: it needs the batch and the model, which Adam and SGD ignore.
        updates = optimizer.update(model, grads, batch=batch, full_params=model)

        params, grads, updates = map(
            nnx.to_pure_dict, (nnx.state(model), grads, updates)
        )
        opt_state = shaped_like(state.opt_state, optimizer.opt_state)
        trace = runs.Trace({"loss": loss}, grads, updates)
        return runs.State(state.batches + 1, params, opt_state), trace

    state = run.start(init)
    step = run.compile(train_step, state, data["train"])
    for _ in run.steps():
        state, trace = step(state, data["train"])
        run.add(trace)
        if run.is_due:
            model = nnx.merge(nnx.graphdef(shapes), state.params)
            run.log(state, evaluate(model, data["test"]))


def shaped_like(like: Any, tree: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def define_flags() -> None:
    rates = {"kfac": 3e-2, "adam": 1e-2, "sgd": 5e-2}
    cli.define_flags(cli.config(batch_size=128, learning_rate=rates), steps=300)
    mnist_data.define_flags()


def main() -> dict[str, runs.Run]:
    cli.start()
    plotted = "loss", "test_error_percent"
    return runs.compare("nnx", train, mnist_data.from_flags(), plotted)


if __name__ == "__main__":
    cli.run(define_flags, main)
