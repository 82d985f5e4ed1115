"""The Gram matrix of the layers' part of a Jacobian, a tile of residuals at a time.

Between two residuals, a layer adds ``Σ (a · a')(g · g')`` over all pairs of places.
Where there are many places, it is cheaper to multiply the two gradients out first.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from kfac_lite import _sharding, parallel
from kfac_lite._blocks.base import Block
from kfac_lite._curvature import jacobian, mapped
from kfac_lite._curvature.jacobian import Places
from kfac_lite.linalg._common import matmul

# A tile has about this many rows of a and g, and at most this many of J's entries.
_TILE_ROWS, _TILE_ENTRIES = 2048, 2**25
# So few outer products are added entry by entry, which fuses with what reads them.
_FEW_PLACES = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """One block's part of the Jacobian.

    Attributes:
        arrays: Those of its `Places`, whose functions are `functions`.
        moves: For each of its leaves, 1, or 0 if that is frozen.
        pull: For a mapped kernel, as in `mapped.pullback`.
    """

    block: Block = dataclasses.field(metadata={"static": True})
    functions: tuple[Callable[..., Any], ...] = dataclasses.field(
        metadata={"static": True}
    )
    arrays: list[tuple[Array, ...]]
    moves: dict[int, Array]
    pull: Any

    @classmethod
    def of(
        cls,
        block: Block,
        places: Sequence[Places],
        moves: Mapping[int, Array],
        pull: Any,
    ) -> "Part":
        arrays, functions = zip(*places)
        return cls(
            block, functions, list(arrays), {i: moves[i] for i in block.leaves}, pull
        )

    def rows(self, tile: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Returns a and g for a tile, as ``(residuals, stack, places, n)``."""

        def joined(*each: Array) -> Array:
            return jnp.concatenate(
                [jax.lax.collapse(x.swapaxes(1, 2), 2, 4) for x in each], 2
            )

        each = zip(self.functions, self.arrays)
        a, g = map(joined, *(jax.vmap(jax.vmap(f))(*map(tile, x)) for f, x in each))
        block, moves = self.block, self.moves
        is_kernel = jnp.arange(a.shape[-1]) < block.inputs
        return a * jnp.where(is_kernel, moves[block.leaf], moves[block.leaves[-1]]), g

    def gradients(
        self, tile: Callable[[Array], Array], shapes: Mapping[int, Any]
    ) -> dict[int, Array]:
        """Returns a tile's rows of the Jacobian, by leaf."""
        if self.block.kernel is None:
            total = tile(self.arrays[0][0]).sum(1)
            return {self.block.leaf: (total * self.moves[self.block.leaf]).conj()}

        def leaves(a: Array, g: Array) -> dict[int, Array]:
            x = _outer(a, g).conj()
            found: dict[int, Array] = {}
            self.block.put(
                mapped.transpose(self.pull, x) if self.pull else x, found, shapes
            )
            return found

        # Without the barrier, each entry of J would gather its own rows again.
        return jax.vmap(leaves)(*jax.lax.optimization_barrier(self.rows(tile)))

    @functools.cached_property
    def places(self) -> int:
        """How many rows of a and g each residual has."""
        return (
            1
            if self.block.kernel is None
            else jax.eval_shape(lambda x: x.rows(lambda y: y[:1]), self)[0].shape[2]
        )

    @property
    def factored(self) -> bool:
        """Whether the pairs of places cost less than the gradients themselves."""
        if self.block.kernel is None or self.pull:
            return False
        # Writing a pair out and reading it again costs about as much as 256 products.
        return self.places**2 * (sum(self.block.dims) + 256) < math.prod(
            self.block.dims
        )


def jacobian_of(parts: Sequence[Part], shapes: Mapping[int, Any]) -> Array | None:
    """Returns J itself if it is one device's only tile, and else None."""
    count = _count(parts)
    if _devices(parts, ()) > 1 or any(x.factored for x in parts):
        return None
    if _tile_size(count, 1, count, parts) < count:
        return None
    return _gradients(parts, lambda x: x, shapes)


