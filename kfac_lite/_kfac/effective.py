"""Carries a step between a parameter and its effective kernel, entry by entry.

With D for the diagonal of the map's derivative, the effective kernel's gradient is the
parameter's over D, and so is the parameter's step the effective kernel's. The default
rule does without D, which a poor example batch can make arbitrarily wrong.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._curvature import mapped
from kfac_lite._kfac.plan import Plan
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._tracing.subsample import scramble
from kfac_lite.linalg._common import abs_square, join, nonzero, pad, safe_sqrt


def slopes(plan: Plan, call: Call | None) -> dict[str, Array]:
    """Returns D for each mapped block, shaped like its matrices."""
    found = {}
    for block in plan.directions:
        if call and (through := plan.layers[block.name].map):
            # Random signs give the diagonal of an entrywise map exactly, and that of a
            # normalisation nearly.
            bits = scramble(jnp.arange(block.size, dtype=jnp.uint32)) & 1
            signs = (1 - 2 * bits.astype(block.dtype)).reshape(block.stack, *block.dims)
            pull = mapped.pullback(block, through, jax.tree.leaves(call))
            d = signs * pull(signs)[0]
            # The map may read the batch, and the example batch may hold anything.
            found[block.name] = jnp.where(jnp.isfinite(d), d, 1)
    return jax.lax.stop_gradient(found)


def reciprocals(
    plan: Plan, slopes: dict[str, Array], gradient: Leaves, damping: Any
) -> list[Any]:
    """Returns ``1 / D`` for each stack, or 1 for a stack that has no mapped kernel.

    It is 0 for a masked entry. Slopes that are small beside the `damping` are raised.
    """

    def one(block: Any) -> Array:
        if block.name not in slopes:
            return jnp.ones((block.stack, *block.dims), block.dtype)
        d = slopes[block.name]
        usual = abs_square(d[:, : block.inputs]).mean((1, 2), keepdims=True)
        floor = safe_sqrt(jnp.minimum(damping, 1).astype(usual.dtype) * usual)
        floor = jnp.where(jnp.arange(block.dims[0])[:, None] < block.inputs, floor, 0)
        # The statistics' batch may hold another mask than the gradient's did.
        size = nonzero(jnp.maximum(jnp.abs(d), floor))
        masked = (d == 0) & (block.take(gradient) == 0)
        return jnp.where(masked, 0, 1 / (size * nonzero(jnp.sign(d))))

    return [
        join([pad(one(block), stack.dims) for block in stack.blocks])
        if any(block.name in slopes for block in stack.blocks)
        else 1
        for stack in plan.stacks
    ]
