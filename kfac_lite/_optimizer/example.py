"""Keeps the example batch, which stands in wherever `update` is given no batch."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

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

    def values(self, params: Any) -> Packed:
        """Returns the batch for a step on these parameters.

        Hosts that run one program together must all measure the same values, so they
        take the first one's. A traced mesh tells its size, but not its hosts. If it is
        too large to leave a host out, they agree once, before they compile. If not,
        waiting for every host could hang, so the program itself has to do it.
        """
        mesh = _sharding.mesh_of(params)
        size = mesh.size if mesh and jax.process_count() > 1 else 1
        every_host = size > max(jax.device_count() - _fewest_devices_on_a_host(), 1)
        with jax.core.eval_context():
            arrays = [_on_this_host(x, every_host) for x in self._values]
        # Behind the barrier, the compiler does not try to evaluate the model on it.
        arrays = jax.lax.optimization_barrier(arrays)
        if size > 1 and not every_host:
            arrays = _from_first_device(arrays, _sharding.placement(params)[0] or mesh)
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


def _fewest_devices_on_a_host() -> int:
    return min(collections.Counter(x.process_index for x in jax.devices()).values())


def _on_this_host(x: Any, from_first_host: bool) -> Any:
    """Returns all of an array, as a constant that a program can hold."""
    if isinstance(x, jax.core.Tracer):
        return x
    sharded = isinstance(x, jax.Array) and not x.is_fully_addressable
    if not (sharded or from_first_host):
        return x
    if parameters.is_key(x):
        data = _on_this_host(jax.random.key_data(x), from_first_host)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if sharded:
        return multihost_utils.process_allgather(x, tiled=True)
    first = multihost_utils.broadcast_one_to_all(x)
    return float(first) if isinstance(x, float) else np.asarray(first, x.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _from_first_device(arrays: list[Any], mesh: Any) -> list[Any]:
    axes = tuple(x for x in mesh.axis_names if x not in mesh.manual_axes)

    def first(x: Any) -> Any:
        if parameters.is_key(x):
            data = first(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        own = jnp.where(jax.lax.axis_index(axes) == 0, x, jnp.zeros_like(x))
        total = jax.lax.psum(own, axes)
        return total > 0 if x.dtype == bool else total

    whole: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
    mapped = jax.shard_map(first, mesh=mesh, axis_names=set(axes), **whole)
    return [*map(mapped, arrays)]
