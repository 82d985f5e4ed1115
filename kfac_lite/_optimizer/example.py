"""Keeps the example batch, which stands in wherever `update` is given no batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from kfac_lite import _sharding
from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import Packed


class ExampleBatch:
    """A copy of the batch, since the user may donate or overwrite the original.

    Attributes:
        shapes: The batch, with only the shape and the type of each array.
    """

    def __init__(self, batch: Any, keep_values: bool) -> None:
        given = Packed.of(batch)
        self.shapes = dataclasses.replace(
            given, arrays=tuple(map(parameters.shape_of, given.arrays))
        )
        with jax.core.eval_context():
            self._values = [
                parameters.copy(x) if keep_values else None for x in given.arrays
            ]
        self._shardings = [_sharding_of(x) for x in given.arrays]

    @functools.cached_property
    def flaw(self) -> str | None:
        """Says why it cannot serve for statistics, if it cannot."""
        if any(x is None for x in self._values):
            return "holds only shapes, or arrays that were donated"
        with jax.core.eval_context():
            varies = not self._values or any(map(_varies, self._values))
        return None if varies else "has no array that varies along its first axis"

    def values(self, mesh: Any) -> Packed:
        """Returns the batch for a step that runs on `mesh`, which may be None."""
        with jax.core.eval_context():
            arrays = [_on_every_host(x, mesh) for x in self._values]
        # Behind the barrier, the compiler does not try to evaluate the model on it.
        arrays = jax.lax.optimization_barrier(arrays)
        for i, sharding in enumerate(self._shardings):
            if mesh and sharding and sharding.mesh.abstract_mesh == mesh:
                arrays[i] = _sharding.move(
                    arrays[i], NamedSharding(mesh, sharding.spec)
                )
        return dataclasses.replace(self.shapes, arrays=tuple(arrays))

    def zeros(self) -> Packed:
        arrays = (jnp.zeros(x.shape, x.dtype) for x in self.shapes.arrays)
        return dataclasses.replace(self.shapes, arrays=tuple(arrays))

    def is_empty(self, batch: Packed) -> bool:
        """Whether the array that is largest in the example is empty in this batch."""
        sizes = [x.size for x in self.shapes.arrays]
        if not any(sizes) or len(batch.arrays) != len(sizes):
            return False
        return 0 in np.shape(batch.arrays[np.argmax(sizes)])


def _sharding_of(x: Any) -> NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _varies(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return True
    x = jax.random.key_data(x) if parameters.is_key(x) and x.ndim else x
    return np.ndim(x) > 0 and bool((x != x[:1]).any())


def _on_every_host(x: Any, mesh: Any) -> Any:
    """Hosts that run one program together must all compile the same values."""
    alone = not mesh or mesh.size <= jax.local_device_count()
    if isinstance(x, jax.core.Tracer | float) or alone:
        return x
    if parameters.is_key(x):
        data = _on_every_host(jax.random.key_data(x), mesh)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(multihost_utils.broadcast_one_to_all(x), x.dtype)
