"""The Gram matrix of the layers' part of a Jacobian, a tile of residuals at a time.

Between two residuals, a layer adds ``Σ (a · a')(g · g')`` over all pairs of places.
Where there are many places, it is cheaper to multiply the two gradients out first.
"""

import dataclasses
import functools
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
        moves: For each leaf, 1, or 0 if that is frozen.
        pull: For a mapped kernel, as in `mapped.pullback`.
    """

    block: Block = dataclasses.field(metadata={"static": True})
    sources: list[Places]
    moves: dict[int, Array]
    pull: Any

    def rows(self) -> tuple[Array, Array]:
        """Returns a and g, as ``(residuals, stack, places, n)``."""

        def joined(*each: Array) -> Array:
            return jnp.concatenate(
                [jax.lax.collapse(x.swapaxes(1, 2), 2, 4) for x in each], 2
            )

        each = (jax.vmap(jax.vmap(x.rows))(*x.arrays) for x in self.sources)
        a, g = map(joined, *each)
        return a, g

    def pairs(self, other: "Part") -> Array:
        """Returns ``Σ (a · a')(g · g')`` between the residuals of two tiles."""

        def products(x: Array, y: Array) -> Array:
            # With the places outermost, the sum over them reads whole matrices.
            x, y = (jax.lax.collapse(jnp.moveaxis(z, 0, 2), 1, 3) for z in (x, y))
            return matmul(x, y.conj().mT)

        (a, g), block = self.rows(), self.block
        size, _, places, inputs = a.shape
        kernel, bias = self.moves[block.leaf], self.moves[block.leaves[-1]]
        a *= jnp.where(jnp.arange(inputs) < block.inputs, kernel, bias)
        a, g = map(products, (a, g), other.rows())
        return (a * g).real.reshape(-1, places, size, places, size).sum((0, 1, 3))

    def gradients(self, shapes: Mapping[int, Any]) -> dict[int, Array]:
        """Returns the rows of the Jacobian, by leaf."""
        if self.block.kernel is None:
            return {self.block.leaf: self.sources[0].arrays[0].sum(1).conj()}

        def leaves(a: Array, g: Array) -> dict[int, Array]:
            x = _outer(a, g).conj()
            found: dict[int, Array] = {}
            self.block.put(
                mapped.transpose(self.pull, x) if self.pull else x, found, shapes
            )
            return found

        return jax.vmap(leaves)(*self.rows())

    @functools.cached_property
    def places(self) -> int:
        """How many rows of a and g each residual has."""
        if self.block.kernel is None:
            return 1
        return jax.eval_shape(Part.rows, self)[0].shape[2]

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
    """Returns J itself if it is no larger than a pair of tiles, on one device."""
    if _devices(parts, ()) > 1 or any(x.factored for x in parts):
        return None
    small = _count(parts) * _entries(parts) <= 2 * _TILE_ENTRIES
    return _gradients(parts, shapes) if small else None


def of_rows(x: Array) -> Array:
    """Returns ``x xᵀ``. If that is large, one of its quarters is a mirror image."""
    if len(x) < _TILE_ROWS:
        return matmul(x, x.T)
    top, bottom = jnp.split(x, [len(x) // 2])
    left = matmul(x, top.T)
    return jnp.hstack(
        [left, jnp.vstack([left[len(top) :].T, matmul(bottom, bottom.T)])]
    )


def of_residuals(
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, dtype: Any
) -> Array:
    """Returns ``J Jᵀ``."""
    count = _count(parts)
    factored = [x for x in parts if x.factored]
    whole = [x for x in parts if not x.factored]
    most = _TILE_ROWS // max([1, *(x.places for x in factored)])
    size = _tile_size(count, _devices(parts, axes), most, whole)
    tiles = -(-count // size)

    def add(given: Any, total: Array, pair: Array) -> Array:
        (left, x), (right, y) = ([_tile(each, size, i) for each in given] for i in pair)
        tile = jnp.zeros((size, size), dtype)
        if whole:
            tile += matmul(_gradients(x, shapes), _gradients(y, shapes).T)
        for one, other in zip(left, right):
            tile += one.pairs(other)
        if tiles > 1:
            total = jax.lax.dynamic_update_slice(total, tile.T, pair[::-1] * size)
        return jax.lax.dynamic_update_slice(total, tile, pair * size)

    pairs = np.array(np.triu_indices(tiles), np.int32).T
    given = _padded(factored, size), _padded(whole, size)
    zeros = jax.ShapeDtypeStruct((tiles * size,) * 2, dtype)
    return _sum_over(add, given, pairs, zeros, axes)[:count, :count]


def of_parameters(
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, beside: Array
) -> Array:
    """Returns ``Jᵀ [J, beside]``, with the parameters in the order of `shapes`."""
    count = _count(parts)
    size = _tile_size(count, _devices(parts, axes), _TILE_ROWS, parts)
    width = jax.eval_shape(lambda x: _gradients(x, shapes), parts).shape[1]

    def add(given: Any, total: Array, number: Array) -> Array:
        rows = _gradients(_tile(given[0], size, number), shapes).astype(total.dtype)
        more = jax.lax.dynamic_slice_in_dim(given[1], number * size, size)
        return total + matmul(rows.T, jnp.hstack([rows, more]))

    given = _padded(parts, size), jnp.pad(beside, [(0, -count % size), (0, 0)])
    tiles = np.arange(-(-count // size), dtype=np.int32)
    zeros = jax.ShapeDtypeStruct((width, width + beside.shape[1]), beside.dtype)
    return _sum_over(add, given, tiles, zeros, axes)


def _outer(a: Array, g: Array) -> Array:
    """Returns ``aᵀ g``, for rows that are ``(stack, places, n)``."""
    if a.shape[1] > _FEW_PLACES:
        return matmul(a.mT, g)
    each = (a[:, i, :, None] * g[:, i, None] for i in range(a.shape[1]))
    return functools.reduce(jnp.add, each)


def _count(parts: Sequence[Part]) -> int:
    return len(parts[0].sources[0].arrays[0])


def _devices(parts: Sequence[Part], axes: Sequence[Hashable]) -> int:
    if axes:
        return parallel.sum(1, axes)
    mesh = _sharding.mesh_of(parts)
    return mesh.size if mesh and not mesh.manual_axes else 1


def _entries(parts: Sequence[Part]) -> int:
    """Counts the numbers that it takes to build one row of J."""
    rows = (x.places * x.block.stack * sum(x.block.dims) for x in parts)
    return sum(rows) + sum(x.block.size for x in parts)


def _tile_size(count: int, devices: int, most: int, whole: Sequence[Part]) -> int:
    most = max(min(most, _TILE_ENTRIES // max(_entries(whole), 1)), 1)
    return math.ceil(count / max(math.ceil(count / most), devices))


def _tile(parts: Sequence[Part], size: int, number: Array) -> list[Part]:
    return _mapped(
        lambda x: jax.lax.dynamic_slice_in_dim(x, number * size, size), parts
    )


def _padded(parts: Sequence[Part], size: int) -> list[Part]:
    return _mapped(
        lambda x: jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)), parts
    )


def _mapped(f: Callable[[Array], Array], parts: Sequence[Part]) -> list[Part]:
    return [dataclasses.replace(x, sources=jax.tree.map(f, x.sources)) for x in parts]


def _gradients(parts: Sequence[Part], shapes: Mapping[int, Any]) -> Array:
    leaves: dict[int, Array] = {}
    for part in parts:
        for i, x in part.gradients(shapes).items():
            leaves[i] = leaves.get(i, 0) + x * part.moves[i]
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

        def one(i: Array, total: Array) -> Array:
            return add(given, total, jnp.asarray(tasks)[first + i * devices])

        turns = (len(tasks) - first + devices - 1) // devices
        return parallel.sum(jax.lax.fori_loop(0, turns, one, zeros), axes)

    mesh = _sharding.mesh_of(given)
    if axes or not mesh or mesh.manual_axes:
        return own_share(given, axes)
    on_device = functools.partial(own_share, axes=mesh.axis_names)
    whole = PartitionSpec()
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(given)
