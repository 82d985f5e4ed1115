"""Keeps the example batch, which stands in wherever `update` is given no batch."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kfac_lite import _sharding
from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import Packed
from kfac_lite.parallel._staging import is_tracing

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class _NoHyperparameter:
    batch: Any


class _Signature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        if parameters.is_array(batch := bound.arguments.get("example_batch")):
            bound.arguments["example_batch"] = _NoHyperparameter(batch)
        return bound


def never_injected(factory: _Factory) -> _Factory:
    """Keeps an example batch that is one array out of the user's checkpoints.

    `optax.inject_hyperparams` binds a factory's arguments to its signature, and stores
    each array among them in the state. This signature binds the batch as an object.
    """
    own = inspect.signature(factory)
    vars(factory)["__signature__"] = _Signature(
        [*own.parameters.values()], return_annotation=own.return_annotation
    )
    return factory


class ExampleBatch:
    """A copy of the batch, since the user may donate or overwrite the original.

    Attributes:
        shapes: The batch, with only the shape and the type of each array.
        traced: Whether it was made inside a trace, and so is no constant.
    """

    def __init__(self, batch: Any, keep_values: bool) -> None:
        given = Packed.of(batch.batch if type(batch) is _NoHyperparameter else batch)
        self.shapes = dataclasses.replace(
            given, arrays=tuple(map(parameters.shape_of, given.arrays))
        )
        with jax.core.eval_context():
            self._values = [
                parameters.copy(x) if keep_values else None for x in given.arrays
            ]
        self.traced = any(isinstance(x, jax.core.Tracer) for x in given.arrays)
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

        Hosts must agree on the factors, and can deadlock unless they compile the same
        constants. A traced mesh tells its size, but not its hosts. If it is too large
        to leave a host out, all take the first one's values before they compile. If
        not, waiting for every host could hang, so the program itself reads them.
        """
        mesh = _sharding.mesh_of(params)
        whole = mesh or jax.sharding.get_abstract_mesh()
        size = whole.size if jax.process_count() > 1 else 1
        every_host = size > max(jax.device_count() - _fewest_devices_on_a_host(), 1)
        with jax.core.eval_context():
            arrays = [_on_data(_on_this_host, x, every_host) for x in self._values]
        if size > 1 and not every_host:
            own = _sharding.placement(params)[0] or whole
            arrays = [_on_data(_from_first_device, x, own) for x in arrays]
        # From jax 0.12, a constant reaches the compiled program as an argument.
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


def _fewest_devices_on_a_host() -> int:
    return min(collections.Counter(x.process_index for x in jax.devices()).values())


def _on_data(function: Callable[[Any, Any], Any], x: Any, argument: Any) -> Any:
    """Applies a function to an array or to a random key's data. A tracer is left."""
    if isinstance(x, jax.core.Tracer):
        return x
    if not parameters.is_key(x):
        return function(x, argument)
    with jax.core.eval_context():
        data = jax.random.key_data(x)
    return jax.random.wrap_key_data(
        function(data, argument), impl=jax.random.key_impl(x)
    )


def _on_this_host(x: Any, from_first_host: bool) -> Any:
    """Returns all of an array, as a constant that a program can hold."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    if not from_first_host:
        return x
    # JAX refuses this under `pmap`, of which another thread knows nothing.
    with futures.ThreadPoolExecutor(1) as thread:
        first = thread.submit(_broadcast, x, jax.enable_x64.value).result()
    return float(first) if isinstance(x, float) else np.asarray(first, x.dtype)


def _broadcast(x: Any, x64: bool) -> Any:
    """Unlike JAX's own broadcast, this takes hosts with unequal numbers of devices."""
    with jax.enable_x64(x64):
        sent = _send(np.asarray(x), Mesh(jax.devices(), "devices"))
        return np.asarray(sent.addressable_data(0))


def _from_first_device(x: Any, mesh: Any) -> Any:
    """Returns the value that `x` has on the host of the mesh's first device."""
    data = np.asarray(x)
    data = data.astype(jax.dtypes.canonicalize_dtype(data.dtype))
    found = _fetch(data, mesh) if is_tracing() else _send(data, mesh)
    # A Python number keeps its weak type.
    return jax.lax.full_like(x, found) if isinstance(x, float) else found


@jax.jit(static_argnames="mesh")
def _send(x: Any, mesh: Any) -> jax.Array:
    return _of_first(lambda: x, mesh)


def _fetch(x: np.ndarray, mesh: Any) -> jax.Array:
    if "cpu" not in (jax.config.values["jax_platforms"] or "cpu"):
        raise ValueError(
            "On a mesh that could leave a host out, a step reads `example_batch` by a "
            "host callback, which needs JAX's CPU backend. Add `cpu` to the end of "
            "JAX_PLATFORMS, or give `update` a `batch=`."
        )
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return _of_first(lambda: jax.pure_callback(lambda: x, shape), mesh)


def _of_first(value: Callable[[], Any], mesh: Any) -> jax.Array:
    axes = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    if not axes:
        return value()  # Mapped devices average what each finds in its own.

    def first() -> jax.Array:
        x = value()
        own = jnp.where(jax.lax.axis_index(axes) == 0, x, jnp.zeros_like(x))
        return jax.lax.psum(own, axes).astype(x.dtype)

    specs: Any = {"in_specs": (), "out_specs": PartitionSpec()}
    return jax.shard_map(first, mesh=mesh, axis_names=set(axes), **specs)()
