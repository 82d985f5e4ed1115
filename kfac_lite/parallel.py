"""Code written once for one device or many, on JAX's own transformations."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kfac_lite.tree import _name

__all__ = [
    "Staged",
    "device_key",
    "first",
    "host_mean",
    "mean",
    "replicate",
    "staged",
    "sum",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Names = str | Sequence[str]
_MODES = ("eager", "jit", "mesh", "pmap")


def sum(tree: Any, axis_name: Hashable | None) -> Any:
    """Sums a pytree over the devices of a mapped axis, if there is one.

    Args:
        tree: This device's values. One that all devices share counts once for each.
        axis_name: An axis of ``pmap``, ``shard_map`` or ``vmap``, a tuple of them, or
            ``None``. A name that is not bound counts as an axis of one device.

    Examples:
        >>> sum(1.0, "devices")
        1.0
        >>> jax.vmap(lambda x: sum(x, "devices"), axis_name="devices")(jnp.arange(3.0))
        Array([3., 3., 3.], dtype=float32)
    """
    return _reduce(jax.lax.psum, tree, axis_name)


def mean(tree: Any, axis_name: Hashable | None) -> Any:
    """Averages a pytree over the devices of a mapped axis. Arguments are as in `sum`.

    Examples:
        >>> jax.vmap(lambda x: mean(x, "devices"), axis_name="devices")(jnp.arange(3.0))
        Array([1., 1., 1.], dtype=float32)
    """
    return _reduce(jax.lax.pmean, tree, axis_name)


def device_key(key: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Derives a different key for each device of a mapped axis from one they share.

    Outside a mapped axis the key is returned as it is.

    Examples:
        >>> def draw(_):
        ...     return jax.random.uniform(device_key(jax.random.key(0), "devices"))
        >>> len(set(jax.vmap(draw, axis_name="devices")(jnp.zeros(4)).tolist()))
        4
    """
    for axis in _bound_axes(axis_name):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return key


def replicate(
    tree: Any, devices: Sequence[Any] | None = None, *, axis_name: str = "batch"
) -> Any:
    """Copies a pytree to each device, along a new leading axis, as ``pmap`` expects.

    Args:
        tree: What to copy.
        devices: Devices of this process; by default all of them.
        axis_name: The name that ``pmap`` will be given. With another, ``pmap`` compiles
            a second time when it is passed its own results.

    Examples:
        >>> replicate({"w": jnp.ones(3)}, jax.local_devices()[:1])["w"].shape
        (1, 3)
    """
    devices = jax.local_devices() if devices is None else devices
    sharding = _one_row_each(devices, axis_name)

    def copy(leaf: Any) -> jax.Array:
        row = jnp.asarray(leaf)[None]
        return _from_copies(row, (len(devices), *row.shape[1:]), sharding)

    return jax.tree.map(copy, tree)


def first(tree: Any) -> Any:
    """Takes the first device's entry from each leaf. The inverse of `replicate`.

    Examples:
        >>> first(replicate({"w": jnp.ones(2)}))
        {'w': Array([1., 1.], dtype=float32)}
    """

    def take(path: tuple[Any, ...], leaf: Any) -> Any:
        if not jnp.shape(leaf):
            raise ValueError(
                f"Cannot take the first device's entry: {_name(path)} is a scalar. "
                "Pass a result of `replicate` or `pmap`, which has a device axis."
            )
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            # Indexing the whole array would involve every device.
            for shard in leaf.addressable_shards:
                if shard.data.shape[1:] == leaf.shape[1:] and not shard.index[0].start:
                    return shard.data[0]
        return leaf[0]

    return jax.tree.map_with_path(take, tree)


def host_mean(tree: Any) -> Any:
    """Averages each process's own values over all processes, into NumPy values.

    Every process must call it, outside ``jit``.

    Examples:
        >>> float(host_mean({"seconds": 2.0})["seconds"])
        2.0
    """
    from jax.experimental import multihost_utils

    gathered = multihost_utils.process_allgather(jax.device_get(tree))
    return jax.tree.map(lambda x: np.mean(x, axis=0), gathered)


