"""The damped Gauss-Newton system of one batch, solved where it is smaller.

With J for the Jacobian of the residuals, ``(JᵀJ + λ)⁻¹ Jᵀ r = Jᵀ (J Jᵀ + λ)⁻¹ r``.
"""

import math
import os
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

from kfac_lite import _blocks, _sharding, parallel
from kfac_lite._curvature import gram, jacobian, mapped
from kfac_lite._curvature.jacobian import Structure
from kfac_lite._optimizer.exact.quadratic import Quadratic
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._tracing.jaxprs import shape_of, unpack
from kfac_lite._tracing.loss import Call
from kfac_lite.linalg._common import add_diagonal, matmul, nonzero

# The matrix, its damped copy and its Cholesky factor may all be alive at once.
_COPIES = 3
# Products that are taken side by side hold about this many of the model's numbers.
_NUMBERS_AT_ONCE = 2**26


def check_size(plan: Plan, call: Call, devices: int) -> None:
    """Refuses a batch whose system does not fit in a device's memory."""
    assert plan.model is not None
    marks = (*plan.model.marks, *plan.model.priors)
    residuals = devices * sum(math.prod(mark.shape) for mark in marks)
    leaves = jax.tree.leaves(call.params)
    parameters = sum(jacobian.real_size(leaves[i]) for i in plan.shapes)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if memory is None and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    largest = math.isqrt((memory or 2**34) // _COPIES // plan.dtype.itemsize)
    if min(residuals, parameters) > largest:
        examples = devices * call.batch.examples * largest // residuals
        raise ValueError(
            f"This batch is too large for `gauss_newton`: it has {residuals:,} "
            f"residuals, and the model {parameters:,} parameters. One of the two must "
            f"be at most {largest:,} to fit in memory. Use a batch of about "
            f"{examples:,} examples, or `adaptive_kfac`."
        )


class System:
    """The Gauss-Newton matrix, in the space of the residuals or of the parameters.

    Vectors of parameters are real, and list the leaves that have layers' rows first.

    Attributes:
        matrix: ``J Jᵀ`` or ``JᵀJ``.
    """

    def __init__(self, plan: Plan, call: Call, model: Quadratic, moves: Leaves) -> None:
        assert plan.model is not None
        self._plan, self._model, self._moves = plan, model, moves
        self._axes = plan.options.axes
        blocks = _blocks.build(plan.model.layers, call.params, None)
        self._structure = structure = Structure.of(plan.model, blocks, call)
        self._devices = parallel.sum(1, self._axes)

        self._parts = []
        places = structure.places(model.inputs, model.roots, self._axes)
        for block, own in places.items():
            through = structure.layers[block].map
            pull = through and _sharding.replicated(
                mapped.pullback(block, through, model.inputs)
            )
            self._parts.append(gram.Part(block, self._gathered(own), moves, pull))
        with_rows = sorted({i for block in places for i in block.leaves})
        self._shapes = {i: plan.shapes[i] for i in with_rows}
        self._like = {
            i: jax.ShapeDtypeStruct(plan.shapes[i], _blocks.wide_dtype(model.inputs[i]))
            for i in dict.fromkeys([*with_rows, *structure.plain, *plan.shapes])
        }
        self._residuals = self._devices * structure.residuals
        self._of_residuals = self._residuals <= self._size(self._like)
        self._jacobian: Array | None = None
        self._jacobian = j = self._small_jacobian()
        if j is not None:
            self.matrix = gram.of_rows(j if self._of_residuals else j.T)
        else:
            self.matrix = self._gram() if self._of_residuals else self._gauss_newton()

    def solve(self, gradient: Leaves, more: Leaves, damping: Array) -> Leaves:
        """Returns ``(JᵀJ + λ)⁻¹ (gradient + more)``, or NaN if factorising fails."""
        g, rest = (self.flat(x) for x in (gradient, more))
        # The matrix is symmetric, and its transpose has the layout that LAPACK wants.
        factor = cho_factor(add_diagonal(self.matrix, damping).T, lower=True)
        if not self._of_residuals:
            found = cho_solve(factor, g + rest)
        else:
            # Woodbury's identity cancels badly at a small damping. So as much of the
            # gradient as can be is written as Jᵀ r, and only the rest goes through it.
            r = self._joined(self._model.residuals)
            pulled = self._pull(r)
            share = jnp.sum(g * jnp.sign(pulled)) / nonzero(jnp.abs(pulled).sum())
            rest = (g - share * pulled + rest) / damping
            weights = cho_solve(factor, share * r - self._push(rest))
            found = self._pull(weights) + rest
        leaves = self._leaves(found, self._like)
        return {i: _sharding.reshard_like(leaves[i], x) for i, x in gradient.items()}

    def flat(self, x: Leaves, leaves: Collection[int] | None = None) -> Array:
        """Returns a vector over these leaves or over all, with 0 for frozen ones."""
        own = [x[i] * self._moves[i] for i in leaves or self._like]
        return jacobian.flatten(_sharding.replicated(own)).astype(self._plan.dtype)

    def _small_jacobian(self) -> Array | None:
        """Returns J if it is small, to spare `solve` its passes through the model."""
        if self._axes or len(self._shapes) < len(self._like):
            return None
        if (rows := gram.jacobian_of(self._parts, self._shapes)) is None:
            return None
        rows = jax.lax.optimization_barrier(rows.astype(self._plan.dtype))
        if (q := self._shared()).size:
            rows += matmul(q, self._map(self._pull, q.T) - matmul(q.T, rows))
        return rows

    def _gram(self) -> Array:
        total = jnp.zeros((self._residuals,) * 2, self._plan.dtype)
        if self._parts:
            total = gram.of_residuals(
                self._parts, self._shapes, self._axes, total.dtype
            )
        plain = self._structure.plain
        if (count := self._size(plain)) > self._residuals:
            total += self._columns(
                lambda x: self._push(self._pull(x, plain), plain), self._residuals
            )
        elif count:
            total += gram.of_rows(
                self._columns(lambda x: self._push(x, plain), count).T
            )
        if self._parts and (q := self._shared()).size:
            # The rows lack what passes through the shared sums, which lies along q. So
            # they are projected off q, and products with J itself fill that part in.
            true = self._map(lambda x: self._push(self._pull(x)), q.T).T
            missing = true - matmul(total, q)
            missing -= matmul(q, matmul(q.T, missing)) / 2
            total += matmul(missing, q.T) + matmul(q, missing.T)
        return total

    def _gauss_newton(self) -> Array:
        size, first = self._size(self._like), self._size(self._shapes)
        total = jnp.zeros((size, size), self._plan.dtype)
        if self._parts:
            q = self._shared()
            both = gram.of_parameters(self._parts, self._shapes, self._axes, q)
            own, lost = both[:, :first], both[:, first:]
            if q.size:
                true = self._map(self._pull, q.T)[:, :first]
                own += matmul(true.T, true) - matmul(lost, lost.T)
            total = total.at[:first, :first].set(own)
        plain = self._structure.plain
        if count := self._size(plain):
            rows = self._columns(lambda x: self._pull(self._push(x, plain)), count)
            span = slice(first, first + count)
            total = total.at[span].set(rows).at[:, span].set(rows.T)
        return total

    def _shared(self) -> Array:
        """Returns an orthonormal basis of what the shared sums do to the residuals."""
        structure, model = self._structure, self._model
        if not (count := sum(map(jacobian.real_size, structure.sums.values()))):
            return jnp.zeros((self._residuals, 0), self._plan.dtype)
        push = structure.moved_by_sums(model.inputs, model.roots, self._axes)
        columns = self._columns(
            lambda x: self._joined(push(self._own(x))), count * self._devices
        )
        if len(columns) == 1:
            return columns.T / nonzero(jnp.linalg.norm(columns))
        return jnp.linalg.qr(columns.T)[0]

    def _push(self, x: Array, leaves: Collection[int] | None = None) -> Array:
        """Returns ``J x``, for a vector over these leaves or over all."""
        if self._jacobian is not None:
            return matmul(self._jacobian, x)
        given = self._leaves(x, leaves or self._like)
        return self._joined(self._model.push(given))

    def _pull(self, r: Array, leaves: Collection[int] | None = None) -> Array:
        if self._jacobian is not None:
            return matmul(r, self._jacobian)
        like = self._model.residuals
        parts = map(
            _sharding.reshard_like, jacobian.unflatten(self._own(r), like), like
        )
        return self.flat(self._model.pull(list(parts)), leaves)

    def _leaves(self, x: Array, leaves: Collection[int]) -> Leaves:
        found = zip(leaves, jacobian.unflatten(x, [self._like[i] for i in leaves]))
        return {i: part * self._moves[i] for i, part in found}

    def _size(self, leaves: Collection[int]) -> int:
        return sum(jacobian.real_size(self._like[i]) for i in leaves)

    def _joined(self, residuals: list[Array]) -> Array:
        own = jacobian.flatten(_sharding.replicated(residuals))
        return self._gathered(own).astype(self._plan.dtype)

    def _gathered(self, tree: Any) -> Any:
        """Joins the devices' residuals, along the first axis."""
        if not self._axes:
            return tree
        tree = _sharding.vary(tree, _sharding.checked(self._axes))
        return jax.lax.all_gather(tree, self._axes, tiled=True, to="invarying")

    def _own(self, x: Array) -> Array:
        """Undoes `_gathered`."""
        return (
            x.reshape(self._devices, -1)[jax.lax.axis_index(self._axes)]
            if self._axes
            else x
        )

    def _columns(self, function: Any, count: int) -> Array:
        """Applies a function to each unit vector, and returns a row for each."""
        return self._map(
            lambda i: function(jax.nn.one_hot(i, count, dtype=self._plan.dtype)),
            jnp.arange(count),
        )

    def _map(self, function: Any, xs: Array) -> Array:
        assert self._plan.model is not None
        results = (
            x for eqn in unpack(self._plan.model.jaxpr)[0].eqns for x in eqn.outvars
        )
        numbers = sum(math.prod(shape_of(x)) for x in results) + self._size(self._like)
        turns = -(-len(xs) * numbers // _NUMBERS_AT_ONCE)
        if turns == 1:
            return jax.vmap(function)(xs)
        # Equal turns spare compiling a shorter last one.
        size = -(-len(xs) // turns)
        padded = xs[np.arange(len(xs) + -len(xs) % size) % len(xs)]
        return jax.lax.map(function, padded, batch_size=size)[: len(xs)]
