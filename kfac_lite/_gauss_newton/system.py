"""The damped Gauss-Newton system of one batch, solved where it is smaller.

With J for the Jacobian of the residuals, ``(JᵀJ + λ)⁻¹ Jᵀ r = Jᵀ (J Jᵀ + λ)⁻¹ r``. A
metric ``K = (W Wᵀ)⁻¹`` takes the place of the identity by putting ``J W`` for J.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from kfac_lite import _sharding, linalg
from kfac_lite._gauss_newton import float64, gram, rows
from kfac_lite._gauss_newton.rows import Rows
from kfac_lite._gauss_newton.whitening import Request, whiten
from kfac_lite._tracing.subsample import scramble
from kfac_lite.linalg._common import matmul, nonzero

_COPIES = 8


class System:
    """``JᵀJ`` or ``J Jᵀ``, whichever is smaller.

    Its methods take and return vectors of parameters, as `Rows.join` makes them.

    Args:
        scales, request: W is the diagonal `scales`, times the whitening requested. An
            entry that is frozen has a scale of 0.

    Attributes:
        trace: That of the matrix.
        least: The damping below which rounding takes its place.
    """

    def __init__(self, source: Rows, scales: Array, request: Request) -> None:
        self._rows, self._users_x64 = source, jax.enable_x64.value
        self._of_residuals = source.count <= rows.size(source.like)
        self._build(scales, request)

    @float64.enabled
    def _build(self, scales: Array, request: Request) -> None:
        source = self._rows
        self._dtype = dtype = float64.solve_dtype(source.dtype)
        self._scales = scales.astype(dtype)
        self._shapes = {i: x.shape for i, x in source.layered.items()}
        own = {i: x.real.astype(dtype) for i, x in source.split(scales).items()}
        parts = [
            dataclasses.replace(
                x, scales={i: own[i] for i in x.block.leaves}, dtype=dtype
            )
            for x in source.parts
        ]
        self._parts, self._whitening = whiten(source, parts, self._scales, request)
        self._jacobian: Array | None = None
        self._jacobian = j = self._small_jacobian()
        if j is not None:
            self._matrix = gram.of_rows(j if self._of_residuals else j.T)
        else:
            self._matrix = self._gram() if self._of_residuals else self._gauss_newton()
        self._residuals = source.residuals.astype(dtype)
        self._pulled = self._pull(self._residuals)

        # Rounding moves the eigenvalues of J Jᵀ by about eps times its trace. Among the
        # parameters each has a floor of its own, so a large column swamps no small one.
        diagonal, eps = self._matrix.diagonal(), jnp.finfo(dtype).eps
        self._trace = diagonal.sum()
        self._floors = eps * len(diagonal) ** 0.5 * diagonal * (not self._of_residuals)
        least = jnp.min(self._floors, where=diagonal > 0, initial=jnp.inf)
        self._least = least = jnp.where(
            self._of_residuals | (self._trace == 0), eps * self._trace, least
        )
        self.trace, self.least = (x.astype(source.dtype) for x in (self._trace, least))

    @float64.enabled
    def factor(self, damping: Array) -> Array:
        """Returns the damped matrix's Cholesky factor, which is NaN if that fails."""
        damped = self._matrix + jnp.diag(self._floors + damping.astype(self._dtype))
        # The matrix is symmetric, and its transpose has the layout that LAPACK wants.
        return jax.lax.linalg.cholesky(damped.T, symmetrize_input=False)

    @float64.enabled
    def solve(
        self, factor: Array, damping: Array, gradient: Array, last: Array
    ) -> Array:
        """Returns ``(JᵀJ + λ K)⁻¹ (gradient + λ K last)``."""
        return self._solve(_by_cholesky(factor), damping, gradient, last)

    @float64.enabled
    def solve_singular(self, damping: Array, gradient: Array, last: Array) -> Array:
        """The same by the pseudo-inverse, for when the factorisation has failed."""
        values, vectors = linalg.eigh(self._matrix)
        inverses = jnp.where(values > 0, 1 / nonzero(values + damping), 0)

        def inverse(x: Array) -> Array:
            return matmul(vectors, inverses * matmul(x, vectors))

        return self._solve(inverse, damping, gradient, last)

    @float64.enabled
    def fit(self, factor: Array, residuals: Array) -> Array:
        """Returns ``(JᵀJ + λ K)⁻¹ Jᵀ residuals``."""
        r, inverse = residuals.astype(self._dtype), _by_cholesky(factor)
        found = self._pull(inverse(r)) if self._of_residuals else inverse(self._pull(r))
        return self._step(found)

    @float64.enabled
    def roughness(self) -> Array:
        """Returns about 1 or more if the residuals are noise, and 0 if they are smooth.

        It is what the closest fit leaves of them, over what it leaves of the easiest of
        several copies with random signs.
        """
        r, inverse = self._residuals, _by_cholesky(self.factor(10 * self._least))
        # A sign follows the residual's leading digits, so that an example which was
        # drawn twice does not contradict itself.
        digits = jax.lax.bitcast_convert_type(r.astype(jnp.float32), jnp.uint32) >> 12
        bits = scramble(digits)
        flips = (bits >> jnp.arange(_COPIES, dtype=jnp.uint32)[:, None]) % 2 == 0

        def left(r: Array) -> Array:
            if self._of_residuals:
                return r @ inverse(r)
            pulled = self._pull(r)
            return r @ r - pulled @ inverse(pulled)

        found = jax.vmap(left)(jnp.vstack([r, jnp.where(flips, -r, r)]))
        return (found[0] / found[1:].min()).astype(self._rows.dtype)

    def _solve(
        self,
        inverse: Callable[[Array], Array],
        damping: Array,
        gradient: Array,
        last: Array,
    ) -> Array:
        # A small damping magnifies the gradient's rounding. So as much of the gradient
        # as can be is written as Jᵀ r, and the rest counts only if it is no rounding.
        g, pulled, r = self._gradient(gradient), self._pulled, self._residuals
        share = jnp.sum(g * jnp.sign(pulled)) / nonzero(jnp.abs(pulled).sum())
        largest = jnp.sqrt((self._trace + self._whitening.trace) * jnp.sum(r * r))
        rounding = 16 * jnp.finfo(self._rows.dtype).eps * largest
        rest = g - share * pulled
        rest = jnp.where(jnp.linalg.norm(rest) < rounding * jnp.abs(share), 0, rest)
        damping = damping.astype(self._dtype)
        last = last * (self._scales > 0) / nonzero(self._scales)
        rest = rest / damping + self._whitening.undo_step(last)
        if not self._of_residuals:
            return self._step(inverse(share * pulled + damping * rest))
        return self._step(self._pull(inverse(share * r - self._push(rest))) + rest)

    def _step(self, x: Array) -> Array:
        """Returns ``W x``, in the model's precision."""
        return (self._whitening.step(x) * self._scales).astype(self._rows.dtype)

    def _gradient(self, x: Array) -> Array:
        """Returns ``Wᵀ x``."""
        return self._whitening.gradient(x * self._scales)

    def _push(self, x: Array) -> Array:
        """Returns ``J W x``."""
        if self._jacobian is not None:
            return matmul(self._jacobian, x)
        if self._has_only_layers:
            return jax.linear_transpose(self._pull, self._residuals)(x)[0]
        return self._forward(self._step(x), self._rows.like)

    def _pull(self, r: Array) -> Array:
        """Returns ``Wᵀ Jᵀ r``."""
        if self._jacobian is not None:
            return matmul(r, self._jacobian)
        if self._has_only_layers:
            return gram.pull(self._parts, self._shapes, r)
        return self._gradient(self._backward(r, self._rows.like))

    def _forward(self, x: Array, like: Any) -> Array:
        """Returns ``J x`` by running the model, for a vector over these leaves."""
        step = rows.leaves(x, like)
        with jax.enable_x64(self._users_x64):
            found = self._rows.push(step)
        return found.astype(self._dtype)

    def _backward(self, r: Array, like: Any) -> Array:
        """Is the transpose of `_forward`."""
        r = r.astype(self._rows.dtype)
        with jax.enable_x64(self._users_x64):
            found = self._rows.pull(r)
        return rows.vector(found, like).astype(self._dtype)

    @functools.cached_property
    def _has_only_layers(self) -> bool:
        """Whether the layers' rows give J's products, in float64 and with no model."""
        source = self._rows
        alone = not (source.axes or _sharding.mesh_of(self._parts))
        held = all(x.block.kind == "dense" or not x.block.kernel for x in self._parts)
        return (
            alone
            and held
            and source.shared is None
            and len(source.layered) == len(source.like)
        )

    @property
    def _plain_scales(self) -> Array:
        return self._scales[rows.size(self._rows.layered) :][
            : rows.size(self._rows.plain)
        ]

    def _plain_jacobian(self) -> Array | None:
        columns = self._rows.plain_rows
        return None if columns is None else columns * self._plain_scales

    def _small_jacobian(self) -> Array | None:
        """Returns J W if it is small, to spare `solve` its passes through the model."""
        source, plain = self._rows, self._plain_jacobian()
        if source.axes or (source.plain and plain is None):
            return None
        found = [] if plain is None else [plain]
        if self._parts:
            if (own := gram.jacobian_of(self._parts, self._shapes)) is None:
                return None
            own = jax.lax.optimization_barrier(own)
            if (q := source.shared) is not None:
                true = source.map(self._pull, q.T)[:, : own.shape[1]]
                own += matmul(q, true - matmul(q.T, own))
            found.insert(0, own)
        idle = rows.size(source.like) - sum(x.shape[1] for x in found)
        return jnp.hstack(
            found + [jnp.zeros((source.count, idle), self._dtype)] * (idle > 0)
        )

    def _gram(self) -> Array:
        source = self._rows
        total = jnp.zeros((source.count,) * 2, self._dtype)
        if self._parts:
            total = gram.of_residuals(
                self._parts, self._shapes, source.axes, self._dtype
            )
        if (columns := self._plain_jacobian()) is not None:
            total += gram.of_rows(columns)
        elif plain := source.plain:
            squares = self._plain_scales**2
            total += source.for_each_unit(
                lambda r: self._forward(squares * self._backward(r, plain), plain),
                source.count,
            )
        if (q := source.shared) is not None:
            # The rows lack what passes through the shared sums, which lies along q. So
            # they are projected off q, and products with J itself fill that part in.
            true = source.map(lambda x: self._push(self._pull(x)), q.T).T
            missing = true - matmul(total, q)
            missing -= matmul(q, matmul(q.T, missing)) / 2
            total += matmul(missing, q.T) + matmul(q, missing.T)
        return total

    def _gauss_newton(self) -> Array:
        source = self._rows
        size, first = rows.size(source.like), rows.size(source.layered)
        total = jnp.zeros((size, size), self._dtype)
        if self._parts:
            q = source.shared
            own, lost = gram.of_parameters(self._parts, self._shapes, source.axes, q)
            if q is not None:
                true = source.map(self._pull, q.T)[:, :first]
                own += matmul(true.T, true) - matmul(lost, lost.T)
            total = jnp.pad(own.astype(self._dtype), (0, size - first))
        if (columns := self._plain_jacobian()) is not None:
            found = source.map(self._pull, columns.T)
            # A scatter over a whole array has no indices, which crashes jax 0.11.
            for axis, x in enumerate([found, found.T]):
                total = jax.lax.dynamic_update_slice_in_dim(total, x, first, axis)
        return total


def _by_cholesky(factor: Array) -> Callable[[Array], Array]:
    return functools.partial(cho_solve, (factor, True))