class Staged:
    """A base class that decides how its `staged` methods run.

    Pass data in through `replicate` and `shard`, take results out through `first`, and
    average with ``parallel.mean(x, self.axis_name)``. The same code is then right in
    every mode:

    ===========  ==================================================================
    ``"eager"``  Plain Python, for debugging. Nothing is donated.
    ``"jit"``    ``jax.jit``, on whatever shardings the arguments have.
    ``"mesh"``   ``jax.jit`` with a mesh. The method sees the global batch, and its
                 results are replicated.
    ``"pmap"``   ``jax.pmap`` over ``axis_name``. The method sees one device's part
                 of the batch. Arguments and results have a leading device axis.
    ===========  ==================================================================

    A method reads the attributes of ``self`` when it is traced, so pass anything that
    changes as an argument.

    Args:
        mode: One of the above.
        devices: For ``"mesh"`` and ``"pmap"``, a list of devices; by default those of
            all processes. ``"mesh"`` also takes a ``Mesh``, and splits batches over
            all its axes.
        axis_name: The name of the device axis.

    Attributes:
        mesh: The mesh in mode ``"mesh"``, otherwise ``None``.

    Examples:
        >>> class Centre(Staged):
        ...     @staged
        ...     def offset(self, origin, batch):
        ...         return mean(batch.mean(), self.axis_name) - origin
        >>> for mode in ("eager", "jit", "mesh", "pmap"):
        ...     c = Centre(mode)
        ...     print(c.first(c.offset(c.replicate(1.0), c.shard(jnp.arange(8.0)))))
        2.5
        2.5
        2.5
        2.5
    """

    def __init__(
        self,
        mode: Literal["eager", "jit", "mesh", "pmap"] = "jit",
        *,
        devices: Sequence[Any] | Mesh | None = None,
        axis_name: str = "batch",
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"`mode` must be one of {_MODES}, got {mode!r}.")
        if devices is not None and mode in ("eager", "jit"):
            raise ValueError(
                f"Mode {mode!r} does not use `devices`. Pass `mode='mesh'`."
            )
        if isinstance(devices, Mesh):
            if mode != "mesh":
                raise ValueError("A `Mesh` needs `mode='mesh'`; give pmap a list.")
            mesh = devices
        else:
            devices = jax.devices() if devices is None else devices
            if not len(devices):
                raise ValueError("`devices` is empty. Leave it out to use all devices.")
            mesh = Mesh(np.array(devices), (axis_name,))
        self.mode = mode
        self.axis_name = axis_name
        self.mesh = mesh if mode == "mesh" else None
        self.__devices = list(mesh.devices.flat)
        self.__local_devices = mesh.local_devices
        self.__programs: dict[Hashable, Callable[..., Any]] = {}

    def replicate(self, tree: Any) -> Any:
        """Gives every device a copy, which can be donated without harm to ``tree``.

        All processes must pass the same values.
        """
        if self.mode == "pmap":
            return replicate(tree, self.__local_devices, axis_name=self.axis_name)
        tree = jax.tree.map(jnp.array, tree)
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec())

        def copy(leaf: jax.Array) -> jax.Array:
            if sharding.is_fully_addressable or not leaf.is_fully_addressable:
                return jax.device_put(leaf, sharding)
            # `device_put` refuses to spread keys, NaNs or committed arrays over hosts.
            return _from_copies(leaf, leaf.shape, sharding)

        return jax.tree.map(copy, tree)

    def shard(self, batch: Any) -> Any:
        """Splits the leading axis of this process's part of a batch among its devices.

        The global batch is the parts of all processes, in their order. Scalars, such
        as a typed PRNG key, are replicated.
        """
        if self.mode in ("eager", "jit"):
            return jax.device_put(batch)
        count = len(self.__local_devices)

        def split(path: tuple[Any, ...], leaf: Any) -> jax.Array:
            shape = jnp.shape(leaf)
            if not shape:
                return self.replicate(leaf)
            if shape[0] % count:
                raise ValueError(
                    f"Cannot divide the batch among {count} devices: {_name(path)} has "
                    f"{shape[0]} rows. Use a batch size that is a multiple of {count}."
                )
            if self.mesh is None:
                parts = leaf.reshape(count, shape[0] // count, *shape[1:])
                rows = _one_row_each(self.__local_devices, self.axis_name)
                return jax.device_put(parts, rows)
            sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
            if sharding.is_fully_addressable:
                return jax.device_put(leaf, sharding)
            return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

        return jax.tree.map_with_path(split, batch)

    def first(self, tree: Any) -> Any:
        """Returns one copy of a replicated result, without any device axis."""
        return first(tree) if self.mode == "pmap" else tree

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not inherit programs that were traced with this object.
        return {**self.__dict__, "_Staged__programs": {}}

    def _run_staged(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not hasattr(self, "_Staged__programs"):
            raise TypeError(
                f"{type(self).__name__}.__init__ must call `super().__init__()` before "
                f"the staged method `{function.__name__}` can run."
            )
        if self.mode == "eager":
            return function(self, *args, **kwargs)
        mode = "jit" if _is_tracing() else self.mode
        if (function, mode) not in self.__programs:
            method = types.MethodType(function, self)
            program: Callable[..., Any]
            if mode == "pmap":
                program = _pmap(method, self.axis_name, self.__devices, **options)
            elif mode == "mesh":
                program = _jit_on_mesh(method, cast(Mesh, self.mesh), **options)
            else:
                program = jax.jit(method, inline=True, **options)
            self.__programs[function, mode] = program
        return self.__programs[function, mode](*args, **kwargs)


@overload
def staged(
    function: _Function, *, static_argnames: _Names = (), donate_argnames: _Names = ()
) -> _Function: ...


@overload
def staged(
    *, static_argnames: _Names = (), donate_argnames: _Names = ()
) -> Callable[[_Function], _Function]: ...


def staged(
    function: Callable[..., Any] | None = None,
    *,
    static_argnames: _Names = (),
    donate_argnames: _Names = (),
) -> Callable[..., Any]:
    """Compiles a method of a `Staged` object in that object's mode.

    A plain function runs as in mode ``"jit"``. Called inside a traced program, either
    becomes part of that program: it sees the caller's values and axis names, and
    donates nothing.

    Args:
        function: The method or function.
        static_argnames: Hashable arguments; each new value compiles a new program.
        donate_argnames: Arguments whose buffers the results may reuse.

    Examples:
        >>> @staged(static_argnames="times")
        ... def tile(x, times):
        ...     return jnp.tile(x, times)
        >>> tile(jnp.arange(2), 2)
        Array([0, 1, 0, 1], dtype=int32)
    """
    if function is None:
        return functools.partial(
            staged, static_argnames=static_argnames, donate_argnames=donate_argnames
        )
    options: dict[str, Any] = {
        option: (names,) if isinstance(names, str) else tuple(names)
        for option, names in [
            ("static_argnames", static_argnames),
            ("donate_argnames", donate_argnames),
        ]
    }
    jitted = jax.jit(function, inline=True, **options)
    is_method = list(inspect.signature(function).parameters)[:1] == ["self"]

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Staged):
            return args[0]._run_staged(function, options, args[1:], kwargs)
        if is_method:
            raise TypeError(
                f"`{function.__qualname__}` is a staged method, so its class must "
                "inherit from `parallel.Staged`."
            )
        return jitted(*args, **kwargs)

    return run


def _is_tracing() -> bool:
    with jax.core.eval_context():
        untraced = get_opaque_trace_state()
    return get_opaque_trace_state() != untraced


def _jit_on_mesh(
    function: Callable[..., Any], mesh: Mesh, **options: Any
) -> Callable[..., Any]:
    replicated = NamedSharding(mesh, PartitionSpec())
    jitted = jax.jit(function, out_shardings=replicated, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.set_mesh(mesh):
            return jitted(*args, **kwargs)

    return run


def _pmap(
    function: Callable[..., Any],
    axis_name: str,
    devices: Sequence[Any],
    static_argnames: tuple[str, ...],
    donate_argnames: tuple[str, ...],
) -> Callable[..., Any]:
    """Returns ``jax.pmap(function)``, with arguments chosen by name as in ``jit``."""
    signature = inspect.signature(function)

    def on_device(static: Any, donated: Any, kept: Any) -> Any:
        call = signature.bind_partial()
        call.arguments.update(**dict(static), **donated, **kept)
        return function(*call.args, **call.kwargs)

    mapped = jax.pmap(
        on_device,
        axis_name,
        devices=devices,
        static_broadcasted_argnums=0,
        donate_argnums=1,
    )

    def run(*args: Any, **kwargs: Any) -> Any:
        kept = dict(signature.bind(*args, **kwargs).arguments)
        static = tuple(
            (name, kept.pop(name)) for name in static_argnames if name in kept
        )
        donated = {name: kept.pop(name) for name in donate_argnames if name in kept}
        return mapped(static, donated, kept)

    return run


def _one_row_each(devices: Sequence[Any], axis_name: str) -> NamedSharding:
    mesh = Mesh(np.array(devices), (axis_name,))
    return NamedSharding(mesh, PartitionSpec(axis_name))


def _from_copies(
    shard: jax.Array, shape: tuple[int, ...], sharding: NamedSharding
) -> jax.Array:
    """Returns the array of which every device in this process holds ``shard``."""
    copies = [jax.device_put(shard, device) for device in sharding.mesh.local_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, copies)


def _bound_axes(axis_name: Hashable | None) -> tuple[Hashable, ...]:
    """Returns those of the names that an enclosing transformation maps over."""
    if axis_name is None:
        return ()
    bound = []
    for axis in axis_name if isinstance(axis_name, tuple | list) else (axis_name,):
        try:
            jax.lax.axis_size(axis)
        except NameError:
            continue
        bound.append(axis)
    return tuple(bound)


def _reduce(
    collective: Callable[..., Any], tree: Any, axis_name: Hashable | None
) -> Any:
    axes = _bound_axes(axis_name)
    if not axes:
        return tree

    def reduce(leaf: Any) -> Any:
        # Under `check_vma`, one collective cannot mix axes along which a value varies
        # with axes along which it does not.
        varying = jax.typeof(leaf).manual_axis_type.varying
        for wanted in (True, False):
            if group := tuple(axis for axis in axes if (axis in varying) == wanted):
                leaf = collective(leaf, group)
        return leaf

    return jax.tree.map(reduce, tree)
