"""The damped Gauss-Newton system of one batch, solved where it is smaller.

With J for the Jacobian of the residuals, ``(JᵀJ + λ)⁻¹ Jᵀ r = Jᵀ (J Jᵀ + λ)⁻¹ r``.
"""

import functools
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _blocks, _sharding, linalg, parallel
from kfac_lite._curvature import gram, jacobian, mapped
from kfac_lite._curvature.jacobian import Structure
from kfac_lite._optimizer.exact.quadratic import Quadratic
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._tracing.jaxprs import shape_of, unpack
from kfac_lite._tracing.loss import Call
from kfac_lite.linalg._common import matmul, nonzero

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

    def __init__(
        self, plan: Plan, call: Call, model: Quadratic, moves: Mapping[int, Array]
    ) -> None:
        assert plan.model is not None
        self._plan, self._model, self._moves = plan, model, moves
        self._axes = plan.options.axes
        blocks = _blocks.build(plan.model.layers, call.params, None)
        self._structure = structure = Structure.of(plan.model, blocks, call)
        self._devices = parallel.sum(1, self._axes)

        self._parts = []
        for block, places in structure.places(
            model.inputs, model.roots, self._axes
        ).items():
            places = [x._replace(arrays=self._gathered(x.arrays)) for x in places]
            through = structure.layers[block].map
            pull = through and _sharding.replicated(
                mapped.pullback(block, through, model.inputs)
            )
            self._parts.append(gram.Part.of(block, places, moves, pull))
        own = sorted({i for part in self._parts for i in part.block.leaves})
        self._with_rows, self._plain = own, structure.plain
        self._like = {
            i: jax.ShapeDtypeStruct(plan.shapes[i], _blocks.wide_dtype(model.inputs[i]))
            for i in dict.fromkeys([*own, *structure.plain, *plan.shapes])
        }
        self._residuals = self._devices * structure.residuals
        self._of_residuals = self._residuals <= self._size(self._like)
        self._jacobian: Array | None = None
        self._jacobian = j = self._small_jacobian()
        if j is not None:
            self.matrix = matmul(j, j.T) if self._of_residuals else matmul(j.T, j)
        else:
            self.matrix = self._gram() if self._of_residuals else self._gauss_newton()

    def solve(self, gradient: Leaves, more: Leaves, damping: Array) -> Leaves:
        """Returns ``(JᵀJ + λ)⁻¹ (gradient + more)``, or NaN if factorising fails."""
        g, rest = (self._flat(x) for x in (gradient, more))
        if not self._of_residuals:
            found = linalg.solve(self.matrix, g + rest, damping)
        else:
            # Woodbury's identity cancels badly at a small damping. So as much of the
            # gradient as can be is written as Jᵀ r, and only the rest goes through it.
            r = self._joined(self._model.residuals)
            pulled = self._pull(r)
            unit = nonzero(jnp.abs(pulled).max())
            share = matmul(g / unit, pulled / unit) / nonzero(
                jnp.sum((pulled / unit) ** 2)
            )
            rest = (g - share * pulled + rest) / damping
            weights = linalg.solve(self.matrix, share * r - self._push(rest), damping)
            found = self._pull(weights) + rest
        leaves = self._leaves(found, self._like)
        return {i: _sharding.reshard_like(leaves[i], x) for i, x in gradient.items()}

    def _small_jacobian(self) -> Array | None:
        """Returns J if it is small, to spare `solve` its passes through the model."""
        if self._axes or len(self._with_rows) < len(self._like):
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
        if self._parts and (q := self._shared()).size:
            # The rows lack what passes through the shared sums, which lies along q. So
            # they are projected off q, and products with J itself fill that part in.
            true = self._map(
                lambda x: self._push(self._pull(x, self._with_rows), self._with_rows),
                q.T,
            ).T
            missing = true - matmul(total, q)
            missing -= matmul(q, matmul(q.T, missing)) / 2
            total += matmul(missing, q.T) + matmul(q, missing.T)
        plain, count = self._plain, self._size(self._plain)
        if count > self._residuals:
            total += self._columns(
                lambda x: self._push(self._pull(x, plain), plain), self._residuals
            )
        elif count:
            columns = self._columns(functools.partial(self._push, leaves=plain), count)
            total += matmul(columns.T, columns)
        return total

    def _gauss_newton(self) -> Array:
        size, first = self._size(self._like), self._size(self._with_rows)
        total = jnp.zeros((size, size), self._plan.dtype)
        if self._parts:
            q = self._shared()
            both = gram.of_parameters(self._parts, self._shapes, self._axes, q)
            own, lost = both[:, :first], both[:, first:]
            if q.size:
                true = self._map(lambda x: self._pull(x, self._with_rows), q.T)
                own += matmul(true.T, true) - matmul(lost, lost.T)
            total = total.at[:first, :first].set(own)
        if count := self._size(self._plain):
            rows = self._columns(
                lambda x: self._pull(self._push(x, self._plain)), count
            )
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
        given = self._leaves(x, self._like if leaves is None else leaves)
        return self._joined(self._model.push(given))

    def _pull(self, r: Array, leaves: Collection[int] | None = None) -> Array:
        if self._jacobian is not None:
            return matmul(r, self._jacobian)
        like = self._model.residuals
        parts = map(
            _sharding.reshard_like, jacobian.unflatten(self._own(r), like), like
        )
        return self._flat(self._model.pull(list(parts)), leaves)

    def _flat(self, x: Leaves, leaves: Collection[int] | None = None) -> Array:
        own = (
            x[i] * self._moves[i] for i in (self._like if leaves is None else leaves)
        )
        return jacobian.flatten(_sharding.replicated(list(own))).astype(
            self._plan.dtype
        )

    def _leaves(self, x: Array, leaves: Collection[int]) -> Leaves:
        found = zip(leaves, jacobian.unflatten(x, [self._like[i] for i in leaves]))
        return {i: part * self._moves[i] for i, part in found}

    def _size(self, leaves: Collection[int]) -> int:
        return sum(jacobian.real_size(self._like[i]) for i in leaves)

    @property
    def _shapes(self) -> dict[int, tuple[int, ...]]:
        return {i: self._like[i].shape for i in self._with_rows}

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
