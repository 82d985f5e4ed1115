"""All the preconditioned matrices of a model, as one array for each group.

A number for each matrix is an entry of one vector, in the order of the groups.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _sharding
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Group, Leaves
from kfac_lite.linalg._common import end_to_end, in_half_precision, join, pad

Stacks = list[Array]


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Takes a tree's matrices out of its leaves, works on them, and puts them back.

    Attributes:
        shapes: Those of the leaves.
        half_precision: Whether an accelerator may hold the matrices in bfloat16.
    """

    groups: Sequence[Group]
    shapes: Mapping[int, tuple[int, ...]]
    devices: Devices
    half_precision: bool

    def take(self, leaves: Leaves) -> Stacks:
        def one(group: Group) -> Array:
            parts = group.parts(leaves, self.devices.momenta)
            joined = (
                in_half_precision(join, parts) if self.half_precision else join(parts)
            )
            return self.devices.momenta(joined)

        return [*map(one, self.groups)]

    def view(self, leaves: Leaves) -> Stacks:
        """Like `take`, for stacks that are read only once and need not be stored."""
        return [
            jnp.concatenate(x.parts(leaves, self.devices.momenta)) for x in self.groups
        ]

    def put(self, stacks: Stacks) -> Leaves:
        """Undoes `take`. An entry that has overflowed becomes zero."""
        leaves: Leaves = {}
        for group, x in zip(self.groups, stacks):
            group.put(jnp.where(jnp.isfinite(x), x, 0), leaves, self.shapes)
        return leaves

    def each(self, value: Callable[[Block], Any]) -> np.ndarray:
        """Returns a vector, from a value for each block."""
        return np.concatenate([np.zeros(0, int), *(x.each(value) for x in self.groups)])

    @property
    def sizes(self) -> np.ndarray:
        """The number of entries in each matrix, without its padding."""
        return self.each(lambda block: math.prod(block.dims))

    def map(self, function: Callable[..., Array], *arguments: Any) -> Stacks:
        """Applies an entrywise function to stacks, and to vectors of their numbers."""
        spans = end_to_end([group.count for group in self.groups])

        def own(x: Any, i: int) -> Array:
            group = self.groups[i]
            if isinstance(x, list):
                return x[i]
            numbers = jnp.asarray(x[spans[i]], jnp.finfo(group.dtype).dtype)
            return numbers.reshape(-1, *[1] * len(group.dims))

        return [function(*(own(x, i) for x in arguments)) for i in range(len(spans))]

    def means(self, function: Callable[..., Sequence[Array]], *stacks: Stacks) -> Array:
        """Returns a vector for each result of an entrywise function: its means.

        A GPU sums a matrix in two kernels, first along the rows and then over them.
        With all groups' rows in one array, they share the second.
        """
        rows = [_row_sums(function(*own)) for own in zip(*stacks)]
        if not rows:
            return jnp.zeros((len(function(*[jnp.zeros(())] * len(stacks))), 0))
        longest = max(x.shape[1] for each in rows for x in each)
        sums = join([pad(x, [longest]) for own in zip(*rows) for x in own]).sum(1)
        sums = sums.reshape(len(rows[0]), -1)
        return sums / self.sizes.astype(sums.dtype)

    def bias_rows(self) -> Stacks:
        """Returns whether each entry belongs to a bias."""

        def one(group: Group) -> Array:
            rows = group.each(lambda block: block.inputs if block.bias else -1)
            found = jnp.arange(group.dims[0])[None] == rows[:, None]
            return kronecker.along(found, 0, len(group.dims))

        return [*map(one, self.groups)]

    def share_out(
        self, function: Callable[..., Stacks], momenta: Stacks, inverses: Sequence[Any]
    ) -> Stacks:
        """Calls ``function(groups, momenta, inverses)`` on each device's share."""
        if not self.devices.several:
            return function(self.groups, momenta, inverses)

        def one(group: Group, x: Array, own: Any) -> Array:
            return function([group], [x], [own])[0]

        return [
            self.devices.map_momenta(functools.partial(one, group), x, own)
            for group, x, own in zip(self.groups, momenta, inverses)
        ]


def _row_sums(arrays: Sequence[Array]) -> Sequence[Array]:
    """Sums all but the first two axes of several arrays, in one kernel."""
    arrays = [x.reshape(*x.shape[:2], -1) for x in arrays]
    if _sharding.mesh_of(arrays):  # The compiler shares only a plain sum out well.
        return [x.sum(2) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return jax.lax.reduce(arrays, zeros, lambda a, b: [*map(jax.lax.add, a, b)], [2])
