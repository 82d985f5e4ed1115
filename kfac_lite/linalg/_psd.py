"""Damped inverses, roots and powers of positive semi-definite matrices.

The matrices are real and symmetric, or complex and Hermitian.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kfac_lite.linalg._common import (
    add_diagonal,
    adjoint,
    choose,
    drop_rounding_noise,
    matmul,
    nan_unless,
    nonzero,
    pseudo_power,
    square,
    usual_promotion,
)
from kfac_lite.linalg._iterations import newton_schulz_inverse_root


@usual_promotion
def eigh(matrix: ArrayLike) -> tuple[Array, Array]:
    """Returns the eigenvalues, ascending, and the eigenvectors, as columns.

    Unlike `jnp.linalg.eigh`, this returns no negative eigenvalue, works at any scale
    and in any float type, and never hands the solver a non-finite matrix: such a
    matrix gets NaN eigenvalues and the identity as its eigenvectors.

    Examples:
        >>> import jax.numpy as jnp
        >>> eigh(jnp.array([[2.0, 0.0], [0.0, -1e-9]]))[0]
        Array([0., 2.], dtype=float32)
    """
    matrix = square(matrix)
    finite = jnp.isfinite(matrix).all((-2, -1), keepdims=True)
    matrix = jnp.where(finite, matrix, 0)
    scale = nonzero(jnp.abs(matrix).max((-2, -1), keepdims=True))
    values, vectors = _each(jnp.linalg.eigh, matrix / scale)
    values = jnp.maximum(values, 0) * scale[..., 0]
    return nan_unless(finite[..., 0], values), vectors


@usual_promotion
def power(matrix: ArrayLike, exponent: ArrayLike, damping: ArrayLike = 0.0) -> Array:
    r"""Returns $(M + \lambda I)^p$, by eigendecomposition.

    Without damping, eigenvalues below $8 \sqrt{n} \epsilon$ times the largest
    count as zero and stay zero, so a negative power is that of the pseudo-inverse.

    Args:
        matrix: $M$, shape ``(..., n, n)``.
        exponent: $p$.
        damping: $\lambda$, a scalar or one number per matrix.

    Examples:
        >>> import jax.numpy as jnp
        >>> power(jnp.diag(jnp.array([4.0, 0.0])), -0.5)
        Array([[0.5, 0. ],
               [0. , 0. ]], dtype=float32)
    """
    matrix = square(matrix)
    real = jnp.finfo(matrix.dtype).dtype
    return _power(matrix, jnp.asarray(exponent, real), jnp.asarray(damping, real))


def _damped_spectrum(matrix: Array, damping: Array) -> tuple[Array, Array]:
    values, vectors = eigh(matrix)
    damping = damping[..., None]
    return jnp.where(
        damping == 0, drop_rounding_noise(values), values + damping
    ), vectors


@jax.custom_jvp
def _power(matrix: Array, exponent: Array, damping: Array) -> Array:
    values, vectors = _damped_spectrum(matrix, damping)
    return matmul(
        vectors * pseudo_power(values, exponent)[..., None, :], adjoint(vectors)
    )


@_power.defjvp
@usual_promotion
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (matrix, exponent, damping), (change, d_exponent, d_damping) = primals, tangents
    change = add_diagonal(change, d_damping)
    return _power(*primals), _power_tangent(
        matrix, exponent, damping, change, d_exponent
    )


@usual_promotion
def _power_tangent(
    matrix: Array, exponent: Any, damping: Array, change: Array, d_exponent: Any = 0.0
) -> Array:
    """Differentiates a power by the formula of Daleckii and Krein.

    The eigenvectors' own derivatives are infinite where eigenvalues repeat, as they do
    in any factor of low rank. The power's is finite there.
    """
    values, vectors = _damped_spectrum(matrix, damping)
    a, b = nonzero(values[..., :, None]), nonzero(values[..., None, :])
    # This is (aᵖ - bᵖ) / (a - b), in a form that is accurate when a is close to b.
    gap = jnp.log(a / b)
    ratio = jnp.where(
        gap == 0, exponent, jnp.expm1(exponent * gap) / nonzero(jnp.expm1(gap))
    )
    kept = (values[..., :, None] > 0) & (values[..., None, :] > 0)
    slopes = jnp.where(kept, b ** (exponent - 1) * ratio, 0)
    rotated = slopes * matmul(
        adjoint(vectors), matmul((change + adjoint(change)) / 2, vectors)
    )
    rates = pseudo_power(values, exponent) * jnp.log(nonzero(values)) * d_exponent
    return matmul(
        matmul(vectors, rotated) + vectors * rates[..., None, :], adjoint(vectors)
    )


@jax.custom_jvp
def _iterated_root(matrix: Array) -> Array:
    return newton_schulz_inverse_root(matrix)


# The iteration is a `while_loop`, through which JAX has no gradient.
_iterated_root.defjvps(
    lambda change, _, x: _power_tangent(x, -0.5, jnp.zeros(()), change)
)


@usual_promotion
def inverse_cholesky(matrix: ArrayLike, damping: ArrayLike = 0.0) -> Array:
    r"""Returns lower triangular $R$ with $R^T R = (M + \lambda I)^{-1}$.

    $R$ whitens, but it is not the symmetric root; `inverse_root` is. Where the
    damped matrix is not positive definite, the result is NaN.
    """

    def root(damped: Array) -> Array:
        lower = jnp.linalg.cholesky(damped)
        identity = add_diagonal(jnp.zeros_like(lower), 1)
        return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)

    return _each(root, add_diagonal(square(matrix), damping))


@usual_promotion
def inverse(
    matrix: ArrayLike, damping: ArrayLike = 0.0, method: str = "cholesky"
) -> Array:
    r"""Returns $(M + \lambda I)^{-1}$.

    Args:
        matrix: $M$, shape ``(..., n, n)``.
        damping: $\lambda$, a scalar or one number per matrix.
        method: ``"cholesky"`` is several times faster, and gives NaN where the
            factorisation finds the damped matrix singular, as a zero matrix is.
            ``"eigh"`` gives the pseudo-inverse there (see `power`).

    Examples:
        >>> import jax.numpy as jnp
        >>> inverse(jnp.diag(jnp.array([3.0, 0.0])), damping=1.0)
        Array([[0.25, 0.  ],
               [0.  , 1.  ]], dtype=float32)
    """
    choose("method", method, ("cholesky", "eigh"))
    if method == "eigh":
        return power(matrix, -1, damping)

    def by_solving(matrix: Array) -> Array:
        # `solve` is slower here: it stores the Cholesky factors between two passes.
        def one(damped: Array) -> Array:
            lower = jnp.linalg.cholesky(damped)
            identity = add_diagonal(jnp.zeros_like(lower), 1)
            return jax.scipy.linalg.cho_solve((lower, True), identity)

        return _each(one, add_diagonal(matrix, damping))

    def by_product(matrix: Array) -> Array:
        root = inverse_cholesky(matrix, damping)
        return matmul(adjoint(root), root)

    # A second triangular solve is half a product's arithmetic, but it is serial.
    return jax.lax.platform_dependent(
        square(matrix), cpu=by_solving, default=by_product
    )


@usual_promotion
def solve(
    matrix: ArrayLike,
    rhs: ArrayLike,
    damping: ArrayLike = 0.0,
    method: str = "cholesky",
) -> Array:
    r"""Returns $(M + \lambda I)^{-1} b$, with the conventions of `inverse`.

    As in `jnp.linalg.solve`, `rhs` is one vector ``(n,)`` or matrices ``(..., n, k)``.
    """
    choose("method", method, ("cholesky", "eigh"))
    matrix, rhs = square(matrix), jnp.asarray(rhs)
    if rhs.ndim == 1:
        return solve(matrix, rhs[:, None], damping, method)[..., 0]
    if rhs.ndim == 0 or rhs.shape[-2] != matrix.shape[-1]:
        raise ValueError(
            f"`rhs` must have shape (n,) or (..., n, k) with n = {matrix.shape[-1]}; "
            f"got {rhs.shape}."
        )
    if method == "eigh":
        return matmul(inverse(matrix, damping, method), rhs)
    lower = _each(jnp.linalg.cholesky, add_diagonal(matrix, damping))
    return _each(lambda x, b: jax.scipy.linalg.cho_solve((x, True), b), lower, rhs)


@usual_promotion
def inverse_root(
    matrix: ArrayLike, damping: ArrayLike = 0.0, method: str = "eigh"
) -> Array:
    r"""Returns the symmetric $(M + \lambda I)^{-1/2}$.

    Args:
        matrix: $M$, shape ``(..., n, n)``.
        damping: $\lambda$, a scalar or one number per matrix.
        method: ``"eigh"`` gives the pseudo-inverse's root for a singular matrix.
            ``"newton_schulz"`` uses matrix products alone, which suits accelerators.
            It needs a positive definite damped matrix, and gives NaN where it does
            not converge.
    """
    choose("method", method, ("eigh", "newton_schulz"))
    if method == "eigh":
        return power(matrix, -0.5, damping)
    return _iterated_root(add_diagonal(square(matrix), damping))


def _each(function: Callable[..., Any], *stacks: Array) -> Any:
    """Calls a factorisation on stacks of matrices: on a CPU, one matrix at a time.

    jaxlib 0.10.2 splits a batched LAPACK call over the thread pool that it runs on, and
    waits. As many such calls at once as there are cores never return.
    """
    shape = jnp.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    stacks = tuple(jnp.broadcast_to(x, shape + x.shape[-2:]) for x in stacks)
    count = math.prod(shape)
    if count <= 1:
        return function(*map(_by_rows, stacks))

    def in_turn(*stacks: Array) -> Any:
        flat = [x.reshape(count, *x.shape[-2:]) for x in stacks]
        results = jax.lax.map(lambda one: function(*one), flat)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)

    return jax.lax.platform_dependent(*stacks, cpu=in_turn, default=function)


def _by_rows(x: Array) -> Array:
    """Stops LAPACK's column-major layout from spreading to the caller's arrays.

    A factor would otherwise be transposed twice by every step that does not invert it.
    """
    return jax.lax.platform_dependent(
        x,
        cpu=lambda x: jax.lax.optimization_barrier(x.ravel()).reshape(x.shape),
        default=lambda x: x,
    )
