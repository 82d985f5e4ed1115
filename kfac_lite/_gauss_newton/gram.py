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
from kfac_lite._curvature import mapped
from kfac_lite._gauss_newton import jacobian
from kfac_lite._gauss_newton.jacobian import Places
from kfac_lite.linalg._common import abs_square, matmul

# A tile has at most this many of J's entries.
_TILE_ENTRIES = 2**25
# So few outer products are added entry by entry, which fuses with what reads them.
_FEW_PLACES = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """One block's part of the Jacobian.

    Attributes:
        scales: For each leaf, what its entries' columns are multiplied by.
        pull: For a mapped kernel, as in `mapped.pullback`.
        dtype: The least type in which the rows are multiplied.
    """

    block: Block = dataclasses.field(metadata={"static": True})
    sources: list[Places]
    scales: dict[int, Array]
    pull: Any
    dtype: Any = dataclasses.field(default="float32", metadata={"static": True})

    def rows(self) -> tuple[Array, Array]:
        """Returns a and g, as ``(residuals, stack, places, n)``."""

        def joined(*each: Array) -> Array:
            return jnp.concatenate(
                [jax.lax.collapse(x.swapaxes(1, 2), 2, 4) for x in each], 2
            )

        each = (jax.vmap(jax.vmap(x.rows))(*x.arrays) for x in self.sources)
        a, g = (self._widened(x) for x in map(joined, *each))
        return a, g

    def pairs(self, other: "Part") -> Array:
        """Returns ``Σ (a · a')(g · g')`` between the residuals of two tiles."""
        (a, g), (b, h) = self.rows(), other.rows()
        size, _, places, _ = a.shape
        scales = jnp.concatenate(
            [x.read(self.scales) for x in self.block.places], 1
        ).real

        def products(x: Array, y: Array) -> Array:
            # With the places outermost, the sum over them reads whole matrices.
            x, y = (jax.lax.collapse(jnp.moveaxis(z, 0, 2), 1, 3) for z in (x, y))
            return matmul(x, y.conj().mT)

        def factored() -> Array:
            both = products(a * scales[:, None, :, 0] ** 2, b) * products(g, h)
            return both.real.reshape(-1, places, size, places, size).sum((0, 1, 3))

        def by_inputs() -> Array:
            def add(i: Array, total: Array) -> Array:
                x, y = (
                    ((u[..., i, None] * v).sum(2) * scales[:, i]).reshape(size, -1)
                    for u, v in ((a, g), (b, h))
                )
                return total + matmul(x, y.conj().T).real

            zeros = jnp.zeros_like(a.real, shape=(size, size))
            return jax.lax.fori_loop(0, a.shape[-1], add, zeros)

        # A layer that is masked entry by entry has no factored form.
        return jax.lax.cond((scales == scales[..., :1]).all(), factored, by_inputs)

    def gradients(self, shapes: Mapping[int, Any]) -> dict[int, Array]:
        """Returns the rows of the Jacobian, by leaf."""
        if self.block.kernel is None:
            return {
                self.block.leaf: self._widened(self.sources[0].arrays[0]).sum(1).conj()
            }

        def leaves(a: Array, g: Array) -> dict[int, Array]:
            x = _outer(a, g).conj()
            if self.pull:
                x = self._widened(
                    mapped.transpose(self.pull, x.astype(self.block.dtype))
                )
            found: dict[int, Array] = {}
            self.block.put(x, found, shapes)
            return found

        return jax.vmap(leaves)(*self.rows())

    def column_squares(self, shapes: Mapping[int, Any]) -> dict[int, Array]:
        """Returns the columns' squared norms, as if each place were a residual."""
        if self.block.kernel is None:
            return {i: abs_square(x).sum(0) for i, x in self.gradients(shapes).items()}

        def of_tile(tile: Part) -> Array:
            return jnp.einsum("rspi,rspo->sio", *map(abs_square, tile.rows()))

        size = _tile_size(
            _count([self]),
            1,
            _TILE_ENTRIES // (self.places * sum(self.block.dims)) + 1,
            [],
        )
        tiles = _mapped(
            lambda x: x.reshape(-1, size, *x.shape[1:]), _padded([self], size)
        )[0]
        total = jax.lax.map(
            lambda x: of_tile(dataclasses.replace(self, sources=x)), tiles.sources
        ).sum(0)
        found: dict[int, Array] = {}
        self.block.put(total * (1 + 1j if self.block.kernel.imag else 1), found, shapes)
        return found

    def _widened(self, x: Array) -> Array:
        return x.astype(jnp.promote_types(x.dtype, self.dtype))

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
    """Returns ``x xᵀ``. If that is large, what lies above the diagonal is mirrored."""
    count = min(2 * len(x) // _tile_rows(), 4)
    if count < 2:
        return matmul(x, x.T)
    size = -(-len(x) // (8 * count)) * 8 if len(x) > 8 * count**2 else len(x) // count
    starts = range(0, len(x), size)
    strips = [matmul(x[i : i + size], x[: i + size].T) for i in starts]
    lower = jnp.vstack([jnp.pad(y, [(0, 0), (0, len(x) - y.shape[1])]) for y in strips])
    return jnp.where(jnp.tri(len(x), dtype=bool), lower, lower.T)


def pull(parts: Sequence[Part], shapes: Mapping[int, Any], r: Array) -> Array:
    """Returns ``Jᵀ r``, which is the row of one residual that has all the places."""

    def weighed(source: Places) -> Places:
        *others, g = source.arrays
        arrays = *others, g * r.reshape(-1, *[1] * (g.ndim - 1))
        return Places(
            tuple(x.reshape(1, -1, *x.shape[2:]) for x in arrays), source.rows
        )

    joined = [dataclasses.replace(x, sources=[*map(weighed, x.sources)]) for x in parts]
    return _gradients(joined, shapes)[0]


def of_residuals(
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, dtype: Any
) -> Array:
    """Returns ``J Jᵀ``."""
    count = _count(parts)
    factored = [x for x in parts if x.factored]
    whole = [x for x in parts if not x.factored]
    most = _tile_rows() // max([1, *(x.places for x in factored)])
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
    parts: Sequence[Part], shapes: Mapping[int, Any], axes: Any, beside: Array | None
) -> tuple[Array, Any]:
    """Returns ``JᵀJ`` and ``Jᵀ beside``, with parameters in the order of `shapes`."""
    count = _count(parts)
    size = _tile_size(count, _devices(parts, axes), 4 * _tile_rows(), parts)
    like = jax.eval_shape(lambda x: _gradients(x, shapes), parts)
    width = like.shape[1]

    def add(given: Any, total: Array, number: Array) -> Array:
        rows = _gradients(_tile(given[0], size, number), shapes)
        if beside is None:
            return total + of_rows(jax.lax.optimization_barrier(rows).T)
        more = jax.lax.dynamic_slice_in_dim(given[1], number * size, size)
        return total + matmul(rows.T, jnp.hstack([rows, more]))

    more = None if beside is None else jnp.pad(beside, [(0, -count % size), (0, 0)])
    tiles = np.arange(-(-count // size), dtype=np.int32)
    columns = width + (0 if beside is None else beside.shape[1])
    zeros = jax.ShapeDtypeStruct((width, columns), like.dtype)
    both = _sum_over(add, (_padded(parts, size), more), tiles, zeros, axes)
    return both[:, :width], both[:, width:]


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


def _tile_rows() -> int:
    """Small tiles repeat less of the symmetric product, but a GPU needs large ones."""
    return 512 if jax.default_backend() == "cpu" else 2048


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
            leaves[i] = leaves.get(i, 0) + x * part.scales[i]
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
