"""The three races: model, data, loss, score and target, each in two sizes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from examples import _mnist_data, _models, _text_data
from examples._errors import UserError

RACES = ("autoencoder", "resnet", "gpt")
SIZES = ("full", "small")

_SHAPES: dict[tuple[str, str], dict[str, Any]] = {
    ("autoencoder", "full"): {"widths": (1000, 500, 250, 30), "batch": 1024},
    ("autoencoder", "small"): {"widths": (256, 128, 64, 30), "batch": 256},
    ("resnet", "full"): {"widths": (32, 64, 128), "batch": 512},
    ("resnet", "small"): {"widths": (8, 16, 32), "batch": 64},
    ("gpt", "full"): {
        "layers": 6,
        "width": 384,
        "heads": 6,
        "context": 256,
        "batch": 64,
    },
    ("gpt", "small"): {
        "layers": 2,
        "width": 96,
        "heads": 3,
        "context": 64,
        "batch": 16,
    },
}
_TARGETS = {
    "full": {"autoencoder": 1.35, "resnet": 0.5, "gpt": 1.6},
    # For resnet and gpt, what Adam reaches on the bundled data in a minute of CPU time.
    "small": {"autoencoder": 6.0, "resnet": 1.3, "gpt": 1.7},
}
_FULL_IMAGES = (60_000, 10_000)
_FULL_CHARACTERS = 1_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Something to train, and how to tell when it is trained.

    Attributes:
        name: The race.
        metric: What `score` measures. Lower is better.
        target: The highest score that finishes the race.
        source: How much data there is, in words.
        data: Arrays on the device. Programs take them as arguments, because an array
            that is closed over becomes a constant, which is slow to compile.
        init: `key -> params`.
        sample: `(data, key) -> batch`, drawn on the device.
        loss_fn: Takes a module such as `optax.losses` or `kfac_lite.losses`, and gives
            `(params, batch) -> scalar`.
        score: `(params, data) -> scalar`, jitted.
    """

    name: str
    metric: str
    target: float
    source: str
    data: Any
    init: Callable[[jax.Array], Any]
    sample: Callable[[Any, jax.Array], Any]
    loss_fn: Callable[[Any], Callable[[Any, Any], jax.Array]]
    score: Callable[[Any, Any], jax.Array]
    _params: dict[int, Any] = dataclasses.field(default_factory=dict, init=False)

    def params(self, seed: int) -> Any:
        """The parameters that every optimizer starts from. Do not donate them."""
        if seed not in self._params:
            self._params[seed] = self.init(jax.random.key(seed))
        return self._params[seed]

    @functools.cached_property
    def param_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def example_batch(self) -> Any:
        batch = jax.eval_shape(lambda d: self.sample(d, jax.random.key(0)), self.data)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch)


def default_size() -> str:
    return "small" if jax.default_backend() == "cpu" else "full"


def load(
    name: str,
    size: str | None = None,
    data_dir: str | None = None,
    text: str | None = None,
) -> Workload:
    """Builds a race. A small one takes the bundled data unless it is given other."""
    size = size or default_size()
    if (name, size) not in _SHAPES:
        raise UserError(
            f"There is no race {name!r} of size {size!r}. The races are "
            f"{', '.join(RACES)}, and the sizes are {', '.join(SIZES)}."
        )
    shape = {**_SHAPES[name, size], "target": _TARGETS[size][name]}
    if name == "gpt":
        corpus = _text_data.load(text)
        length = len(corpus.train) + len(corpus.validation)
        if size == "full" and length < _FULL_CHARACTERS:
            raise UserError(
                f"The full gpt race needs all of Tiny Shakespeare, but "
                f"{text or 'the bundled text'} has only {length:,} characters. "
                "Give --text the whole file, or pass --size=small."
            )
        batch, target = shape.pop("batch"), shape.pop("target")
        model = _models.GPT(len(corpus.alphabet), **shape)
        return gpt(model, corpus.train, corpus.validation, model.context, batch, target)
    mnist = _mnist_data.load(data_dir)
    counts = (len(mnist.train_images), len(mnist.test_images))
    if size == "full" and counts != _FULL_IMAGES:
        raise UserError(
            f"The full {name} race needs all of MNIST, but "
            f"{data_dir or 'the bundled subset'} has {counts[0]:,} training and "
            f"{counts[1]:,} test images. Point --data_dir at the four full IDX files, "
            "or pass --size=small."
        )
    return (autoencoder if name == "autoencoder" else resnet)(mnist, **shape)


