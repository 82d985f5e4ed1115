"""Dense layers: A ⊗ G, with the bias as one more input."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks.base import Block, Factor, Factors, second_moment
from kfac_lite._tracing.records import Use


class Dense(Block):
    """For rows ``y = Wᵀa + b`` with cotangents g: ``A = mean aaᵀ``, ``G = Σ ggᵀ``."""

    kind = "dense"

    @property
    def factors(self) -> tuple[Factor, ...]:
        assert self.kernel is not None
        _, inputs, outputs = self.kernel.shape
        # A bias does not tip a layer over the limit.
        a = Factor("A", inputs + (self.bias is not None), inputs > self.limit)
        return a, Factor("G", outputs, outputs > self.limit)

    def zeros(self) -> Factors:
        return {**super().zeros(), "rows": jnp.zeros(self.stack, self.dtype)}

    def sum_rows(
        self, function: Callable[[Array, Array], Any], use: Use, other: Array, g: Array
    ) -> Any:
        """Sums `function` over inputs and cotangents, each ``(groups, rows, n)``."""
        assert use.inputs is not None
        return function(use.inputs(other), use.outputs(g))

    def measure(
        self, use: Use, other: Array, g: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        def sums(a: Array, g: Array) -> Factors:
            return {
                "A": self._input_moment(use, a, precision),
                "G": second_moment(g, self.factors[1].diagonal, precision),
                "rows": jnp.full(use.groups, g.shape[1], self.dtype),
            }

        return self.sum_rows(sums, use, other, g.astype(self.dtype))

    def measure_eigenvalues(
        self,
        use: Use,
        other: Array,
        g: Array,
        bases: Factors,
        precision: jax.lax.PrecisionLike,
    ) -> Array:
        """Sums the squares of each row's gradient in the given eigenbases."""

        def squares(x: Array, name: str) -> Array:
            x = linalg.kron_multiply(
                [None, bases.get(name)], x, transpose=True, precision=precision
            )
            return jnp.square(x)

        def sums(a: Array, g: Array) -> Array:
            return self._pair_squares(use, a, squares, squares(g, "G"), precision)

        return self.sum_rows(sums, use, other, g.astype(self.dtype))

    def finish(self, sums: Factors) -> tuple[Factors, Array]:
        a, rows = sums["A"], sums["rows"]
        a /= jnp.maximum(rows, 1).reshape(-1, *[1] * (a.ndim - 1))
        return {"A": a, "G": sums["G"]}, rows.mean()

    def _input_moment(
        self, use: Use, a: Array, precision: jax.lax.PrecisionLike
    ) -> Array:
        a, diagonal = a.astype(self.dtype), self.factors[0].diagonal
        moment = second_moment(a, diagonal, precision) * use.piece.scale**2
        if self.bias is None or use.bias is None:
            return moment
        # The bias joins afterwards: a column of ones would misalign the product.
        corner = jnp.full((len(a), 1), a.shape[1] * use.bias.scale**2, self.dtype)
        if diagonal:
            return jnp.concatenate([moment, corner], 1)
        # Fused into the concatenation, each column would be summed by one GPU thread.
        edge = jax.lax.optimization_barrier(a.sum(1))
        edge *= use.piece.scale * use.bias.scale
        return jnp.block([[moment, edge[:, :, None]], [edge[:, None], corner[:, None]]])

    def _pair_squares(
        self,
        use: Use,
        a: Array,
        squares: Callable[[Array, str], Array],
        g_squares: Array,
        precision: jax.lax.PrecisionLike,
    ) -> Array:
        a = a.astype(self.dtype) * use.piece.scale
        if self.bias is not None and use.bias is not None:
            a = jnp.pad(a, [(0, 0), (0, 0), (0, 1)], constant_values=use.bias.scale)
        return jnp.einsum(
            "sri,sro->sio", squares(a, "A"), g_squares, precision=precision
        )
