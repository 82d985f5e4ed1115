"""Decides how each block is preconditioned, and stacks those that are alike."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block, Factor
from kfac_lite._optimizer.options import Method
from kfac_lite._tracing.layers import Layer
from kfac_lite.linalg._common import join


class Annealing(NamedTuple):
    """The first and the last multiple of a factor's damping, which falls in between."""

    factor: str
    first: float
    last: float


# Measured on autoencoders, a classifier and a regression.
_UNSHARED_ANNEALING = Annealing("A", 8, 0.25), Annealing("G", 32, 1)
# It helped image classifiers, and left a denoiser and a text model about level.
_CONV_ANNEALING = (Annealing("A", 8, 1),)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one block's step is made.

    Attributes:
        powers: That of each factor in the preconditioner. One at 0 is not kept.
        from_gradients: Whether the factors come from the gradients given to `update`,
            and not from a statistics pass.
        orthogonal: Whether the step is orthogonalised.
        two_sided: Whether that comes between two halves of the power, not after it.
        corrected: Whether eigenvalues are measured in the factors' eigenbasis.
        annealing: That of the factors whose damping starts high.
    """

    powers: tuple[float, ...]
    from_gradients: bool = False
    orthogonal: bool = False
    two_sided: bool = False
    corrected: bool = False
    annealing: tuple[Annealing, ...] = ()


@dataclasses.dataclass(frozen=True)
class Group:
    """Blocks with one recipe and one shape, as an array ``(stack, *padded)``."""

    blocks: tuple[Block, ...]
    recipe: Recipe

    @property
    def name(self) -> str:
        return self.blocks[0].name

    @property
    def stack(self) -> int:
        return sum(block.stack for block in self.blocks)

    @property
    def dims(self) -> tuple[int, ...]:
        return self.blocks[0].dims

    @property
    def padded(self) -> tuple[int, ...]:
        return self.dims if self.recipe.corrected else tuple(map(_aligned, self.dims))

    @property
    def kept(self) -> list[tuple[Factor, float, int]]:
        """The factors in use, each with its power and its padded size."""
        every = zip(self.blocks[0].factors, self.recipe.powers, self.padded)
        return [(factor, power, size) for factor, power, size in every if power]

    def spans(self) -> Iterator[tuple[Block, slice]]:
        """Yields each block with its place in the stack."""
        return end_to_end(self.blocks)

    def take(self, leaves: Mapping[int, Array]) -> Array:
        padding = [(0, 0), *((0, p - n) for p, n in zip(self.padded, self.dims))]
        return join([jnp.pad(block.take(leaves), padding) for block in self.blocks])

    def put(
        self, x: Array, leaves: dict[int, Array], shapes: Mapping[int, Sequence[int]]
    ) -> None:
        for block, span in self.spans():
            block.put(x[span, *map(slice, self.dims)], leaves, shapes)


_Stacked = TypeVar("_Stacked", Block, Group)


def end_to_end(members: Sequence[_Stacked]) -> Iterator[tuple[_Stacked, slice]]:
    """Yields each member with its place when their stacks are joined."""
    ends = itertools.accumulate(member.stack for member in members)
    for member, end in zip(members, ends):
        yield member, slice(end - member.stack, end)


def means(groups: Sequence[Group], stacks: Sequence[Array]) -> Array:
    """Averages each member of each group's stack, leaving the padding out.

    A GPU sums a matrix in two kernels. Here all groups share the second.
    """
    if not groups:
        return jnp.zeros(0)
    rows = [
        x.sum(range(2, x.ndim)) / math.prod(group.dims)
        for group, x in zip(groups, stacks)
    ]
    longest = max(x.shape[1] for x in rows)
    return join([jnp.pad(x, [(0, 0), (0, longest - x.shape[1])]) for x in rows]).sum(1)


def form(
    layers: Mapping[Block, Layer], method: Method, estimator: str
) -> tuple[Group, ...]:
    """Groups the blocks that get a preconditioner. The others take Adam's step."""
    alike = collections.defaultdict(list)
    for block, layer in layers.items():
        if recipe := _recipe(block, layer, method, estimator):
            alike[recipe, block.factors, block.dtype].append(block)
    return tuple(Group(tuple(blocks), key[0]) for key, blocks in alike.items())


def _aligned(size: int) -> int:
    """Returns the size that a side is padded to, in the stored state too.

    Accelerators multiply matrices several times faster at multiples of 8, and a little
    faster again at multiples of 32, which is worth a little more padding.
    """
    if -size % 32 <= size // 15:
        return size + -size % 32
    return size + -size % 8 if size >= 64 else size


def _recipe(
    block: Block, layer: Layer, method: Method, estimator: str
) -> Recipe | None:
    count, rule = len(block.factors), method.step_rule
    corrected = method.inverse == "ekfac" and block.kernel is not None
    if method.keeps_scale:
        return Recipe((-1.0,) * count, corrected=corrected)
    if block.entrywise:
        return None
    if not layer.uses:
        orthogonal = rule != "rms" and count > 1
        return Recipe((-0.5,) * count, from_gradients=True, orthogonal=orthogonal)
    if rule == "auto":
        # K-FAC treats the positions that share a weight as independent. They are not,
        # which leaves the step with a lopsided spectrum that is worth evening out.
        shared = any(len(use.outputs.others) > 1 for use in layer.uses)
        rule = "polar" if shared or block.kind == "conv" else "rms"
    annealing: tuple[Annealing, ...] = ()
    if method.step_rule == "auto" and not corrected:
        if block.kind == "conv":
            annealing = _CONV_ANNEALING
        elif rule == "rms" and estimator != "empirical":
            annealing = _UNSHARED_ANNEALING
    powers = (-1.0, -1.0)
    if estimator == "empirical":
        # Its G shrinks with the gradient, so it is not safe to invert whole.
        powers = (-1.0, -0.5 if rule == "polar" else 0.0)
        powers = (-0.5, -0.5) if corrected else powers
    return Recipe(
        powers,
        orthogonal=rule != "rms",
        two_sided=rule == "orthogonal",
        corrected=corrected,
        annealing=annealing,
    )