def autoencoder(
    mnist: _mnist_data.Mnist, widths: Sequence[int], batch: int, target: float
) -> Workload:
    model = _models.Autoencoder(widths)
    count = len(mnist.train_images)

    def sample(data: Any, key: jax.Array) -> jax.Array:
        return _pixels(data[jax.random.randint(key, (batch,), 0, count)])

    def loss(losses: Any, params: Any, images: jax.Array) -> jax.Array:
        logits = _apply(model, params, images)
        return losses.sigmoid_binary_cross_entropy(logits, images).sum(-1).mean()

    def score(params: Any, data: Any) -> jax.Array:
        def errors(rows: jax.Array) -> jax.Array:
            images = _pixels(data[rows])
            return jnp.sum((nn.sigmoid(_apply(model, params, images)) - images) ** 2, 1)

        return _mean_in_chunks(errors, count, batch)

    return Workload(
        name="autoencoder",
        metric="squared reconstruction error",
        target=target,
        source=f"{count:,} images",
        data=jax.device_put(mnist.train_images.reshape(count, -1)),
        init=_initialiser(model, (1, 28 * 28), jnp.float32),
        sample=sample,
        loss_fn=lambda losses: functools.partial(loss, losses),
        score=jax.jit(score),
    )


def resnet(
    mnist: _mnist_data.Mnist, widths: Sequence[int], batch: int, target: float
) -> Workload:
    model = _models.ResNet(widths)
    train_count, test_count = len(mnist.train_images), len(mnist.test_images)

    def take(split: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        images, labels = split
        return _pixels(images[rows])[..., None], labels[rows]

    def sample(data: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return take(data["train"], jax.random.randint(key, (batch,), 0, train_count))

    def score(params: Any, data: Any) -> jax.Array:
        def errors(rows: jax.Array) -> jax.Array:
            images, labels = take(data["test"], rows)
            return 100.0 * (_apply(model, params, images).argmax(-1) != labels)

        return _mean_in_chunks(errors, test_count, batch)

    return Workload(
        name="resnet",
        metric="test error (%)",
        target=target,
        source=f"{train_count:,} training and {test_count:,} test images",
        data=jax.device_put(mnist.splits()),
        init=_initialiser(model, (1, 28, 28, 1), jnp.float32),
        sample=sample,
        loss_fn=lambda losses: functools.partial(_cross_entropy, model, losses),
        score=jax.jit(score),
    )


def gpt(
    model: nn.Module,
    train: np.ndarray,
    validation: np.ndarray,
    context: int,
    batch: int,
    target: float,
) -> Workload:
    if min(len(train), len(validation)) <= context:
        raise UserError(
            f"The text is too short: {len(validation)} characters are held out, and "
            f"one example takes {context + 1}. Give --text a longer file."
        )

    def take(tokens: jax.Array, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
        windows = tokens[starts[:, None] + jnp.arange(context + 1)]
        return windows[:, :-1], windows[:, 1:]

    def sample(data: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts = jax.random.randint(key, (batch,), 0, len(train) - context)
        return take(data["train"], starts)

    def score(params: Any, data: Any) -> jax.Array:
        def losses(rows: jax.Array) -> jax.Array:
            inputs, labels = take(data["validation"], rows * context)
            log_p = nn.log_softmax(_apply(model, params, inputs))
            return -jnp.take_along_axis(log_p, labels[..., None], -1).mean((1, 2))

        return _mean_in_chunks(losses, (len(validation) - 1) // context, batch)

    return Workload(
        name="gpt",
        metric="validation loss",
        target=target,
        source=f"{len(train) + len(validation):,} characters",
        data=jax.device_put({"train": train, "validation": validation}),
        init=_initialiser(model, (1, context), jnp.int32),
        sample=sample,
        loss_fn=lambda losses: functools.partial(_cross_entropy, model, losses),
        score=jax.jit(score),
    )


def _pixels(images: jax.Array) -> jax.Array:
    return images.astype(jnp.float32) / 255


def _apply(model: nn.Module, params: Any, inputs: jax.Array) -> Any:
    return model.apply({"params": params}, inputs)


def _cross_entropy(model: nn.Module, losses: Any, params: Any, batch: Any) -> jax.Array:
    inputs, labels = batch
    logits = _apply(model, params, inputs)
    return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _initialiser(
    model: nn.Module, shape: tuple[int, ...], dtype: Any
) -> Callable[[jax.Array], Any]:
    # Unlike a jitted `init`, this compiles once per shape and not once per layer.
    inputs = jax.ShapeDtypeStruct(shape, dtype)
    return lambda key: model.lazy_init(key, inputs)["params"]


def _mean_in_chunks(
    values: Callable[[jax.Array], jax.Array], count: int, chunk: int
) -> jax.Array:
    """The mean of `values(rows)` over `count` rows, taken `chunk` at a time.

    The last chunk is padded, so with `chunk` the size of a batch the compiler meets no
    kernel that the training step lacks.
    """

    def total(rows: jax.Array) -> jax.Array:
        return jnp.where(rows < count, values(jnp.minimum(rows, count - 1)), 0).sum()

    rows = jnp.arange(count + -count % chunk).reshape(-1, chunk)
    return jax.lax.map(total, rows).sum() / count