def of_residuals(
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, dtype: Any
) -> Array:
    """Returns ``J Jᵀ``."""
    count, devices = _count(parts), _devices(parts, axes)
    places = max([1, *(x.places for x in parts if x.factored)])
    size = _tile_size(
        count, devices, _TILE_ROWS // places, [x for x in parts if not x.factored]
    )
    tiles = -(-count // size)

    def add(parts: Sequence[Part], total: Array, pair: Array) -> Array:
        left, right = (functools.partial(_tile, size, i) for i in pair)
        tile = jnp.zeros((size, size), dtype)
        if whole := [x for x in parts if not x.factored]:
            x, y = (_gradients(whole, each, shapes) for each in (left, right))
            tile += matmul(x, (x if tiles == 1 else y).T)
        for part in (x for x in parts if x.factored):
            tile += _pairs(part.rows(left), part.rows(right))
        total = jax.lax.dynamic_update_slice(total, tile, pair * size)
        return jax.lax.dynamic_update_slice(total, tile.T, pair[::-1] * size)

    pairs = np.array(
        [*itertools.combinations_with_replacement(range(tiles), 2)], np.int32
    )
    zeros = jax.ShapeDtypeStruct((tiles * size,) * 2, dtype)
    return _sum_over(add, _padded(parts, size), pairs, zeros, axes)[:count, :count]


def of_parameters(
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, beside: Array
) -> Array:
    """Returns ``Jᵀ [J, beside]``, with the parameters in the order of `shapes`."""
    count = _count(parts)
    size = _tile_size(count, _devices(parts, axes), _TILE_ROWS, parts)
    width = jax.eval_shape(
        lambda x: _gradients(x, lambda y: y[:1], shapes), parts
    ).shape[1]

    def add(given: Any, total: Array, number: Array) -> Array:
        tile = functools.partial(_tile, size, number)
        rows = _gradients(given[0], tile, shapes).astype(total.dtype)
        return total + matmul(rows.T, jnp.hstack([rows, tile(given[1])]))

    given = _padded(parts, size), jnp.pad(beside, [(0, -count % size), (0, 0)])
    zeros = jax.ShapeDtypeStruct((width, width + beside.shape[1]), beside.dtype)
    return _sum_over(
        add, given, np.arange(-(-count // size), dtype=np.int32), zeros, axes
    )


def _outer(a: Array, g: Array) -> Array:
    """Returns ``aᵀ g``, for rows that are ``(stack, places, n)``."""
    if a.shape[1] > _FEW_PLACES:
        return matmul(a.mT, g)
    each = (a[:, i, :, None] * g[:, i, None] for i in range(a.shape[1]))
    return functools.reduce(jnp.add, each)


def _pairs(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Returns ``Σ (a · a')(g · g')`` between the residuals of two tiles."""

    def products(x: Array, y: Array) -> Array:
        # With the places outermost, the sum over them reads whole matrices.
        x, y = (jax.lax.collapse(jnp.moveaxis(z, 0, 2), 1, 3) for z in (x, y))
        return matmul(x, y.conj().mT)

    (a, g), (size, _, places, _) = map(products, left, right), left[0].shape
    return (a * g).real.reshape(-1, places, size, places, size).sum((0, 1, 3))


def _count(parts: Sequence[Part]) -> int:
    return len(parts[0].arrays[0][0])


def _devices(parts: Sequence[Part], axes: Sequence[Hashable]) -> int:
    mesh = _sharding.mesh_of(parts)
    return (
        parallel.sum(1, axes)
        if axes
        else mesh.size
        if mesh and not mesh.manual_axes
        else 1
    )


def _tile_size(count: int, devices: int, most: int, whole: Sequence[Part]) -> int:
    entries = sum(
        x.block.size + x.places * x.block.stack * sum(x.block.dims) for x in whole
    )
    tiles = max(
        -(-count // max(min(most, _TILE_ENTRIES // max(entries, 1)), 1)), devices
    )
    return -(-count // tiles)


def _tile(size: int, number: Array, x: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, number * size, size)


def _padded(parts: Sequence[Part], size: int) -> list[Part]:
    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))

    return [dataclasses.replace(x, arrays=jax.tree.map(pad, x.arrays)) for x in parts]


def _gradients(parts: Sequence[Part], tile: Any, shapes: Mapping[int, Any]) -> Array:
    leaves: dict[int, Array] = {}
    for part in parts:
        for i, x in part.gradients(tile, shapes).items():
            leaves[i] = leaves[i] + x if i in leaves else x
    return jax.vmap(jacobian.flatten)([leaves[i] for i in shapes if i in leaves])


def _sum_over(
    add: Callable[..., Array], given: Any, tasks: np.ndarray, like: Any, axes: Any
) -> Array:
    """Has each device apply ``add(given, total, task)`` for its share of the tasks."""

    def own_share(given: Any, axes: Sequence[Hashable] = ()) -> Array:
        devices, first = parallel.sum(1, axes), jax.lax.axis_index(axes) if axes else 0
        zeros = _sharding.vary(
            jnp.zeros(like.shape, like.dtype), _sharding.checked(axes)
        )
        if len(tasks) == devices == 1:
            return add(given, zeros, tasks[0])

        def one(i: Array, total: Array) -> Array:
            return add(given, total, jnp.asarray(tasks)[first + i * devices])

        turns = (len(tasks) - first + devices - 1) // devices
        return parallel.sum(jax.lax.fori_loop(0, turns, one, zeros), axes)

    mesh = _sharding.mesh_of(given)
    if axes or not mesh or mesh.manual_axes:
        return own_share(given, axes)
    on_device, whole = (
        functools.partial(own_share, axes=mesh.axis_names),
        PartitionSpec(),
    )
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(given)
