"""Builds the preconditioners from the factors.

Every factor is divided by its mean eigenvalue, damped, and raised to the power that its
layer's direction asks for.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factors
from kfac_lite._kfac.devices import Devices
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.stacks import Stack, fingerprint
from kfac_lite._kfac.state import Cache, Estimates
from kfac_lite.linalg._common import (
    add_diagonal,
    adjoint,
    join,
    matmul,
    nonzero,
    pad,
    pseudo_power,
    wants_full_precision,
)


class Damped(NamedTuple):
    """What is added to the diagonal of a normalised factor, and to that of its inverse."""

    factor: Any
    inverse: Any = 0.0


# Says how one factor of each matrix is damped. It is given the estimates, the stack, the
# factor's axis, and the geometric mean of the mean eigenvalues of each matrix's factors.
Damping = Callable[[Estimates, Stack, int, Array], Damped]

# By the bits of its type, the largest mean diagonal of a root that cannot overflow the
# step's norm. In float32, damping of 1e-12 stays below it.
_LARGEST_ROOT = {32: 1.5e6, 64: 1e35}


def invert(
    plan: Plan,
    devices: Devices,
    estimates: Estimates,
    old: Cache,
    damping: Damping,
    due: Array,
) -> tuple[Cache, Array]:
    """Returns the new cache, and for each layer whether its factorisation failed.

    A matrix whose factorisation fails keeps its preconditioner, or gets the identity.
    """
    new = Cache(jnp.where(due, fingerprint(plan.stacks), old.layout), {}, {})
    stale, failed = old.layout != new.layout, jnp.zeros(len(plan.directions), bool)
    for stack in (x for x in plan.stacks if not x.direction.ekfac):
        factors = [_stacked(stack, x, estimates.factors, devices) for x in stack.axes]
        means = [
            kronecker.trace(x) / _sizes(stack, i) for i, x in zip(stack.axes, factors)
        ]
        # Roots come first, so that their product cannot overflow.
        curvature = math.prod(x ** (1 / len(means)) for x in means)
        found, good = {}, jnp.ones(stack.count, bool)
        for axis, factor, mean in zip(stack.axes, factors, means):
            damped = damping(estimates, stack, axis, curvature)
            added, floor = (jnp.full_like(mean, x) for x in damped)
            # A step that is rescaled anyway must not underflow under heavy damping.
            total = 1 if plan.options.rule.natural else 1 + added
            # A layer with no curvature yet gets the identity: zeros, damped by 1.
            scale = jnp.where(curvature == 0, 0, 1 / nonzero(mean) / total)
            added = jnp.where(curvature == 0, 1, added / total)
            found[stack.sides[axis].name], sound = _power(
                plan.options.inverse, devices, stack, axis, factor, scale, added, floor
            )
            good &= sound

        def chosen(x: Array, old: Array, good: Array = good) -> Array:
            kept = jnp.where(stale, _identity(old), old)
            x = jnp.where(kronecker.each(due & good, x), x.astype(old.dtype), kept)
            return devices.cache(x)

        new.inverses[stack.name] = jax.tree.map(chosen, found, old.inverses[stack.name])
        kept = jnp.where(stale, 0, old.curvatures[stack.name])
        curvature = jnp.where(due & good, math.prod(means), kept)
        new.curvatures[stack.name] = devices.cache(curvature)
        layers = stack.each(plan.position.__getitem__)
        failed |= (~good & (jnp.arange(len(failed))[:, None] == layers)).any(1)
    return new, failed


def _sizes(stack: Stack, axis: int) -> np.ndarray:
    sizes = stack.each(lambda block: block.dims[axis])
    return sizes.astype(jnp.finfo(stack.dtype).dtype)


def _stacked(
    stack: Stack, axis: int, factors: Mapping[str, Factors], devices: Devices
) -> Array:
    """Returns one factor of each matrix, in the form of the stack's side."""
    side = stack.sides[axis]

    def one(block: Block) -> Array:
        own = factors[block.name]
        x = (kronecker.with_bias(own) if side.name == "A" else own)[side.name]
        if x.ndim == 4 and side.full:
            size = block.dims[axis]
            x = kronecker.block_diagonal(x)[:, :size, :size]
        return devices.factors(pad(x, side.shape(1)[1:]))

    return devices.factors(join([*map(one, stack.blocks)]))


