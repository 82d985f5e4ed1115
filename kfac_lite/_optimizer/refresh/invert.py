"""Builds the preconditioners from the factors.

Every factor is divided by its mean eigenvalue, damped, and raised to the power that its
layer's direction asks for.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.refresh import solvers
from kfac_lite._optimizer.rules.base import Measured
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.factors import FactorStacks, gathered
from kfac_lite._optimizer.state.fields import Cache, Estimates
from kfac_lite.linalg._common import nonzero

# By the bits of its type, the largest mean diagonal of a root that cannot overflow the
# step's norm. In float32, damping of 1e-12 stays below it.
_LARGEST_ROOT = {32: 1.5e6, 64: 1e35}


def invert(
    plan: Plan,
    devices: Devices,
    estimates: Estimates,
    old: Cache,
    damping: Array,
    due: Array,
) -> tuple[Cache, Array]:
    """Returns the new cache, and for each layer whether its factorisation failed.

    A matrix whose factorisation fails keeps its preconditioner, or gets the identity.
    """
    own = [group for group in plan.groups if not group.ekfac]
    layout = jnp.where(due, groups.fingerprint(plan.groups), old.layout)
    if not own:
        return old._replace(layout=layout), jnp.zeros(len(plan.treatments), bool)
    factors = FactorStacks(own, devices)
    matrix, layer = factors.matrix, factors.each(lambda block, _: plan.position[block])

    stacks = factors.take(estimates.factors)
    sizes = factors.each(lambda block, axis: block.dims[axis]).astype(plan.dtype)
    means = factors.sum([kronecker.trace(x) for x in stacks]) / sizes
    by_matrix, count = (
        gathered(means, matrix, 1),
        np.bincount(matrix).astype(plan.dtype),
    )
    # Roots come first, so that their product cannot overflow.
    curvature = (by_matrix ** (1 / count[:, None])).prod(1)[matrix]
    widths, rows = (
        factors.each(_width).astype(plan.dtype),
        estimates.example_rows[layer],
    )
    measured = Measured(count[matrix], curvature, widths * (rows > 0) / nonzero(rows))
    dampings = plan.options.rule.damping(damping, measured)
    dampings = jnp.broadcast_to(dampings, means.shape)
    # A step that is rescaled anyway is kept from underflowing under very heavy damping.
    excess = 1 if plan.options.natural else jnp.maximum(dampings, 1)
    # A layer with no curvature yet gets the identity: zero factors, damped by 1.
    scales = jnp.where(curvature == 0, 0, 1 / nonzero(means) / excess)
    dampings = jnp.where(curvature == 0, 1, dampings / excess)
    solve = functools.partial(_solve, plan.options.inverse)
    stacks = factors.solve(solve, stacks, scales, dampings)

    # A solver that fails fills its whole result with NaN.
    roots = factors.sum([kronecker.trace(x) for x in stacks]) / sizes
    limits = factors.each(lambda block, _: _LARGEST_ROOT[jnp.finfo(block.dtype).bits])
    failed = ~gathered(roots < limits, matrix, True).all(1)
    stale = old.layout != layout
    fallback = jax.tree.map(lambda x: jnp.where(stale, _identity(x), x), old.inverses)
    inverses = factors.put(stacks, (due & ~failed)[matrix], fallback)
    kept = jnp.where(stale, 0, old.curvatures)
    curvatures = jnp.where(due & ~failed, by_matrix.prod(1), kept)
    by_layer = gathered(failed[matrix], layer, False, len(plan.treatments)).any(1)
    return Cache(layout, jax.tree.map(devices.cache, inverses), curvatures), by_layer


def _width(block: Block, axis: int) -> int:
    """Returns how many rows a factor needs to be of full rank, if it is made of any."""
    factor = block.factors[axis]
    if factor.diagonal or not block.kernel:
        return 0
    return min(factor.size, factor.width or factor.size)


def _solve(inverse: str, symmetric: bool, x: Array, *numbers: Any) -> Array:
    padding, scale, damping = numbers
    x = kronecker.with_ones(x * kronecker.each(scale, x), padding)
    return solvers.root(inverse, symmetric, x, damping)


def _identity(like: Array) -> Array:
    ones = jnp.ones(like.shape[: max(like.ndim - 1, 2)], bool)
    return kronecker.with_ones(jnp.zeros_like(like), ones)
