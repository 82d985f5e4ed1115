"""Builds the preconditioners from the factors.

Every factor is divided by its mean eigenvalue, damped, and raised to the power that its
layer's direction asks for.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factor, Factors
from kfac_lite._kfac import stacks
from kfac_lite._kfac.matrices import Matrices, looked_up, sums_by
from kfac_lite._kfac.stacks import Stack
from kfac_lite._kfac.state import Cache, Estimates
from kfac_lite.linalg._common import (
    add_diagonal,
    adjoint,
    end_to_end,
    join,
    nonzero,
    pad,
    pseudo_power,
    wants_full_precision,
)

# By the bits of its type, the largest mean diagonal of a root that cannot overflow the
# step's norm. In float32, damping of 1e-12 stays below it.
_LARGEST_ROOT = {32: 1.5e6, 64: 1e35}


class Damped(NamedTuple):
    """What is added to the diagonal of a normalised factor, and to that of its inverse.

    Each is a number, a vector over the matrices, or such a vector for each axis.
    """

    factor: Any
    inverse: Any = 0.0


# It is given the estimates, and the geometric mean of the mean eigenvalues of each
# matrix's factors.
Damping = Callable[[Estimates, Array], Damped]


class _Side(NamedTuple):
    """One factor of each matrix in a stack. A split one is solved piece by piece."""

    stack: Stack
    axis: int

    @property
    def factor(self) -> Factor:
        return self.stack.sides[self.axis]

    @property
    def width(self) -> int:
        return self.factor.width or self.factor.size

    @property
    def pieces(self) -> int:
        return self.stack.count * self.factor.pieces

    @property
    def form(self) -> tuple[bool, bool, bool, Any]:
        """Whether it is inverted, needs a symmetric root and is diagonal; its type."""
        direction = self.stack.direction
        inverts = direction.powers[self.axis] == -1
        # An inverse is RᵀR for any root R, and whitening also applies both R and Rᵀ.
        symmetric = not (inverts or direction.whitened)
        return inverts, symmetric, self.factor.diagonal, self.stack.dtype

    @property
    def sizes(self) -> np.ndarray:
        """The size of each piece, without its padding."""
        whole = self.stack.each(lambda block: block.dims[self.axis])[:, None]
        return (
            (whole - self.width * np.arange(self.factor.pieces))
            .clip(0, self.width)
            .ravel()
        )


def invert(
    matrices: Matrices, estimates: Estimates, old: Cache, damping: Damping, due: Array
) -> tuple[Cache, Array]:
    """Returns the new cache, and for each layer whether its factorisation failed.

    A matrix whose factorisation fails keeps its preconditioner, or gets the identity.
    Below, a *table* has a number for each axis and each matrix.
    """
    plan, devices = matrices.plan, matrices.devices
    layout = jnp.where(due, stacks.fingerprint(plan.stacks), old.layout)
    if not (calls := _calls(plan.stacks)):
        return old._replace(layout=layout), jnp.zeros(len(plan.directions), bool)
    sizes = matrices.table(lambda block, axis: block.dims[axis]).astype(plan.dtype)
    numbers = np.arange(sizes.size).reshape(sizes.shape)
    places = [
        np.concatenate(
            [
                numbers[x.axis, matrices.spans[x.stack]].repeat(x.factor.pieces)
                for x in call
            ]
        )
        for call in calls
    ]
    used = np.isin(numbers, np.concatenate(places))

    def mean_diagonals(traces: Sequence[Array]) -> Array:
        sums = sums_by(jnp.concatenate(traces), np.concatenate(places), sizes.size)
        return sums.reshape(sizes.shape) / np.maximum(sizes, 1) + ~used

    factors = [_joined(call, estimates.factors, matrices) for call in calls]
    means = mean_diagonals([*map(kronecker.trace, factors)])
    # Roots come first, so that their product cannot overflow.
    curvature = (means ** (1 / np.maximum(used.sum(0), 1).astype(plan.dtype))).prod(0)
    added, floor = (
        jnp.broadcast_to(x, sizes.shape) for x in damping(estimates, curvature)
    )
    # A step that is rescaled anyway must not underflow under heavy damping.
    total = 1 if plan.options.rule.natural else 1 + added
    # A layer with no curvature yet gets the identity: zeros, damped by 1.
    scale = jnp.where(curvature == 0, 0, 1 / nonzero(means * total))
    added = jnp.where(curvature == 0, 1, added / total)
    # An inverse that is stored in half precision must stay positive.
    rounding = matrices.table(lambda block, _: plan.rounding(block)).astype(plan.dtype)
    floor += rounding / nonzero(added) if rounding.any() else 0
    table = jnp.stack([scale, added, floor], -1).reshape(-1, 3)

    solved = []
    for call, x, own in zip(calls, factors, places):
        solve = functools.partial(_solve, plan.options.inverse, *call[0].form[:2])
        true = np.concatenate([side.sizes for side in call]).astype(np.int32)
        solved.append(devices.map_factors(solve, x, true, looked_up(table, own)))
    # A solver that fails fills its whole result with NaN.
    limits = matrices.table(lambda x, _: _LARGEST_ROOT[jnp.finfo(x.dtype).bits])
    roots = mean_diagonals([traces for _, traces in solved])
    good = ((roots < limits.astype(plan.dtype)) | ~used).all(0)
    stale = old.layout != layout
    replaced = due & (good | stale)

    inverses: dict[str, Factors] = {name: {} for name in old.inverses}
    for call, (x, _), own in zip(calls, solved, places):
        x = jnp.where(
            kronecker.each(looked_up(good, own % len(good)), x), x, _identity(x)
        )
        for side, span in zip(call, end_to_end([side.pieces for side in call])):
            kept = old.inverses[side.stack.name][side.factor.name]
            new = x[span, *[slice(side.width)] * (x.ndim - 1)].reshape(kept.shape)
            chosen = kronecker.each(replaced[matrices.spans[side.stack]], kept)
            new = jnp.where(chosen, new.astype(kept.dtype), kept)
            inverses[side.stack.name][side.factor.name] = devices.cache(new)
    curvatures = jnp.where(replaced, jnp.where(good, means.prod(0), 0), old.curvatures)
    layers = matrices.each(plan.position.__getitem__)
    failed = sums_by(~good, layers, len(plan.directions)) > 0
    return Cache(layout, inverses, devices.cache(curvatures)), failed


def _calls(arranged: Sequence[Stack]) -> list[list[_Side]]:
    """Returns the sides that share a call of the solver, the widest of each first."""
    sides = [_Side(x, i) for x in arranged if not x.direction.ekfac for i in x.axes]

    def work(call: list[_Side]) -> float:
        pieces, width = sum(x.pieces for x in call), max(x.width for x in call)
        if call[0].factor.diagonal:
            return pieces * width
        return pieces * width**2 * (width + stacks.traffic())

    lots = [[x] for x in sorted(sides, key=lambda x: -x.width)]
    return stacks.join_lots(lots, lambda x: x[0].form, work, stacks.overhead())


def _joined(
    call: Sequence[_Side], factors: Mapping[str, Factors], matrices: Matrices
) -> Array:
    """Returns the pieces of these sides' factors, padded to one width."""

    def one(side: _Side, block: Block) -> Array:
        factor, own = side.factor, factors[block.name]
        x = (kronecker.with_bias(own) if factor.name == "A" else own)[factor.name]
        if factor.width:
            x = pad(x, factor.shape(1)[1:]).reshape(-1, factor.width, factor.width)
        elif x.ndim == 4:
            size = block.dims[side.axis]
            x = kronecker.block_diagonal(x)[:, :size, :size]
        return matrices.devices.factors(pad(x, [call[0].width] * (x.ndim - 1)))

    return matrices.devices.factors(
        join([one(x, b) for x in call for b in x.stack.blocks])
    )


