"""All the preconditioned matrices of a model, as one array for each stack.

A number for each matrix is an entry of one vector, in the order of the stacks.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _sharding
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block
from kfac_lite._kfac.devices import Devices
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.stacks import Stack
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import (
    end_to_end,
    join,
    pad,
    places_by_key,
    wants_full_precision,
)

_SHORT_VECTOR = 4096


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Takes a tree's matrices out of its leaves, works on them, and puts them back."""

    plan: Plan
    devices: Devices

    def view(self, leaves: Leaves) -> list[Array]:
        """Returns stacks that are read only once, and so need not be stored."""

        def one(stack: Stack, block: Block) -> Array:
            return pad(block.take(leaves, self.devices.momenta), stack.dims)

        return [
            jnp.concatenate([one(x, b) for b in x.blocks]) for x in self.plan.stacks
        ]

    def store(self, views: Sequence[Array]) -> list[Array]:
        """Writes stacks out, in the types that their products take."""

        def one(stack: Stack, x: Array) -> Array:
            x = x if wants_full_precision() else x.astype(stack.stored_dtype)
            return self.devices.momenta(jax.lax.optimization_barrier(x))

        return [*map(one, self.plan.stacks, views)]

    def put(self, arrays: Sequence[Array]) -> Leaves:
        """Undoes `view`."""
        leaves: Leaves = {}
        for block, x in self._by_block(arrays):
            block.put(x, leaves, self.plan.shapes)
        return leaves

    def map_leaves(
        self,
        function: Callable[..., Sequence[Array]],
        arrays: Sequence[Array],
        numbers: Array,
        *trees: Leaves,
    ) -> list[Leaves]:
        """Applies an entrywise function to each kernel and each bias, in its own leaf.

        The function gets that part of `arrays`, its matrices' rows of `numbers`, and
        that part of each of `trees`. Each of its results makes a tree.
        """
        results: dict[int, Leaves] = collections.defaultdict(dict)
        shapes = [
            (x.stack, numbers.shape[1]) for y in self.plan.stacks for x in y.blocks
        ]
        for (block, x), own in zip(self._by_block(arrays), cut(numbers, shapes)):
            for place, part in block.split(x):
                for i, result in enumerate(
                    function(part, own, *map(place.read, trees))
                ):
                    place.write(result, results[i], self.plan.shapes)
        return [*results.values()]

    def _by_block(self, arrays: Sequence[Array]) -> Iterator[tuple[Block, Array]]:
        for stack, array in zip(self.plan.stacks, arrays):
            parts = cut(array, [(x.stack, *x.dims) for x in stack.blocks])
            yield from zip(stack.blocks, (x.astype(stack.dtype) for x in parts))

    @functools.cached_property
    def spans(self) -> dict[Stack, slice]:
        """Where each stack's matrices are in a vector."""
        stacks = self.plan.stacks
        return dict(zip(stacks, end_to_end([x.count for x in stacks])))

    def each(self, value: Callable[[Block], Any]) -> np.ndarray:
        """Returns a vector, from a value for each block."""
        return np.concatenate([x.each(value) for x in self.plan.stacks])

    def table(self, value: Callable[[Block, int], Any]) -> np.ndarray:
        """Returns such a vector for each axis, with 0 for a block that lacks it."""
        rank = max(len(x.sides) for x in self.plan.stacks)

        def row(axis: int) -> np.ndarray:
            return self.each(lambda x: value(x, axis) if axis < len(x.dims) else 0)

        return np.stack([*map(row, range(rank))])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of entries in each matrix, without its padding."""
        return self.each(lambda block: math.prod(block.dims))

    def by_name(self, vector: Array) -> Array:
        """Puts a vector in the order of the layers' names, as the state has it."""
        return self.devices.factors(looked_up(vector, self._by_name))

    def by_stack(self, vector: Array) -> Array:
        """Undoes `by_name`."""
        return looked_up(vector, np.argsort(self._by_name))

    def scale(self, arrays: Sequence[Array], vector: Array) -> list[Array]:
        """Multiplies each matrix by its number."""
        return [
            x * kronecker.each(vector[span], x).astype(x.real.dtype)
            for x, span in zip(arrays, self.spans.values())
        ]

    def means(
        self, function: Callable[..., Sequence[Array]], *arrays: Sequence[Array]
    ) -> Array:
        """Returns a vector for each result of an entrywise function: its means.

        A GPU sums a matrix in two kernels, first along the rows and then over them.
        With all stacks' rows in one array, they share the second.
        """
        rows = [
            _row_sums(function(*(x.astype(stack.dtype) for x in own)))
            for stack, *own in zip(self.plan.stacks, *arrays)
        ]
        longest = max(x.shape[1] for each in rows for x in each)
        sums = join([pad(x, [longest]) for own in zip(*rows) for x in own]).sum(1)
        return sums.reshape(len(rows[0]), -1) / self.sizes.astype(sums.dtype)

    @functools.cached_property
    def _by_name(self) -> np.ndarray:
        return np.argsort(self.each(self.plan.position.__getitem__), kind="stable")


