"""Classifies MNIST with a Flax NNX model, where the installed `flax.nnx` imports.

python -m examples.nnx
"""

import sys
from collections.abc import Sequence
from typing import Any

import flax
import jax
import optax

import kfac_lite
from examples import _cli, _experiment, _mnist_flags
from examples._trainer import BASELINES, Task, sample_rows
from kfac_lite import losses

try:
    from flax import nnx
except ImportError:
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


# The model's structure. `nnx.merge` joins it with parameters to give a model.
GRAPH = nnx.graphdef(nnx.eval_shape(lambda: MLP(nnx.Rngs(0))))


def loss_fn(params: Any, batch: Any) -> jax.Array:
    images, labels = batch
    logits = nnx.merge(GRAPH, params)(images)
    # K-FAC: the loss comes from kfac_lite.losses instead of optax.
    return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def optimizer(name: str, rate: optax.Schedule, example_batch: Any) -> Any:
    if name == "kfac":
        # K-FAC: it takes the loss, and a batch to trace it with.
        # This model overfits less with heavier damping than the default.
        return kfac_lite.kfac(rate, loss_fn, example_batch, damping=3.0)
    return BASELINES[name](rate)


def evaluate(params: Any, data: Any) -> dict[str, jax.Array]:
    images, labels = data["test"]
    wrong = nnx.merge(GRAPH, params)(images).argmax(-1) != labels
    return {"test_error_percent": 100 * wrong.mean()}


def main(argv: Sequence[str]) -> _experiment.Results:
    rates = {"kfac": 3e-2, "adam": 1e-2, "sgd": 5e-2}
    config = _cli.config(batch_size=128, learning_rate=rates)
    options = _cli.parse(argv, __doc__, _mnist_flags.define(), config, steps=300)
    task = Task(
        name="nnx",
        data=_mnist_flags.load(options.flags).splits(),
        init=lambda key: nnx.to_pure_dict(nnx.state(MLP(nnx.Rngs(key)))),
        sample=sample_rows,
        loss_fn=loss_fn,
        optimizer=optimizer,
        evaluate=evaluate,
        score="test_error_percent",
    )
    return _experiment.run(task, options)


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
