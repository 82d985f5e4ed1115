"""The planner, which stacks layers that are alike and pads them with zeros.

One layout then serves the whole step: the momenta, the inverses and the iterations.
"""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kfac_lite._blocks.base import Block, Factor

# A stack of its own costs as much to launch and to compile as this many multiplications
# do, or as this share of all the work. Padding that costs less is worth it.
CPU_OVERHEAD, _ACCELERATOR_OVERHEAD, _SHARE = 2**21, 2**32, 0.03

_Item = TypeVar("_Item")


class Direction(NamedTuple):
    """How one layer's momentum M becomes the direction of its step.

    With P for the product of the damped factors, each raised to its power, the
    direction is ``P M``, or ``polar(P M)``, or ``Pᵀ polar(P M)``.

    Attributes:
        name: What `describe` calls it.
        powers: -1, -½ or 0 for each factor. One whose power is 0 is not stored.
        iterations: How many Newton-Schulz iterations make up `polar`, if any do.
        whitened: Whether `polar` is taken where P has whitened the momentum, so that
            ``Pᵀ`` follows. Only ``PᵀP`` matters then, and P need not be symmetric.
        ekfac: Whether P is an eigenbasis with measured eigenvalues.
        bfloat16: Whether an accelerator stores and applies P in that type.
    """

    name: str
    powers: tuple[float, ...]
    iterations: int = 0
    whitened: bool = False
    ekfac: bool = False
    bfloat16: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """Layers with one direction, whose matrices make one array ``(count, *dims)``."""

    blocks: tuple[Block, ...]
    direction: Direction

    @property
    def name(self) -> str:
        return self.blocks[0].name

    @property
    def dtype(self) -> Any:
        return self.blocks[0].dtype

    @functools.cached_property
    def count(self) -> int:
        return sum(block.stack for block in self.blocks)

    @functools.cached_property
    def sides(self) -> tuple[Factor, ...]:
        """A factor for each axis after the first, at its padded size."""
        if self.direction.ekfac:  # Eigenvectors cannot be padded.
            return self.blocks[0].factors
        return tuple(map(_padded, *(block.factors for block in self.blocks)))

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(side.size for side in self.sides)

    @property
    def axes(self) -> list[int]:
        """Those of the sides that the direction uses."""
        return [axis for axis, power in enumerate(self.direction.powers) if power]

    @property
    def stored_dtype(self) -> Any:
        halved = self.direction.bfloat16 and not self.direction.ekfac
        return jnp.bfloat16 if halved and _on_an_accelerator() else self.dtype

    @property
    def inverse_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtype = self.stored_dtype
        sides = (self.sides[axis] for axis in self.axes)
        return {x.name: jax.ShapeDtypeStruct(x.shape(self.count), dtype) for x in sides}

    @functools.cached_property
    def work(self) -> int:
        """Counts the multiplications of one step."""
        widths = sum(1 if x.diagonal else x.width or x.size for x in self.sides)
        iterations = 3 * self.direction.iterations * min(self.dims)
        return self.count * math.prod(self.dims) * (widths + iterations)

    def each(self, value: Callable[[Block], Any]) -> np.ndarray:
        """Returns a value for each matrix, from one for each block."""
        return np.repeat([*map(value, self.blocks)], [x.stack for x in self.blocks])


def _on_an_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def overhead() -> int:
    return _ACCELERATOR_OVERHEAD if _on_an_accelerator() else CPU_OVERHEAD


def traffic() -> int:
    """Returns how many multiplications take as long as reading and writing an entry."""
    return 1024 if _on_an_accelerator() else 0


def arrange(
    directions: Mapping[Block, Direction], overhead: float
) -> tuple[Stack, ...]:
    """Returns the stacks, where one more of them would cost `overhead`."""
    by_shape = collections.defaultdict(list)
    for block, direction in directions.items():
        by_shape[direction, block.dtype, block.factors].append(block)

    def stack(blocks: Sequence[Block]) -> Stack:
        return Stack(tuple(blocks), directions[blocks[0]])

    lots = sorted(by_shape.values(), key=lambda x: -math.prod(stack(x).dims))
    found = join_lots(
        lots, lambda x: _form(stack(x)), lambda x: stack(x).work, overhead
    )
    return tuple(map(stack, found))


def join_lots(
    lots: Sequence[list[_Item]],
    form: Callable[[list[_Item]], Any],
    work: Callable[[list[_Item]], float],
    overhead: float,
) -> list[list[_Item]]:
    """Joins lots of one form, wherever padding adds less `work` than `overhead`."""
    spare = max(_SHARE * sum(map(work, lots)), overhead)
    joined: list[list[_Item]] = []
    for new in lots:
        for old in joined:
            if (
                form(old) == form(new)
                and work(old + new) - work(old) - work(new) <= spare
            ):
                old += new
                break
        else:
            joined.append(list(new))
    return joined


def fingerprint(stacks: Sequence[Stack]) -> int:
    """Returns a positive number that changes whenever the cache's meaning does."""
    layout = [([b.name for b in x.blocks], x.sides, x.direction) for x in stacks]
    return zlib.crc32(repr(layout).encode()) // 4 + 1


def _form(stack: Stack) -> Any:
    """Is equal for stacks that can be padded to one another."""
    sides = [x if stack.direction.ekfac else (x.name, x.diagonal) for x in stack.sides]
    # A tensor is orthogonalised as its squarest matrix, which depends on its shape.
    shape = stack.dims if len(sides) > 2 and stack.direction.iterations else None
    return stack.direction, stack.dtype, sides, shape


def _padded(*sides: Factor) -> Factor:
    """Returns a side that holds all of these. If they are split alike, so is it.

    Accelerators multiply matrices several times faster at multiples of 8, and a little
    faster again at multiples of 32, which is worth a little more padding. Left to the
    compiler, the padding would be a kernel of its own before every product.
    """
    side = max(sides, key=lambda x: x.size)
    if side.width and all(x.width == side.width for x in sides):
        return side._replace(size=side.pieces * side.width)
    multiple = 32 if -side.size % 32 <= side.size // 15 else 8 if side.size > 8 else 1
    return side._replace(size=side.size + -side.size % multiple, width=None)
