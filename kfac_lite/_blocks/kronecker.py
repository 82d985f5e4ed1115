"""Algebra on stacks of factors.

A full factor is ``(stack, n, n)`` and a diagonal one ``(stack, n)``. One that is split
into diagonal blocks is ``(stack, pieces, width, width)``.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding
from kfac_lite.linalg._common import adjoint

# The name of A's last row, where that belongs to a bias and is stored by itself. What
# is left of A is as wide as the kernel, and so divides among as many devices as that
# does.
BIAS = "A_bias"


def is_full(factor: Array) -> bool:
    return factor.ndim == 3


def with_bias(factors: Mapping[str, Any], numpy: Any = jnp) -> dict[str, Any]:
    """Puts the row of the bias back into A."""
    whole = dict(factors)
    if (row := whole.pop(BIAS, None)) is not None:
        upper = numpy.concatenate([whole["A"], row[..., :-1, None].conj()], axis=-1)
        whole["A"] = numpy.concatenate([upper, row[..., None, :]], axis=-2)
    return whole


def diagonal(factor: Array) -> Array:
    """Returns ``(stack, n)``. For a split factor, that includes its padding."""
    factor = factor.real
    if factor.ndim == 2:
        return factor
    size = factor.shape[-1]
    if _sharding.mesh_of(factor):  # Unlike a slice, a sum does not gather its shards.
        return factor.sum(-1, where=_eye(factor)).reshape(len(factor), -1)
    # `jnp.diagonal` is a gather, which is slower to compile than this slice.
    flat = factor.reshape(-1, size * size)
    return jax.lax.slice_in_dim(flat, 0, None, size + 1, axis=1).reshape(
        len(factor), -1
    )


def _eye(like: Array) -> Array:
    rows, columns = (
        jax.lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - i) for i in (2, 1)
    )
    return rows == columns


def trace(factor: Array) -> Array:
    return diagonal(factor).sum(1)


def traces(factors: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the trace of each of a layer's stored factors."""
    found = {name: trace(x) for name, x in factors.items() if name != BIAS}
    if BIAS in factors:
        found["A"] += factors[BIAS][:, -1].real
    return found


def with_ones(factor: Array, where: Array) -> Array:
    """Sets the entries of the diagonals that `where` picks to 1."""
    return jnp.where(
        where if factor.ndim == 2 else where[..., None] & _eye(factor), 1, factor
    )


def block_diagonal(factor: Array) -> Array:
    """Writes a split factor out in full."""
    count, pieces, width, _ = factor.shape
    spread = (
        factor[:, :, :, None] * jnp.eye(pieces, dtype=factor.dtype)[:, None, :, None]
    )
    return spread.reshape(count, pieces * width, pieces * width)


def each(numbers: Array, like: Array) -> Array:
    """Lines one number for each member of a stack up with `like`."""
    return numbers.reshape(-1, *[1] * (like.ndim - 1))


def along(vectors: Array, axis: int, count: int) -> Array:
    """Lines ``(stack, n)`` up with one of `count` axes after the stack's."""
    return jnp.expand_dims(vectors, [i + 1 for i in range(count) if i != axis])


def outer(vectors: Sequence[Array]) -> Array:
    """Maps vectors ``(stack, n_i)`` to their product ``(stack, n_1, ..., n_k)``."""
    spread = (along(v, i, len(vectors)) for i, v in enumerate(vectors))
    return functools.reduce(operator.mul, spread)


def multiply(
    factors: Sequence[Array | None],
    x: Array,
    *,
    transpose: bool = False,
    precision: jax.lax.PrecisionLike = "highest",
) -> Array:
    """Applies the factors to ``(stack, n_1, ..., n_k)``. None is the identity."""
    for axis, factor in enumerate(factors):
        if factor is not None and factor.ndim == 2:
            x *= along(factor, axis, len(factors))
        elif factor is not None:
            factor = adjoint(factor) if transpose else factor
            x = _multiply_along(axis + 1, factor, x, precision).reshape(x.shape)
    return x


def _multiply_along(axis: int, factor: Array, x: Array, precision: Any) -> Array:
    """A matrix's two axes are multiplied in ways that need no transpose."""
    if axis == 1:
        rows = x.reshape(*factor.shape[:-1], -1)
        return jnp.matmul(factor, rows, precision=precision)
    if axis == x.ndim - 1 and is_full(factor):
        return jnp.einsum("s...j,sij->s...i", x, factor, precision=precision)
    pieces = factor.reshape(len(x), -1, *factor.shape[-2:])
    x = x.reshape(len(x), math.prod(x.shape[1:axis]), *pieces.shape[1:3], -1)
    return jnp.einsum("spij,sbpja->sbpia", pieces, x, precision=precision)
