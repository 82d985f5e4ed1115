"""The fallback for matrices: Tensor Normal Training (Ren and Goldfarb, 2021)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factor, Factors, second_moment


class Tnt(Block):
    """One factor an axis: the gradient contracted with itself over the others."""

    kind = "tnt"

    @property
    def sides(self) -> tuple[Factor, ...]:
        return tuple(
            Factor(f"axis{i}", n, self.is_wide(n))
            for i, n in enumerate(self.shape)
            if n > 1
        )

    def measure_gradient(
        self, gradient: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        x = self.take({self.leaf: gradient}) * self.share**0.5
        return {
            f.name: second_moment(
                jnp.moveaxis(x, axis, -1).reshape(1, -1, f.size), f, x.dtype, precision
            )
            for axis, f in enumerate(self.factors, 1)
        }

    def finish(self, sums: Factors) -> tuple[Factors, Array]:
        # Each factor takes a root of the scale, as the whole of it could overflow.
        roots = [kronecker.trace(x).sum() ** (1 / len(sums)) for x in sums.values()]
        scale = linalg.tnt_scale([root.reshape(1, 1) for root in roots])
        return super().finish({name: x * scale for name, x in sums.items()})


class FoldedTnt(Tnt):
    """Takes its weight for a matrix. Each factor is named after the axes that it joins.

    A convolution trains worse if each side of its window has a factor of its own.
    """

    @property
    def sides(self) -> tuple[Factor, ...]:
        if len(axes := super().sides) == 1:
            return axes
        rows = squarest_split([axis.size for axis in axes])

        def join(axes: Sequence[Factor]) -> Factor:
            size = math.prod(axis.size for axis in axes)
            return Factor("_".join(x.name for x in axes), size, self.is_wide(size))

        return join(axes[:rows]), join(axes[rows:])


def squarest_split(dims: Sequence[int]) -> int:
    """Returns how many leading axes to take as rows, to make the squarest matrix."""
    return min(
        range(1, len(dims)), key=lambda i: math.prod(dims[:i]) + math.prod(dims[i:])
    )
