"""Shares stacks of matrices out over devices, with JAX's own sharding.

Each device works on whole matrices, its share of a stack. On the way there and back, a
sharded stack is cut across its matrices, as FSDP cuts a weight. Joining such stacks
then needs no communication, and one all-to-all turns one layout into the other.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from kfac_lite import _sharding
from kfac_lite._optimizer.state import State
from kfac_lite.linalg._stacking import collect, own_share, share_out


@dataclasses.dataclass(frozen=True)
class Devices:
    """Where a step runs.

    Attributes:
        axes: The mapped axes. Under them, every device holds all of the state.
        mesh: The mesh over which the compiler partitions the step, if there is one.
        sharded_moments: Whether the momentum is sharded over it, or replicated.
        sharded_factors: The same for the factors and their inverses.
    """

    axes: tuple[Hashable, ...]
    mesh: AbstractMesh | None
    sharded_moments: bool
    sharded_factors: bool

    @classmethod
    def of(cls, axes: tuple[Hashable, ...], state: State, arrays: Any) -> "Devices":
        mesh = _sharding.mesh_of((arrays, state.step))
        if mesh and (mesh.size == 1 or mesh.manual_axes):
            mesh = None
        return cls(axes, mesh, *state.sharded)

    @property
    def several(self) -> bool:
        return bool(self.axes or self.mesh)

    def momenta(self, x: Array) -> Array:
        """Lays out a stack of momenta or of steps."""
        return self._cut(x, [x.ndim - 1, 1] if self.sharded_moments else [])

    def factors(self, x: Array) -> Array:
        """Lays out a stack of factors, or of their inverses."""
        return self._cut(x, factor_axes(x) if self.sharded_factors else [])

    def cache(self, x: Array) -> Array:
        """Lays out the inverses as they are stored."""
        return self._cut(x, cache_axes(x) if self.sharded_factors else [])

    def replicated(self, x: Array) -> Array:
        return self._cut(x, [])

    def map_momenta(
        self, function: Callable[..., Any], momenta: Array, inverses: Any, *small: Any
    ) -> tuple[Array, Any]:
        """Calls `function`, which returns a step and small arrays, on each share."""
        sharded = self.sharded_moments, self.sharded_factors, *[False] * len(small)
        stacks = momenta, inverses, *small
        step, rest = self._map(function, stacks, sharded, self.sharded_moments)
        return self.momenta(step), rest

    def map_factors(
        self, function: Callable[..., Any], factors: Array, *small: Any
    ) -> Any:
        """The same, for a function that returns a stack or a tuple of them."""
        sharded = self.sharded_factors, *[False] * len(small)
        results, _ = self._map(
            lambda *own: (function(*own), ()), (factors, *small), sharded, sharded[0]
        )
        return jax.tree.map(self.factors, results)

    def _map(
        self,
        function: Callable[..., Any],
        stacks: tuple[Any, ...],
        sharded: tuple[bool, ...],
        sharded_result: bool,
    ) -> Any:
        """Maps a function that returns a pair, whose second part is replicated."""
        count = len(stacks[0])
        if count == 1 or not self.several:
            return function(*stacks)
        if self.axes:
            return share_out(function, self.axes, *stacks)
        mesh = self._mesh(stacks)
        axes, whole = mesh.axis_names, PartitionSpec()

        # What is replicated enters whole, and each device picks its share. If it
        # entered cut up, the compiler would spread that sharding to the rest of the
        # step.
        def on_device(*parts: Any) -> Any:
            own = (x if cut else own_share(x, axes) for x, cut in zip(parts, sharded))
            result, rest = function(*own)
            result = result if sharded_result else collect(result, axes, count)
            return result, collect(rest, axes, count)

        def across(x: Array) -> Array:
            return self._cut(x, [x.ndim - 1, 1] if x.ndim > 2 else [])

        def fill(x: Array) -> Array:
            padding = [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)
            return across(jnp.pad(x, padding)) if count % mesh.size else x

        result, rest = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=tuple(PartitionSpec(axes) if cut else whole for cut in sharded),
            out_specs=(PartitionSpec(axes) if sharded_result else whole, whole),
            check_vma=False,
        )(*(jax.tree.map(fill, x) if cut else x for x, cut in zip(stacks, sharded)))
        if sharded_result:
            result = jax.tree.map(lambda x: across(x)[:count], result)
        return result, rest

    def _mesh(self, arrays: Any) -> AbstractMesh:
        """Inside `_sharding.automatic`, the mesh's axes have other types."""
        mesh = _sharding.mesh_of(arrays) or self.mesh
        assert mesh is not None
        return mesh

    def _cut(self, x: Array, axes: Sequence[int]) -> Array:
        if self.mesh is None or not (mesh := self._mesh(x)).are_all_axes_auto:
            return x
        return jax.lax.with_sharding_constraint(x, sharding(mesh, x, axes))


def factor_axes(x: Any) -> list[int]:
    """Returns the axes along which a factor may be sharded, the best first."""
    return [x.ndim - 2, 0] if x.ndim > 2 else []


def cache_axes(x: Any) -> list[int]:
    """The same for the inverses, which each step wants cut along their stack."""
    return [0, x.ndim - 1] if x.ndim > 2 else []


def sharding(mesh: Any, x: Any, axes: Sequence[int]) -> NamedSharding:
    """Shards over all the mesh along the first of `axes` that divides, if any does."""
    for axis in axes:
        if 0 <= axis < x.ndim and x.shape[axis] % mesh.size == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names))
    return NamedSharding(mesh, PartitionSpec())


def allocate(build: Callable[..., dict[str, Any]], params: Any, *args: Any) -> Any:
    """Builds a state's fields on the devices that hold `params`, in one program.

    If the parameters are sharded, so are the factors, and no device holds them all.
    """
    mesh, sharded = _sharding.placement(params)
    if mesh is None:
        return jax.jit(build)(*args)

    def place(path: Any, x: Any) -> NamedSharding:
        axes = cache_axes if path[0].key == "cache" else factor_axes
        return sharding(mesh, x, axes(x) if sharded and path[0].key != "rule" else [])

    shardings = jax.tree.map_with_path(place, jax.eval_shape(build, *args))
    if isinstance(mesh, AbstractMesh):
        explicit = mesh.are_all_axes_explicit
        move = jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint
        return move(build(*args), shardings)
    return jax.jit(build, out_shardings=shardings)(*args)
