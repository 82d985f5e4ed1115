"""Stacks layers that are alike, and pads them to sizes that run fast.

Nothing here changes a result, and nothing that it decides is stored outside the cache.
"""

import collections
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks.base import Factor
from kfac_lite._optimizer.plan import Entry, Leaves, Plan
from kfac_lite._optimizer.rules.base import Rule
from kfac_lite.linalg._common import end_to_end, join, pad


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Layers with one rule, whose matrices make up one array ``(count, *dims)``.

    Attributes:
        sides: A factor for each axis after the first, at its padded size.
    """

    entries: tuple[Entry, ...]
    sides: tuple[Factor, ...]

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def rule(self) -> Rule:
        return self.entries[0].rule

    @property
    def ekfac(self) -> bool:
        return self.entries[0].ekfac

    @property
    def dtype(self) -> Any:
        return self.entries[0].block.dtype

    @functools.cached_property
    def count(self) -> int:
        return sum(entry.block.stack for entry in self.entries)

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(side.size for side in self.sides)

    @property
    def factors(self) -> list[tuple[int, Factor, float]]:
        """The sides whose factors the rule uses, each with its axis and its power."""
        every = zip(itertools.count(), self.sides, self.rule.powers)
        return [(axis, side, power) for axis, side, power in every if power]

    def each(self, values: Sequence[Any]) -> np.ndarray:
        """Repeats a value for each entry into one for each matrix."""
        return np.repeat(values, [entry.block.stack for entry in self.entries])

    def spans(self) -> Iterator[tuple[Entry, slice]]:
        """Yields each entry with its place in the stack."""
        counts = [entry.block.stack for entry in self.entries]
        return zip(self.entries, end_to_end(counts))

    def take(self, leaves: Leaves, lay_out: Callable[[Array], Array]) -> Array:
        """Returns the group's part of a gradient. `lay_out` says how it is sharded."""
        parts = [pad(e.block.take(leaves, lay_out), self.dims) for e in self.entries]
        return lay_out(join(parts))

    def put(self, x: Array, leaves: Leaves, shapes: Mapping[int, Any]) -> None:
        """Undoes `take`, writing into `leaves`."""
        for entry, span in self.spans():
            entry.block.put(x[span, *map(slice, entry.block.dims)], leaves, shapes)

    def stack(self, by_name: Mapping[str, Any]) -> Any:
        """Joins the entries' own trees of arrays, whose axes are as in `take`, or 1."""

        def one(*arrays: Array) -> Array:
            largest = np.max([x.shape[1:] for x in arrays], axis=0)
            shape = [n if size > 1 else 1 for n, size in zip(self.dims, largest)]
            return join([pad(x, shape) for x in arrays])

        return jax.tree.map(one, *(by_name.get(e.name, {}) for e in self.entries))

    def unstack(self, stacked: Any, like: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `stack`, for those entries that `like` holds."""
        return {
            entry.name: jax.tree.map(
                lambda x, old, span=span: x[span, *map(slice, old.shape[1:])],
                stacked,
                like[entry.name],
            )
            for entry, span in self.spans()
            if entry.name in like
        }


def group(plan: Plan) -> tuple[Group, ...]:
    """Puts together the entries that one kernel can serve."""
    alike = collections.defaultdict(list)
    for entry in plan.entries:
        sides = entry.block.factors
        # Eigenvectors would mix with those of the padding.
        classes = (
            sides if entry.ekfac else tuple(_padded(x, _size_class) for x in sides)
        )
        alike[classes, entry.rule, entry.ekfac, entry.block.dtype].append(entry)
    groups = []
    for entries in alike.values():
        by_axis = zip(*(entry.block.factors for entry in entries))
        sides = tuple(max(each, key=lambda x: x.size) for each in by_axis)
        if not entries[0].ekfac:
            sides = tuple(_padded(side, _aligned) for side in sides)
        groups.append(Group(tuple(entries), sides))
    return tuple(groups)


def fingerprint(groups: Sequence[Group]) -> int:
    """Returns a positive number that changes whenever the cache's meaning does."""
    layout = [
        ([entry.name for entry in group.entries], group.sides, group.rule)
        for group in groups
    ]
    return zlib.crc32(repr(layout).encode()) // 4 + 1


def row_means(groups: Sequence[Group], stacks: Sequence[Array]) -> Array:
    """Returns ``(matrices, rows)``: each row's part of the mean of its matrix.

    A GPU sums a matrix in two kernels, first along the rows and then over them. With
    all groups' rows in one array, they share the second.
    """
    if not groups:
        return jnp.zeros((0, 1))
    rows = []
    for group, x in zip(groups, stacks):
        sizes = group.each([math.prod(entry.block.dims) for entry in group.entries])
        rows.append(x.sum(range(2, x.ndim)) / sizes[:, None].astype(x.dtype))
    return join_padded(rows)


def join_padded(rows: Sequence[Array]) -> Array:
    """Joins stacks of vectors, and extends the shorter ones with zeros."""
    longest = max(x.shape[1] for x in rows)
    return join([pad(x, [longest]) for x in rows])


def _padded(side: Factor, round_up: Callable[[int], int]) -> Factor:
    size = side.pieces * side.width if side.width else round_up(side.size)
    return side._replace(size=size)


def _size_class(size: int) -> int:
    """Returns a number that is equal for sizes that are worth padding to one another.

    Each group is compiled by itself, which for small matrices costs more than any waste
    in their arithmetic. Wider ones are padded by at most a quarter.
    """
    power = 1 << (size - 1).bit_length()
    return power if size <= 256 else size + -size % (power // 8)


def _aligned(size: int) -> int:
    """Returns the size that a side is padded to.

    Accelerators multiply matrices several times faster at multiples of 8, and a little
    faster again at multiples of 32, which is worth a little more padding.
    """
    if -size % 32 <= size // 15:
        return size + -size % 32
    return size + -size % 8 if size >= 64 else size
