"""Shares stacks of matrices out over devices, with JAX's own sharding.

Each device works on whole matrices, its share of a stack. On the way there and back, a
sharded stack is cut across its matrices, as FSDP cuts a weight. Joining such stacks
then needs no communication, and one all-to-all turns one layout into the other.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from kfac_lite import _sharding
from kfac_lite._transformation.state import Sharded
from kfac_lite.linalg._stacking import collect, own_share, share_out


@dataclasses.dataclass(frozen=True)
class Devices:
    """Where a step runs.

    Attributes:
        axes: The mapped axes. Under them, every device holds all of the state.
        mesh: The mesh over which the compiler partitions the step, if there is one.
        sharded_moments: Those of its axes over which the momentum is sharded.
        sharded_factors: Whether the factors and their inverses are sharded over it.
    """

    axes: tuple[Hashable, ...]
    mesh: AbstractMesh | None
    sharded_moments: tuple[Hashable, ...]
    sharded_factors: bool

    @classmethod
    def of(cls, axes: Any, arrays: Any, sharded: Sharded) -> "Devices":
        mesh = _sharding.mesh_of(arrays)
        if mesh and (mesh.size == 1 or mesh.manual_axes):
            mesh = None
        own = tuple(x for x in mesh.axis_names if x in sharded.moments) if mesh else ()
        return cls(axes, mesh, own, bool(sharded.cache))

    @property
    def several(self) -> bool:
        return bool(self.axes or self.mesh)

    def momenta(self, x: Array) -> Array:
        """Lays out a stack of momenta or of steps.

        The compiler would spread a cut over any further axis to the parameters.
        """
        over = self.sharded_moments
        return self._cut(x, _across(x) if over else [], over)

    def factors(self, x: Array) -> Array:
        """Lays out a stack of factors."""
        return self._cut(x, _factor_axes(x) if self.sharded_factors else [])

    def cache(self, x: Array) -> Array:
        """Lays out the inverses as they are stored."""
        return self._cut(x, _cache_axes(x) if self.sharded_factors else [])

    def map_momenta(
        self, function: Callable[..., Array], x: Array, inverses: Any
    ) -> Array:
        """Calls `function` on each device's share of the momenta and their inverses."""
        sharded = bool(self.sharded_moments), self.sharded_factors
        return self.momenta(self._map(function, (x, inverses), sharded))

    def map_factors(self, function: Callable[..., Any], x: Array, *small: Any) -> Any:
        """The same for a stack of factors, and small arrays that go with them."""
        sharded = self.sharded_factors, *[False] * len(small)
        return jax.tree.map(self.factors, self._map(function, (x, *small), sharded))

    def _map(
        self,
        function: Callable[..., Any],
        stacks: Sequence[Any],
        sharded: Sequence[bool],
    ) -> Any:
        """The result is sharded if the first stack is."""
        count, mesh = len(stacks[0]), self.mesh
        if count == 1 or not self.several:
            return function(*stacks)
        if self.axes or mesh is None:
            return share_out(function, self.axes, *stacks)
        axes = mesh.axis_names
        specs = [PartitionSpec(axes) if cut else PartitionSpec() for cut in sharded]

        # What is replicated enters whole, and each device picks its share. If it
        # entered cut up, the compiler would spread that sharding to the whole step.
        def on_device(*parts: Any) -> Any:
            own = (x if cut else own_share(x, axes) for x, cut in zip(parts, sharded))
            result = function(*own)
            return result if sharded[0] else collect(result, axes, count)

        def fill(x: Array) -> Array:
            padding = [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)
            return (
                self._cut(jnp.pad(x, padding), _across(x)) if count % mesh.size else x
            )

        result = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=tuple(specs),
            out_specs=specs[0],
            check_vma=False,
        )(*(jax.tree.map(fill, x) if cut else x for x, cut in zip(stacks, sharded)))
        if not sharded[0]:
            return result
        return jax.tree.map(lambda x: self._cut(x, _across(x))[:count], result)

    def _cut(self, x: Array, axes: Sequence[int], over: Any = ()) -> Array:
        if self.mesh is None:
            return x
        sharding = _sharding_along(self.mesh, x, axes, over)
        return jax.lax.with_sharding_constraint(x, sharding)


def zeros(shapes: Any, cache: Any, params: Any) -> Any:
    """Returns zeros for a state's factors and its cache, on the devices of `params`.

    If the parameters are sharded, so are these, and no device holds them all.
    """
    leaves, treedef = jax.tree.flatten((shapes, cache))
    wanted = treedef, tuple(leaves)
    mesh, sharded = _sharding.placement(params)
    if mesh is None:
        return jax.jit(_zeros, static_argnums=0)(wanted)

    def place(axes: Callable[[Any], list[int]], tree: Any) -> Any:
        return jax.tree.map(lambda x: _sharding_along(mesh, x, axes(x) * sharded), tree)

    shardings = place(_factor_axes, shapes), place(_cache_axes, cache)
    if isinstance(mesh, AbstractMesh):
        return _sharding.move(_zeros(wanted), shardings)
    return jax.jit(_zeros, static_argnums=0, out_shardings=shardings)(wanted)


def _zeros(wanted: Any) -> Any:
    treedef, leaves = wanted
    return treedef.unflatten([jnp.zeros(x.shape, x.dtype) for x in leaves])


def _across(x: Any) -> list[int]:
    """Returns the axes along which a stack's matrices may be cut, the best first."""
    return [x.ndim - 1, 1] if x.ndim > 2 else []


def _factor_axes(x: Any) -> list[int]:
    return [x.ndim - 2, 0] if x.ndim > 2 else []


def _cache_axes(x: Any) -> list[int]:
    """Each step wants the inverses cut along their stack."""
    return [0, x.ndim - 1] if x.ndim > 2 else []


def _sharding_along(
    mesh: Any, x: Any, axes: Sequence[int], over: Any = ()
) -> NamedSharding:
    """Shards along the first of `axes` that divides, if any does.

    Args:
        over: The axes of the mesh to use, by default all.
    """
    over = over or mesh.axis_names
    for axis in axes:
        if x.shape[axis] % math.prod(mesh.shape[name] for name in over) == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, over))
    return NamedSharding(mesh, PartitionSpec())
