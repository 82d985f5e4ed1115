"""Stacks the layers that are alike, and pads them with zeros to sizes that run fast."""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks.base import Block, Factor
from kfac_lite._optimizer.rules.base import Direction
from kfac_lite.linalg._common import end_to_end, pad

# Arrays by their position among the leaves of all the model's parameters.
Leaves = dict[int, Array]

# Joining two groups may waste this share of all the work, or this many multiplications.
_SPARE_SHARE, _SPARE_WORK = 0.03, 2**19
_SHORT_VECTOR = 4096


class Treatment(NamedTuple):
    """What is done with a layer.

    Attributes:
        ekfac: Whether its preconditioner is an eigenbasis with measured eigenvalues.
    """

    direction: Direction
    ekfac: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Layers with one treatment, whose matrices make up one array ``(count, *dims)``.

    Attributes:
        sides: A factor for each axis after the first, at its padded size.
    """

    blocks: tuple[Block, ...]
    sides: tuple[Factor, ...]
    direction: Direction
    ekfac: bool

    @property
    def name(self) -> str:
        return self.blocks[0].name

    @property
    def dtype(self) -> Any:
        return self.blocks[0].dtype

    @functools.cached_property
    def count(self) -> int:
        return sum(block.stack for block in self.blocks)

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(side.size for side in self.sides)

    @property
    def factors(self) -> list[tuple[int, Factor, float]]:
        """The sides that the direction uses, each with its axis and its power."""
        every = enumerate(zip(self.sides, self.direction.powers))
        return [(axis, side, power) for axis, (side, power) in every if power]

    def each(self, value: Callable[[Block], Any]) -> np.ndarray:
        """Returns a value for each matrix, from one for each block."""
        return np.repeat([*map(value, self.blocks)], [x.stack for x in self.blocks])

    def spans(self) -> Iterator[tuple[Block, slice]]:
        """Yields each block with its place in the stack."""
        return zip(self.blocks, end_to_end([block.stack for block in self.blocks]))

    def parts(self, leaves: Leaves, lay_out: Callable[[Array], Array]) -> list[Array]:
        """Returns each block's padded matrices. `lay_out` says how they are sharded."""
        return [pad(block.take(leaves, lay_out), self.dims) for block in self.blocks]

    def put(self, x: Array, leaves: Leaves, shapes: Mapping[int, Any]) -> None:
        """Writes a stack's matrices into `leaves`."""
        sizes = [(block.stack, *block.dims) for block in self.blocks]
        for block, part in zip(self.blocks, cut(x, sizes)):
            block.put(part, leaves, shapes)


def group(treatments: Mapping[Block, Treatment]) -> tuple[Group, ...]:
    """Puts together the layers that one kernel can serve."""
    by_shape = collections.defaultdict(list)
    for block, treatment in treatments.items():
        by_shape[treatment, block.dtype, block.factors].append(block)
    alone = [_joined(blocks, key[0]) for key, blocks in by_shape.items()]
    # Each group is compiled by itself, which costs more than a little padding does.
    spare = max(_SPARE_SHARE * sum(map(_work, alone)), _SPARE_WORK)
    groups: list[Group] = []
    for new in sorted(alone, key=lambda x: -math.prod(x.dims)):
        for i, old in enumerate(groups):
            if _form(old) == _form(new):
                both = _joined([*old.blocks, *new.blocks], treatments[new.blocks[0]])
                if _work(both) - _work(old) - _work(new) <= spare:
                    groups[i] = both
                    break
        else:
            groups.append(new)
    return tuple(groups)


def fingerprint(groups: Sequence[Group]) -> int:
    """Returns a positive number that changes whenever the cache's meaning does."""
    layout = [([x.name for x in g.blocks], g.sides, g.direction) for g in groups]
    return zlib.crc32(repr(layout).encode()) // 4 + 1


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
    order = np.argsort([i for members in alike.values() for i in members]).astype(int)
    found = jnp.concatenate(sums)[order]
    return found / np.array([x.size for x in arrays], found.dtype)


def _joined(blocks: Sequence[Block], treatment: Treatment) -> Group:
    def padded(*sides: Factor) -> Factor:
        side = max(sides, key=lambda x: x.size)
        size = side.pieces * side.width if side.width else _aligned(side.size)
        return side if treatment.ekfac else side._replace(size=size)

    return Group(
        tuple(blocks), tuple(map(padded, *(x.factors for x in blocks))), *treatment
    )


def _form(group: Group) -> Any:
    """Is equal for groups that can be padded to one another. Eigenvectors cannot."""
    sides = [x if group.ekfac or x.width else x._replace(size=0) for x in group.sides]
    return group.direction, group.ekfac, group.dtype, sides


def _work(group: Group) -> int:
    """Counts the multiplications that apply a group's factors once."""
    widths = (1 if x.diagonal else x.width or x.size for x in group.sides)
    return group.count * math.prod(group.dims) * sum(widths)


def _aligned(size: int) -> int:
    """Returns the size that a side is padded to.

    Accelerators multiply matrices several times faster at multiples of 8, and a little
    faster again at multiples of 32, which is worth a little more padding.
    """
    if -size % 32 <= size // 15:
        return size + -size % 32
    return size + -size % 8 if size >= 64 else size
