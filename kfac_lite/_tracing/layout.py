"""Cuts a layer's matrix out of a parameter, and puts it back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._tracing import digits
from kfac_lite._tracing.digits import Axis


@dataclasses.dataclass(frozen=True)
class Layout:
    """Distinct entries of one parameter, arranged in `shape`.

    Two uses of a parameter are the same layer exactly when their layouts are equal.

    Attributes:
        imag: Where the imaginary parts lie, if these are the real parts of complex
            numbers that are stored as two real arrays.
    """

    leaf: int
    leaf_size: int
    offset: int
    axis: Axis
    shape: tuple[int, ...]
    imag: "Layout | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> tuple["Layout", ...]:
        return (self, self.imag) if self.imag else (self,)

    def read(self, leaves: Mapping[int, Array]) -> Array:
        """Returns the entries, from a tree's leaves by their index."""
        real, *imag = (part.take(leaves[part.leaf]) for part in self.parts)
        return real + 1j * imag[0] if imag else real

    def write(
        self, x: Array, leaves: dict[int, Array], shapes: Mapping[int, Sequence[int]]
    ) -> None:
        """Undoes `read`, adding into `leaves`."""
        for part, own in zip(self.parts, (x.real, x.imag) if self.imag else (x,)):
            leaves[part.leaf] = part.add(own, leaves.get(part.leaf), shapes[part.leaf])

    @functools.cached_property
    def _order(self) -> list[int]:
        return sorted(range(len(self.axis)), key=lambda i: -abs(self.axis[i][1]))

    @property
    def _flipped(self) -> list[int]:
        return [i for i, (_, stride) in enumerate(self.axis) if stride < 0]

    @functools.cached_property
    def region(self) -> tuple[tuple[int, ...], tuple[slice, ...]] | None:
        """A shape for the parameter, and the slices that then select the entries."""
        if any(stride == 0 for _, stride in self.axis):
            return None
        first = self.offset + sum((n - 1) * min(stride, 0) for n, stride in self.axis)
        runs = digits.merge(
            (self.axis[i][0], abs(self.axis[i][1])) for i in self._order
        )
        spans = [self.leaf_size, *(stride for _, stride in runs), 1]
        if any(outer % inner for outer, inner in itertools.pairwise(spans)):
            return None
        shape = tuple(outer // inner for outer, inner in itertools.pairwise(spans))
        starts, counts = np.unravel_index(first, shape), [n for n, _ in runs] + [1]
        slices = tuple(slice(int(i), int(i) + n) for i, n in zip(starts, counts))
        fits = all(part.stop <= n for part, n in zip(slices, shape))
        return (shape, slices) if fits else None

    @property
    def _is_plain(self) -> bool:
        """Whether it is all of its parameter, in that parameter's own order."""
        return self.axis in ((), ((self.leaf_size, 1),)) and self.size == self.leaf_size

    def take(self, leaf: Array) -> Array:
        if self._is_plain:
            return leaf.reshape(self.shape)
        if self.size < self.leaf_size:
            assert self.region is not None
            leaf = leaf.reshape(self.region[0])[self.region[1]]
        x = leaf.reshape([self.axis[i][0] for i in self._order])
        x = x.transpose(np.argsort(self._order).tolist())
        return (jnp.flip(x, self._flipped) if self._flipped else x).reshape(self.shape)

    def add(self, x: Array, leaf: Array | None, shape: Sequence[int]) -> Array:
        """Adds `x` into its place in `leaf`, where None stands for zeros of `shape`."""
        if self._is_plain and leaf is None:
            return x.reshape(shape)
        x = x.reshape([n for n, _ in self.axis])
        x = (jnp.flip(x, self._flipped) if self._flipped else x).transpose(self._order)
        if self.size == self.leaf_size:
            return x.reshape(shape) if leaf is None else leaf + x.reshape(shape)
        assert self.region is not None
        grid, slices = self.region
        leaf = jnp.zeros_like(x, shape=grid) if leaf is None else leaf.reshape(grid)
        x = x.reshape([part.stop - part.start for part in slices])
        return leaf.at[slices].add(x).reshape(shape)


def transposed(layout: Layout) -> Layout | None:
    """Returns a stack of kernels with its inputs and its outputs exchanged."""
    axes = digits.regroup(layout.axis, layout.shape)
    if axes is None:
        return None
    mirror = make(
        layout.leaf, layout.leaf_size, layout.offset, axes[0], axes[2], axes[1]
    )
    imag = layout.imag and transposed(layout.imag)
    return mirror and dataclasses.replace(mirror, imag=imag)


def make(leaf: int, leaf_size: int, offset: int, *axes: Axis) -> Layout | None:
    """Returns the layout with these axes, unless it repeats or scatters entries."""
    shape = tuple(map(digits.size, axes))
    layout = Layout(leaf, leaf_size, offset, digits.merge(*axes), shape)
    return layout if layout.region else None


def tile(layouts: Sequence[Layout]) -> bool:
    """Returns whether the layouts cover each entry of their parameter exactly once."""
    size = layouts[0].leaf_size
    if sum(layout.size for layout in layouts) != size:
        return False
    if len(layouts) == 1:
        return True
    covered = np.zeros(size, bool)
    for layout in layouts:
        assert layout.region is not None
        covered.reshape(layout.region[0])[layout.region[1]] = True
    return bool(covered.all())
