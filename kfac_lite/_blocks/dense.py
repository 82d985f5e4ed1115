"""Dense layers: A ⊗ G, with the bias as one more input."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import accumulators, linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factor, Factors, second_moment
from kfac_lite._tracing.records import Use
from kfac_lite.linalg._common import abs_square, matmul, nonzero

RowFunction = Callable[[Array, Array, Array | None], Any]

# Bounds the memory of rows that have to be built, such as a convolution's patches.
# Past it they are summed in a loop, which makes a GPU wait for the host on every step.
ENTRIES_AT_ONCE = 2**26


class Dense(Block):
    """For rows ``y = Wᵀa + b`` with cotangents g: ``A = mean aaᵀ``, ``G = Σ ggᵀ``."""

    kind = "dense"

    @property
    def sides(self) -> tuple[Factor, ...]:
        assert self.kernel is not None
        _, inputs, outputs = self.kernel.shape
        # A bias does not tip a layer over the limit.
        a = Factor("A", inputs + (self.bias is not None), self.is_wide(inputs))
        return a, Factor("G", outputs, self.is_wide(outputs))

    def zeros(self) -> Any:
        """Returns a list, with the sums for each of the `terms`."""
        sums = {**super().zeros(), "rows": jnp.zeros(self.stack, self.dtype)}
        return [dict(sums) for _ in range(self.terms)]

    def sums_of(self, use: Use, sums: Any) -> Factors:
        return sums[use.term]

    def sum_rows(self, function: RowFunction, use: Use, other: Any, g: Array) -> Any:
        """Sums `function` over the rows on A's side and on G's, and a mask of them.

        Both are ``(groups, rows, n)``. The mask is None if every row counts.
        """
        assert use.inputs is not None
        if use.ragged:
            return _sum_ragged_rows(
                function, use.inputs(other[0]), use.outputs(g), other[1]
            )
        if use.partner is None:
            a, g = use.inputs(other), use.outputs(g)
        else:
            a, g, partner = use.inputs(other[0]), use.outputs(g), other[1]
            if use.follows_partner:
                a = matmul(a, partner)
            else:
                g = matmul(g, partner.mT)
        a, g = self.as_own_rows(use, a, g)
        # Where the kernel is used transposed, the cotangents meet its inputs' axis.
        return function(g, a, None) if use.transposed else function(a, g, None)

    def rows(self, use: Use, other: Any, g: Array) -> tuple[Array, Array]:
        """Returns one call's rows a and g. Its gradient is the sum of ``a gᵀ``."""
        a, g = self.sum_rows(lambda a, g, _: (a, g), use, other, g)
        return self.augmented(use, a), g.astype(self.dtype)

    def as_own_rows(self, use: Use, a: Array, g: Array) -> tuple[Array, Array]:
        """Gives each member the rows that it shares, and a real kernel real rows."""
        a = a.repeat(use.members, 0) if use.members > 1 else a
        if self.is_complex or not (jnp.iscomplexobj(a) or jnp.iscomplexobj(g)):
            return a, g
        if not jnp.iscomplexobj(a):
            return a, (g * use.piece.scale / abs(use.piece.scale)).real
        # The gradient is the real part of a gᵀ, which is a sum over two real rows.
        a, g = a * use.piece.scale / abs(use.piece.scale), g + 0j
        return jnp.concatenate([a.real, -a.imag], 1), jnp.concatenate(
            [g.real, g.imag], 1
        )

    def scale_of(self, use: Use) -> complex:
        """What the use multiplies the kernel by. Real rows hold its phase already."""
        scale = use.piece.scale
        return abs(scale) if scale.imag and not self.is_complex else scale

    def measure(
        self, use: Use, other: Any, g: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        def sums(a: Array, g: Array, mask: Array | None) -> Factors:
            rows = jnp.full(use.groups, g.shape[1]) if mask is None else mask.sum(1)
            return {
                **self._input_moment(use, a, precision),
                "G": second_moment(g, self.factors[1], self.dtype, precision),
                "rows": rows.astype(self.dtype),
            }

        return self.sum_rows(sums, use, other, g)

    def measure_eigenvalues(
        self,
        use: Use,
        other: Any,
        g: Array,
        bases: Factors,
        precision: jax.lax.PrecisionLike,
    ) -> Array:
        """Sums the squares of each row's gradient in the given eigenbases."""

        def squares(x: Array, name: str) -> Array:
            x = linalg.kron_multiply(
                [None, bases.get(name)], x.conj(), transpose=True, precision=precision
            )
            return abs_square(x).astype(self.dtype)

        def sums(a: Array, g: Array, mask: Array | None) -> Array:
            g_squares = self.share * squares(g.astype(self.dtype), "G")
            return self._pair_squares(use, a, squares, g_squares, precision)

        return self.sum_rows(sums, use, other, g)

    def finish(self, sums: Any) -> tuple[Factors, Array]:
        terms = []
        for term in sums:
            rows = jnp.maximum(term["rows"].real, 1)
            a = {k: x / kronecker.each(rows, x) for k, x in term.items() if k[0] == "A"}
            terms.append(a | {"G": term["G"] * self.share})
        weight = jnp.asarray(sum(term["rows"].real.mean() for term in sums))
        return terms[0] if len(terms) == 1 else _merge(terms), weight

    def augmented(self, use: Use, a: Array) -> Array:
        """Returns the rows that the block's matrix, bias included, is applied to."""
        a = a.astype(self.dtype) * self.scale_of(use)
        if self.bias is None:
            return a
        one = use.bias.scale if use.bias else 0
        return jnp.pad(a, [(0, 0), (0, 0), (0, 1)], constant_values=one)

    def _input_moment(
        self, use: Use, a: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        factor, scale = self.factors[0], self.scale_of(use)
        if self.bias is not None and not factor.full:
            rows = self.augmented(use, a)
            return {"A": second_moment(rows, factor, self.dtype, precision)}
        moment = {
            "A": second_moment(a, factor, self.dtype, precision) * abs(scale) ** 2
        }
        if self.bias is None:
            return moment
        # The bias is measured apart: a column of ones would misalign the product.
        one = use.bias.scale if use.bias else 0
        corner = jnp.full((len(a), 1), a.shape[1] * one**2, self.dtype)
        # Fused into the concatenation, each column would be summed by one GPU thread.
        edge = jax.lax.optimization_barrier(a.astype(self.dtype).sum(1)) * (scale * one)
        return moment | {kronecker.BIAS: jnp.concatenate([edge, corner], 1)}

    def _pair_squares(
        self,
        use: Use,
        a: Array,
        squares: Callable[[Array, str], Array],
        g_squares: Array,
        precision: jax.lax.PrecisionLike,
    ) -> Array:
        a_squares = squares(self.augmented(use, a), "A")
        return jnp.einsum("sri,sro->sio", a_squares, g_squares, precision=precision)


def _merge(terms: Sequence[Factors]) -> Factors:
    """Returns the one Kronecker product that has the partial traces of a sum of them.

    Each term's factors are weighted by its trace, so it does not matter how a term
    divides its scale between A and G.
    """
    a = [kronecker.traces(term)["A"] for term in terms]
    g = [kronecker.trace(term["G"]) for term in terms]
    total = nonzero(jnp.asarray(sum(x * y for x, y in zip(a, g))))
    merged = {}
    for name, like in terms[0].items():
        weights = a if name == "G" else [x / total for x in g]
        parts = (
            term[name] * kronecker.each(w, like) for term, w in zip(terms, weights)
        )
        merged[name] = jnp.asarray(sum(parts))
    return merged


def _sum_ragged_rows(function: RowFunction, a: Array, g: Array, sizes: Array) -> Any:
    """Gives each expert the rows that are routed to it, and zeros for the others."""
    ends = jnp.cumsum(sizes)[:, None]

    def mean(chunk: tuple[Array, Array, Array]) -> Any:
        rows, a, g = chunk
        mask = (ends - sizes[:, None] <= rows[None]) & (rows[None] < ends)
        a, g = (jnp.where(mask[..., None], x[None], 0) for x in (a, g))
        return jax.tree.map(lambda x: x / rows.shape[0], function(a, g, mask))

    count, width = a.shape[1], len(sizes) * max(a.shape[2], g.shape[2])
    chunks = jnp.arange(count), a[0], g[0]
    means = accumulators.mean_over_chunks(
        mean, chunks, max(ENTRIES_AT_ONCE // width, 1)
    )
    return jax.tree.map(lambda x: x * count, means)
