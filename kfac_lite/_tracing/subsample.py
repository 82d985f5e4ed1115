"""Takes statistics from one example in every n, where every layer has rows to spare."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed
from kfac_lite._tracing.records import Use

ENOUGH_ROWS = 3000
# What is kept still divides among this many devices, whatever their actual number.
_EXAMPLES_MULTIPLE = 8
# Python, JAX, Chex, Einops and Flax raise these for a size that they cannot take.
_WRONG_SIZE = (
    ArithmeticError,
    AssertionError,
    FlaxError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def scramble(x: Array) -> Array:
    """Hashes uint32s, with the finaliser of MurmurHash3. It is far cheaper to compile
    than `jax.random`."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


@dataclasses.dataclass(frozen=True)
class Thinning:
    """Keeps one example from each run of them, chosen anew for each run.

    The choice depends on `seed` and on the run's place in the batch of all the devices
    of `axes`, so it is the same on any number of devices.
    """

    seed: Array
    axes: tuple[Hashable, ...]

    def batch(self, batch: Packed, stride: int) -> Packed:
        arrays = [
            self.array(x, stride) if np.shape(x)[:1] == (batch.examples,) else x
            for x in batch.arrays
        ]
        return dataclasses.replace(batch, arrays=tuple(arrays))

    def array(self, x: Array, stride: int, axis: int = 0) -> Array:
        if stride == 1:
            return x
        runs = x.shape[axis] // stride

        def choose(x: Array, seed: Array) -> Array:
            replica = jax.lax.axis_index(self.axes) if self.axes else 0
            places = jnp.arange(runs, dtype=jnp.uint32) + jnp.uint32(replica * runs)
            chosen = (scramble(places + seed) % stride).astype(jnp.int32)
            x = jnp.moveaxis(x, axis, 0)
            pick = jax.vmap(
                lambda x, i: jax.lax.dynamic_index_in_dim(x, i, keepdims=False)
            )
            return jnp.moveaxis(
                pick(x.reshape(runs, stride, *x.shape[1:]), chosen), 0, axis
            )

        return _sharding.automatic(choose, x, self.seed, like=x)


def longest_stride(
    rows: Any, examples: Any, like: Any, axes: tuple[Hashable, ...]
) -> int:
    """Returns the largest power of 2 that leaves enough of each device's `rows`."""
    if not isinstance(examples, int) or not isinstance(rows, int | float):
        return 1  # The sizes are symbolic.
    mesh, replicas, stride = _sharding.mesh_of(like), parallel.sum(1, axes), 1
    while (
        rows * replicas >= 2 * stride * ENOUGH_ROWS
        and examples * replicas % (2 * stride * _EXAMPLES_MULTIPLE) == 0
        and examples % (2 * stride * math.gcd(examples, mesh.size if mesh else 1)) == 0
    ):
        stride *= 2
    return stride


def choose(
    model: Model,
    batch: Packed,
    retrace: Callable[[Packed], Model],
    axes: tuple[Hashable, ...],
) -> tuple[Model, int]:
    """Returns the model to measure and its stride, which is 1 unless more is safe.

    Nothing says that a batch's leading axis holds independent examples: it may be
    time, or the nodes of a graph. So the loss is traced again on the thinned batch,
    and must come out as the same layers on fewer rows. Only that trace can show whether
    a loss takes another size at all, so an error about a size is one of its answers.

    Args:
        model: The loss on the whole batch.
        batch: This replica's batch.
        retrace: Traces the loss on another batch.
    """
    if not all(isinstance(n, int) for x in batch.arrays for n in np.shape(x)):
        return model, 1
    stride = longest_stride(_fewest_rows(model), batch.examples, batch.arrays, axes)
    if stride == 1:
        return model, 1
    try:
        thinned = retrace(Thinning(jnp.uint32(0), ()).batch(batch, stride))
    except _WRONG_SIZE:
        return model, 1
    except Exception as error:
        error.add_note(
            "`loss_fn` raised this on a smaller batch, which would do for K-FAC's "
            "statistics. If it takes only one size, have it raise a `ValueError`."
        )
        raise
    same = _outline(thinned) == _outline(model)
    fewer = _fewest_rows(thinned) * stride == _fewest_rows(model)
    return (thinned, stride) if same and fewer else (model, 1)


def _fewest_rows(model: Model) -> float:
    """Returns the rows that the layer with the fewest sees in one call."""
    kernels = (x for x in model.layers if x.kernel and x.kind != "embedding")
    return min((sum(map(_rows, layer.uses)) for layer in kernels), default=0)


def _rows(use: Use) -> float:
    return use.outputs.count / (use.groups if use.ragged else 1)


def _outline(model: Model) -> tuple:
    layers = [(x.kind, x.leaf, x.kernel, x.bias, len(x.uses)) for x in model.layers]
    return layers, len(model.marks), model.couplings
