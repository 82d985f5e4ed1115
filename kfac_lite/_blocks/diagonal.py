"""The fallback for vectors and scalars: squared gradients."""

import math

import jax
from jax import Array

from kfac_lite._blocks.base import Block, Factor, Factors
from kfac_lite.linalg._common import abs_square


class Diagonal(Block):
    kind = "diagonal"
    entrywise = True

    @property
    def sides(self) -> tuple[Factor, ...]:
        return (Factor("diagonal", math.prod(self.shape), diagonal=True),)

    def measure_gradient(
        self, gradient: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        squares = self.share * abs_square(self.take({self.leaf: gradient}))
        return {"diagonal": squares.astype(self.dtype)}