def cut(x: Array, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """Cuts a stack into consecutive parts of these shapes, without their padding.

    The parts' offsets are hidden from the compiler. Layers of one shape then run the
    same kernels, which are compiled once however deep the model is.
    """
    starts: Any = [np.int32(span.start) for span in end_to_end([n for n, *_ in shapes])]
    if len(shapes) > 1:
        # A CPU's compiler drops barriers early, but it does not look into a loop.
        starts = jax.lax.platform_dependent(
            starts,
            cpu=lambda starts: jax.lax.fori_loop(0, 2, lambda _, x: x[::-1], starts),
            default=jax.lax.optimization_barrier,
        )
    zeros = [np.int32(0)] * (x.ndim - 1)
    return [
        jax.lax.dynamic_slice(x, [start, *zeros], shape, allow_negative_indices=False)
        for start, shape in zip(starts, shapes)
    ]


def scalars(vector: Array) -> list[Array]:
    """Returns a vector's entries, in the way of `cut`."""
    return [x.reshape(()) for x in cut(vector, [(1,)] * len(vector))]


def looked_up(x: Array, places: np.ndarray) -> Array:
    """Returns ``x[places]``, for places that are known to be there."""
    if np.array_equal(places, np.arange(len(x))):
        return x
    return x.at[places.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def sums_by(values: Array, owners: np.ndarray, count: int) -> Array:
    """Sums the values of each owner. Unlike a scatter, this is repeatable on a GPU."""
    table = places_by_key(owners, count)
    if (table < 0).any():
        values = jnp.append(values, jnp.zeros(1, values.dtype))
    return looked_up(values, table % len(values)).sum(1)


def mean_sizes(arrays: Sequence[Array]) -> Array:
    """Returns each array's mean absolute value. Those of like sizes share a kernel."""
    if not arrays:  # An empty constant under `pmap` crashes the compiler of jax 0.11.
        return jnp.zeros(0, "float32")
    alike = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        alike[x.shape if x.size > _SHORT_VECTOR else ()].append(i)
    sums = []
    for shape, members in alike.items():
        parts = [jnp.abs(arrays[i])[None] for i in members]
        if not shape:
            longest = max(x.size for x in parts)
            parts = [pad(x.reshape(1, -1), [longest]) for x in parts]
        sums.append(jnp.concatenate(parts).sum(range(1, parts[0].ndim)))
    order = np.argsort([i for members in alike.values() for i in members])
    found = looked_up(jnp.concatenate(sums), order)
    return found / np.array([x.size for x in arrays], found.dtype)


def _row_sums(arrays: Sequence[Array]) -> Sequence[Array]:
    """Sums all but the first two axes of several arrays, in one kernel."""
    arrays = [x.reshape(*x.shape[:2], -1) for x in arrays]
    if _sharding.mesh_of(arrays):  # The compiler shares only a plain sum out well.
        return [x.sum(2) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return jax.lax.reduce(arrays, zeros, lambda a, b: [*map(jax.lax.add, a, b)], [2])
