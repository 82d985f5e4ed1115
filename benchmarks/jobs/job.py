"""What a job is."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# A batch that is a dict may hold the frozen parameters under this key, as a dict that
# is merged with the trained ones.
FROZEN = "frozen"


class Paths(NamedTuple):
    """Where the data is, as the flags of these names say. None means bundled data."""

    data_dir: str | None = None
    text: str | None = None
    league_data: str | None = None


@dataclasses.dataclass(eq=False)
class Job:
    """Something to train, and how to score it.

    Attributes:
        metric: What `score` measures. Lower is better.
        source: Which data it has, in words. Runs on other data are never mixed in.
        data: A pytree of arrays. Programs take it as an argument, because an array that
            is closed over becomes a constant, which is slow to compile.
        init: `key -> params`.
        sample: `(data, key, step) -> batch`, drawn on the device.
        loss: `(losses, params, batch) -> scalar`, where `losses` is a module such as
            `optax.losses` or `kfac_lite.losses`.
        score: `(params, data) -> scalar`.
        steps: The length of the schedule on which we race.
        rate: A rough guess at AdamW's learning rate.
        weight_decay: AdamW's at that rate, on matrices. At any other rate it is scaled,
            so that every optimizer shrinks the weights equally on each step.
        clip: The largest norm of a gradient, if there is one.
        edges: The names of the embeddings, stems and heads, which Muon leaves to Adam.
        stacks: The names of the weights whose leading axes run over separate matrices,
            such as experts. Any other weight is one matrix, with its last axis for
            its outputs.
    """

    metric: str
    source: str
    data: Any
    init: Callable[[Array], Any]
    sample: Callable[[Any, Array, Array], Any]
    loss: Callable[[Any, Any, Any], Array]
    score: Callable[[Any, Any], Array]
    steps: int
    rate: float
    weight_decay: float = 0.0
    clip: float | None = None
    edges: tuple[str, ...] = ()
    stacks: tuple[str, ...] = ()
    name: str = "job"

    def __post_init__(self) -> None:
        self.data, self.score = jax.device_put(self.data), jax.jit(self.score)
        # Every optimizer starts from these, so they must not be donated.
        self.params = functools.cache(lambda seed: self.init(jax.random.key(seed)))

    @functools.cached_property
    def param_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def example_batch(self) -> Any:
        return jax.eval_shape(self.sample, self.data, jax.random.key(0), np.int32(0))

    @functools.cached_property
    def first_batch(self) -> Any:
        with jax.core.eval_context():
            return jax.jit(self.sample)(self.data, jax.random.key(0), np.int32(0))

    def hidden(self, params: Any) -> Any:
        """Returns whether each parameter is a matrix or a kernel that is no edge."""

        def one(path: Any, x: Array) -> bool:
            return x.ndim > 1 and not _is_among(path, self.edges)

        return jax.tree.map_with_path(one, params)

    def as_matrices(self, tree: Any) -> Any:
        """Reshapes each leaf to ``(matrices, inputs, outputs)``."""

        def one(path: Any, x: Array) -> Array:
            if _is_among(path, self.stacks):
                return x.reshape(-1, *x.shape[-2:])
            return x.reshape(1, -1, x.shape[-1])

        return jax.tree.map_with_path(one, tree)


def _is_among(path: Any, names: tuple[str, ...]) -> bool:
    return any(jax.tree_util.keystr((key,), simple=True) in names for key in path)


def initialiser(model: nn.Module, *inputs: Any) -> Callable[[Array], Any]:
    """Returns a job's `init` for a Linen model, from arrays like its inputs."""
    # Unlike a jitted `init`, this compiles once for each shape and not for each layer.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    return lambda key: model.lazy_init(key, *shapes)["params"]


def apply(model: nn.Module, params: Any, *inputs: Any) -> Any:
    """Runs a Linen model, and drops any statistics that its batch norms gather."""
    return model.apply({"params": params}, *inputs, mutable="batch_stats")[0]


def half_precision() -> Any:
    """Returns the type that people compute in: a CPU is slower in bfloat16."""
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def mean_in_chunks(values: Callable[[Array], Array], count: int, chunk: int) -> Array:
    """The mean of `values(rows)` over `count` rows, taken `chunk` at a time.

    The last chunk is padded, so with `chunk` the size of a batch the compiler meets no
    kernel that the training step lacks.
    """

    def total(rows: Array) -> Array:
        return jnp.where(rows < count, values(jnp.minimum(rows, count - 1)), 0).sum()

    rows = jnp.arange(count + -count % chunk).reshape(-1, chunk)
    return jax.lax.map(total, rows).sum() / count