def _solve(
    method: str, inverts: bool, symmetric: bool, x: Array, sizes: Array, numbers: Array
) -> tuple[Array, Array]:
    """Returns each damped piece's inverse or inverse root, and that root's trace."""
    scale, damping, floor = numbers.astype(x.real.dtype).T
    padding = jnp.arange(x.shape[1])[None] >= sizes[:, None]
    x = kronecker.with_ones(x * kronecker.each(scale, x), padding)
    root = x = _root(method, symmetric, x, damping)
    if inverts and x.ndim == 2:
        x = x * x + floor[:, None]
    elif inverts:
        # An approximate root has no more digits than the tensor cores do.
        rough = method in ("auto", "newton_schulz") and not wants_full_precision()
        x = jnp.matmul(adjoint(x), x, precision="high" if rough else "highest")
        x = add_diagonal(x, floor)
    return x, kronecker.trace(root)


def _root(method: str, symmetric: bool, x: Array, damping: Array) -> Array:
    """Returns R, which is ``(x + damping I) ** -0.5``, or NaN where that fails.

    Unless it must be `symmetric`, any matrix with the same ``RᵀR`` will do.
    """
    if x.ndim == 2:
        return pseudo_power(x.real + damping[:, None], -0.5).astype(x.dtype)
    by_eigh = functools.partial(linalg.power, exponent=-0.5)
    quick = linalg.quick_inverse_root
    # Each method has what a CPU runs, and what an accelerator does.
    exact: Any = linalg.inverse_cholesky, linalg.inverse_cholesky
    if symmetric:
        exact = by_eigh, functools.partial(linalg.inverse_root, method="newton_schulz")
    # A GPU runs a step of matrix products alone without waiting for the host.
    cpu, other = {
        "cholesky": exact,
        "newton_schulz": (quick, quick),
        "auto": (exact[0], quick),
    }.get(method, (by_eigh, by_eigh))
    half = x.dtype == jnp.float32 and not wants_full_precision() and other is quick
    cuda = functools.partial(quick, dtype=jnp.float16) if half else other
    by_platform = {"cpu": cpu, "cuda": cuda, "default": other}
    return jax.lax.platform_dependent(
        **{k: functools.partial(f, x, damping=damping) for k, f in by_platform.items()}
    )


def _identity(like: Array) -> Array:
    ones = jnp.ones(like.shape[: max(like.ndim - 1, 2)], bool)
    return kronecker.with_ones(jnp.zeros_like(like), ones)
