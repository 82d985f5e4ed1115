"""Newton-Schulz iterations, which need matrix products alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from kfac_lite.linalg._common import (
    abs_square,
    add_diagonal,
    adjoint,
    matmul,
    nan_unless,
    nonzero,
    square,
    usual_promotion,
    wants_full_precision,
)

_MAX_ROOT_STEPS = 50
# Past this, TensorFloat-32's rounding swamps the largest eigenvalue's root.
_QUICK_CONDITION = 1e4
# Keeps a normalised matrix's small entries above float16's subnormal numbers.
_LIFT = 256


@functools.cache
def _quintics(low: float, steps: int) -> list[tuple[float, float, float]]:
    """Returns odd quintics whose composition maps [low, 1] close to 1.

    Each is the best uniform approximation of 1 on the range of the one before
    (Amsel et al., 2025, "The Polar Express"), found by Remez's exchange.
    """
    high, found = 1.0, []
    for _ in range(steps):
        # The margin above and the floor below leave room for bfloat16's rounding.
        high *= 1.02
        start = max(low, 0.04 * high)
        points = np.linspace(start, high, 4)
        for _ in range(20):
            system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
            a, b, c, error = np.linalg.solve(system, np.ones(4))
            points[1:3] = np.sort(np.sqrt(np.roots([5 * c, 3 * b, a]).real))
        found.append((float(a), float(b), float(c)))
        low, high = a * low + b * low**3 + c * low**5, 1 + error
    return found


def _opaque(numbers: Sequence[float], dtype: DTypeLike) -> list[Array]:
    """Hides constants from the compiler, so that all steps share one kernel."""
    return jax.lax.optimization_barrier([jnp.asarray(x, dtype) for x in numbers])


@usual_promotion
def orthogonalize(
    matrix: ArrayLike, steps: int = 5, dtype: DTypeLike | None = None
) -> Array:
    r"""Moves the singular values towards 1: $U S V^T \mapsto U V^T$, roughly.

    With five steps, singular values above 0.2% of the Frobenius norm end within 5%
    of 1. Smaller ones grow but stay smaller, and a zero matrix stays zero. Each step
    fewer raises that threshold 3.6 times. More steps come no closer than about 1%.

    Args:
        matrix: Shape ``(..., m, n)``, at any scale.
        steps: The number of iterations, each of three matrix products.
        dtype: The type to iterate in. bfloat16 is accurate enough for an optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> orthogonalize(jnp.diag(jnp.array([3.0, -0.1])), steps=8).round(1)
        Array([[ 1.,  0.],
               [ 0., -1.]], dtype=float32)
    """
    x = jnp.asarray(matrix)
    if x.ndim < 2:
        raise ValueError(f"Expected matrices of shape (..., m, n), got {x.shape}.")
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    x /= nonzero(jnp.abs(x).max((-2, -1), keepdims=True))  # Or the norm underflows.
    x /= nonzero(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True))
    y = x.astype(dtype or x.dtype)
    for quintic in _polar_quintics(steps):
        y = _polar_step(y, _gram(y), *quintic)
    return y.astype(x.dtype)


def rough_polar(x: Array, steps: int) -> Array:
    """Like `orthogonalize`, for an `x` whose square does not overflow, in its own type.

    It scales `x` by the root of the norm of its Gram matrix, which the first iteration
    needs anyway. A wide matrix's singular values then start far closer to 1.
    """
    first, *rest = _polar_quintics(steps)
    gram = _gram(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    trace = nonzero(
        gram.real.sum(
            (-2, -1), where=jnp.eye(gram.shape[-1], dtype=bool), keepdims=True
        )
    )
    norm = trace * jnp.sqrt(
        nonzero(abs_square(gram / trace).sum((-2, -1), keepdims=True))
    )
    x = _polar_step(x, (gram / norm).astype(x.dtype), *first, jax.lax.rsqrt(norm))
    for quintic in rest:
        x = _polar_step(x, _gram(x), *quintic)
    return x


def _polar_quintics(steps: int) -> list[tuple[float, float, float]]:
    return _quintics(min(2e-3 * 3.6 ** (5 - steps), 0.5), steps)


def _gram(x: Array) -> Array:
    return x @ adjoint(x) if x.shape[-2] <= x.shape[-1] else adjoint(x) @ x


@jax.jit  # So it is traced and lowered once for all the iterations.
def _polar_step(
    x: Array, gram: Array, a: float, b: float, c: float, scale: Any = None
) -> Array:
    a_, b_, c_ = _opaque([a, b, c], jnp.promote_types(x.dtype, jnp.float32))
    polynomial = add_diagonal(b_ * gram + c_ * (gram @ gram), a_)
    polynomial = (polynomial if scale is None else scale * polynomial).astype(x.dtype)
    return polynomial @ x if x.shape[-2] <= x.shape[-1] else x @ polynomial


@usual_promotion
def quick_inverse_root(
    matrix: ArrayLike, damping: ArrayLike = 0.0, dtype: DTypeLike | None = None
) -> Array:
    r"""Approximates $(M + \lambda I)^{-1/2}$ with a fixed 19 matrix products.

    $\lambda$ is raised, if need be, to $10^{-4} \|M\|_F$. That bound lets
    the products run on an accelerator's tensor cores, with no loop for the host to
    watch. The error is under 2% in float32. In TensorFloat-32 it is typically a few
    percent, but at that bound a matrix of low rank can be off by a factor of 2 in its
    worst direction. A zero matrix without damping, or a failure, gives NaN.

    Args:
        matrix: $M$, shape ``(..., n, n)``.
        damping: $\lambda$, a scalar or one number per matrix.
        dtype: The type to iterate in. float16 has the digits of TensorFloat-32, and
            is faster on a GPU. bfloat16 has too few.

    Examples:
        >>> import jax.numpy as jnp
        >>> root = quick_inverse_root(jnp.diag(jnp.array([3.0, 0.0])), damping=1.0)
        >>> print(f"{root[0, 0]:.2f} {root[1, 1]:.2f}")
        0.50 1.00
    """
    matrix = square(matrix)
    unit = nonzero(jnp.abs(matrix).max((-2, -1), keepdims=True))
    norm = (unit * jnp.linalg.norm(matrix / unit, axis=(-2, -1), keepdims=True))[
        ..., 0, 0
    ]
    damping = jnp.maximum(jnp.asarray(damping, norm.dtype), norm / _QUICK_CONDITION)
    scale = (norm + damping)[..., None, None]

    # The coupled iteration, with each cubic stretched to lift the smallest singular
    # value fastest (Chen and Chow, 2014). The margin is for rounding.
    dtype = dtype or matrix.dtype
    y = product = (add_diagonal(matrix, damping) / scale * _LIFT).astype(dtype)
    z = add_diagonal(jnp.zeros_like(y), 1)
    low, margin, last = _QUICK_CONDITION**-0.5, 1.04, False
    while not last:
        last, checked = low > 0.88, product
        low /= margin
        stretch = math.sqrt(3 / (1 + low + low**2))
        low = stretch * low * (3 - (stretch * low) ** 2) / 2
        gain = 1 if last else stretch / margin
        y, z, product = _root_step(y, z, product, 1.5 * gain, -0.5 * gain**3 / _LIFT)
    error = add_diagonal(checked.astype(matrix.dtype) / _LIFT, -1)
    error = abs_square(error).sum((-2, -1), keepdims=True)
    return nan_unless(error < 0.1 * matrix.shape[-1], z / jnp.sqrt(scale))


@jax.jit  # So it is traced and lowered once for all the iterations.
def _root_step(y: Array, z: Array, product: Array, a: float, b: float) -> Any:
    precision = "highest" if wants_full_precision() else "high"
    multiply = functools.partial(jnp.matmul, precision=precision)
    a_, b_ = _opaque([a, b], jnp.promote_types(y.dtype, jnp.float32))
    factor = add_diagonal(b_ * product, a_).astype(y.dtype)
    y, z = multiply(y, factor), multiply(factor, z)
    return y, z, multiply(z, y)


def newton_schulz_inverse_root(matrix: Array) -> Array:
    """Returns the inverse square root, or NaN where the iteration does not converge."""
    # The largest row sum and the Frobenius norm both bound the largest eigenvalue.
    scale = jnp.abs(matrix).sum(-1, keepdims=True).max(-2, keepdims=True)
    norm = jnp.linalg.norm(matrix / scale, axis=(-2, -1), keepdims=True)
    scale *= jnp.minimum(norm, 1)
    y = matrix / scale

    # The coupled form (Higham, 1997): y tends to the root and z to its inverse.
    def iterate(carry: tuple) -> tuple:
        step, y, z, _, before = carry
        product = matmul(z, y)
        error = jnp.linalg.norm(add_diagonal(product, -1), axis=(-2, -1))
        # While far off, a longer step lifts small eigenvalues 5 times, not 2.25.
        gain = jnp.where((error > 0.9) & (step % 6 < 4), 2.25, 1).astype(y.dtype)
        gain = gain[..., None, None]
        factor = jnp.sqrt(gain) * add_diagonal(-0.5 * gain * product, 1.5)
        # The error squares at each step, until rounding stops it.
        stalled = (error < 0.1) & (error > before / 2)
        done = stalled | (error < jnp.finfo(y.dtype).eps ** 0.5)
        return step + 1, matmul(y, factor), matmul(factor, z), done, error

    def unfinished(carry: tuple) -> Array:
        step, _, _, done, error = carry
        return (step < _MAX_ROOT_STEPS) & jnp.any(~done & jnp.isfinite(error))

    one = jnp.ones_like(y[..., 0, 0].real)
    start = (0, y, add_diagonal(jnp.zeros_like(y), 1), one == 0, one)
    _, _, z, done, _ = jax.lax.while_loop(unfinished, iterate, start)
    return nan_unless(done[..., None, None], z / jnp.sqrt(scale))