def _power(
    method: str,
    devices: Devices,
    stack: Stack,
    axis: int,
    factor: Array,
    scale: Array,
    damping: Array,
    floor: Array,
) -> tuple[Array, Array]:
    """Returns the power of ``scale · factor + damping``, and where that is sound.

    An inverse has `floor` added to its diagonal.
    """
    side, sizes, direction = stack.sides[axis], _sizes(stack, axis), stack.direction
    inverts = direction.powers[axis] == -1
    # An inverse is RᵀR for any root R, and whitening also applies both R and Rᵀ.
    symmetric = not (inverts or direction.whitened)

    def solve(
        x: Array, padding: Array, scale: Array, damping: Array, floor: Array
    ) -> Any:
        x = kronecker.with_ones(x * kronecker.each(scale, x), padding)
        root = x = _root(method, symmetric, x, damping)
        if inverts:
            if stack.stored_dtype != stack.dtype:  # Rounding must leave it positive.
                floor += jnp.finfo(stack.stored_dtype).eps / 4 / nonzero(damping)
            x = (
                x * x + floor[:, None]
                if side.diagonal
                else add_diagonal(matmul(adjoint(x), x), floor)
            )
        return x, kronecker.trace(root)

    # Each piece of a split factor is solved by itself.
    pieces = factor.reshape(-1, *factor.shape[-2:]) if side.width else factor
    padding = (jnp.arange(side.size)[None] >= sizes[:, None]).reshape(pieces.shape[:2])
    numbers = (x.repeat(side.pieces) for x in (scale, damping, floor))
    x, traces = devices.map_factors(solve, pieces, padding, *numbers)
    # A solver that fails fills its whole result with NaN.
    means = traces.reshape(stack.count, -1).sum(1) / sizes
    return x.reshape(factor.shape), means < _LARGEST_ROOT[jnp.finfo(stack.dtype).bits]


@jax.jit(static_argnames=("method", "symmetric"))
def _root(method: str, symmetric: bool, x: Array, damping: Array) -> Array:
    """Returns R, which is ``(x + damping I) ** -0.5``, or NaN where that fails.

    Unless it must be `symmetric`, any matrix with the same ``RᵀR`` will do.
    """
    if x.ndim == 2:
        return pseudo_power(x.real + damping[:, None], -0.5).astype(x.dtype)
    by_eigh = functools.partial(linalg.power, exponent=-0.5)
    # Each method has what a CPU runs, and what an accelerator does.
    exact: Any = linalg.inverse_cholesky, linalg.inverse_cholesky
    if symmetric:
        exact = by_eigh, functools.partial(linalg.inverse_root, method="newton_schulz")
    # A GPU runs a step of matrix products alone without waiting for the host.
    cpu, other = {
        "cholesky": exact,
        "newton_schulz": (_quick_root, _quick_root),
        "auto": (exact[0], _quick_root),
    }.get(method, (by_eigh, by_eigh))
    return jax.lax.platform_dependent(
        cpu=lambda: cpu(x, damping=damping), default=lambda: other(x, damping=damping)
    )


def _quick_root(x: Array, damping: Array) -> Array:
    root = linalg.quick_inverse_root
    if x.dtype != jnp.float32 or wants_full_precision():
        return root(x, damping)
    half = functools.partial(root, dtype=jnp.float16)
    return jax.lax.platform_dependent(x, damping, cuda=half, default=root)


def _identity(like: Array) -> Array:
    ones = jnp.ones(like.shape[: max(like.ndim - 1, 2)], bool)
    return kronecker.with_ones(jnp.zeros_like(like), ones)
