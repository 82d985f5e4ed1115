"""The block of a kernel that is rescaled or masked before it is used.

With J for the derivative of that map, and K for the effective kernel's Kronecker
product, the block is ``Jᵀ K J``. It is no Kronecker product itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._tracing.maps import Map
from kfac_lite.linalg._common import nan_unless

# The most real numbers in a matrix whose block is written out, to find its spectrum.
LARGEST_DENSE = 4096

Operator = Callable[[Array], Array]


def pullback(block: Block, through: Map, inputs: Sequence[Any]) -> Any:
    """Returns the map's `jax.vjp` on the block's matrices, which is a pytree."""
    assert block.kernel is not None
    leaves = {i: jnp.asarray(inputs[i]) for i in block.leaves}
    shapes = {i: x.shape for i, x in leaves.items()}

    def effective(change: Array) -> Array:
        changes: dict[int, Array] = {}
        block.put(change, changes, shapes)
        moved = {i: x + changes[i].astype(x.dtype) for i, x in leaves.items()}
        values = [moved.get(i, x) for i, x in enumerate(inputs)]
        assert block.kernel is not None
        return block.take(moved | through(values, [x.leaf for x in block.kernel.parts]))

    return jax.vjp(effective, jnp.zeros_like(block.take(leaves)))[1]


def transpose(pull: Any, x: Array) -> Array:
    """Applies ``Jᵀ``, or for complex numbers the adjoint."""
    return pull(x.conj())[0].conj()


def around(pull: Any, kronecker: Operator) -> Operator:
    """Returns the product with ``Jᵀ K J``."""

    def multiply(x: Array) -> Array:
        # This is J x. It uses reverse mode alone, so it passes through `custom_vjp`.
        (effective,) = jax.vjp(pull, jnp.zeros_like(x))[1]((x,))
        return transpose(pull, kronecker(effective))

    return multiply


def is_small(block: Block) -> bool:
    return block.size // block.stack * (1 + block.is_complex) <= LARGEST_DENSE


def flatten(x: Array) -> Array:
    """Returns each matrix of a stack as a vector of real numbers."""
    parts = jnp.stack([x.real, x.imag], 1) if jnp.iscomplexobj(x) else x
    return parts.reshape(len(x), -1)


def unflatten(block: Block, x: Array) -> Array:
    parts = x.reshape(block.stack, -1, *block.dims)
    return parts[:, 0] + 1j * parts[:, 1] if block.is_complex else parts[:, 0]


def dense(block: Block, multiply: Operator) -> Array:
    """Writes out each member's block, in the order of `flatten`."""
    if not is_small(block):
        raise ValueError(
            f"'{block.name}' is rescaled or masked before it is used, so its block is "
            f"no Kronecker product, and with over {LARGEST_DENSE:,} numbers it is too "
            "large to write out. `multiply` and `solve` still work. For the rest, make "
            "the effective kernel the parameter, or leave this one out of `params` and "
            "pass them all as `example_params`."
        )
    zeros = flatten(jnp.zeros((block.stack, *block.dims), block.dtype))

    def column(i: Array) -> Array:
        return flatten(multiply(unflatten(block, zeros.at[:, i].set(1))))

    columns = jax.lax.map(column, jnp.arange(zeros.shape[1]), batch_size=256)
    return columns.swapaxes(0, 1)


def solve(multiply: Operator, x: Array, damping: Array) -> Array:
    """Solves by conjugate gradients, and gives NaN unless they converge."""

    def damped(y: Array) -> Array:
        return multiply(y) + damping * y

    rounding = jnp.finfo(x.dtype).eps
    y, _ = jax.scipy.sparse.linalg.cg(damped, x, tol=rounding, maxiter=10_000)
    residual = jnp.linalg.norm(damped(y) - x)
    return nan_unless(residual <= 4 * rounding**0.5 * jnp.linalg.norm(x), y)
