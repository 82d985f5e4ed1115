"""Kronecker products, applied without being formed."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kfac_lite.linalg import _psd
from kfac_lite.linalg._common import (
    add_diagonal,
    choose,
    nonzero,
    square,
    usual_promotion,
)


def kron_multiply(
    factors: Sequence[Array | None],
    x: Array,
    *,
    transpose: bool = False,
    precision: jax.lax.PrecisionLike = "highest",
) -> Array:
    r"""Returns $(F_1 \otimes \dots \otimes F_k) x$, shaped like `x`.

    For two symmetric factors this is $F_1 X F_2$. Vectors are in row-major
    order, as `np.kron` and `ravel` have it.

    Args:
        factors: Each of shape ``(..., n_i, n_i)``, or None for the identity.
        x: Shape ``(..., n_1, ..., n_k)``, or flat if no factor is None or stacked.
        transpose: Whether to apply the factors' conjugate transposes.
        precision: That of the matrix products.

    Examples:
        >>> import jax.numpy as jnp
        >>> kron_multiply([2 * jnp.eye(2), jnp.ones((2, 2))], jnp.arange(4.0))
        Array([ 2.,  2., 10., 10.], dtype=float32)
    """
    count, shape = len(factors), x.shape
    sizes = [f.shape[-1] for f in factors if f is not None]
    if x.ndim == 1 and len(sizes) == count and x.size == math.prod(sizes):
        x = x.reshape(sizes)
    if x.ndim < count or any(
        f is not None and f.shape[-2:] != (n, n)
        for f, n in zip(factors, x.shape[x.ndim - count :])
    ):
        found = [None if f is None else f.shape for f in factors]
        raise ValueError(
            f"Factors of shapes {found} do not fit `x` of shape {shape}: they must be "
            "square, one for each of its last axes."
        )
    # Each turn contracts the last axis of both operands, which is what tensor cores do
    # fastest, and puts the result's axis first. After the last turn all are in place.
    rest = "".join(chr(ord("a") + i) for i in range(count - 1))
    spec = f"...{'YZ' if transpose else 'ZY'},...{rest}Y->...Z{rest}"
    for factor in reversed(factors):
        if factor is None:
            x = jnp.moveaxis(x, -1, -count)
        else:
            factor = factor.conj() if transpose else factor
            x = jnp.einsum(spec, factor, x, precision=precision)
    return x.reshape(shape) if len(shape) == 1 and x.size == shape[0] else x


@usual_promotion
def kron_eigen_multiply(
    bases: Sequence[Array | None],
    eigenvalues: Array,
    x: Array,
    *,
    precision: jax.lax.PrecisionLike = "highest",
) -> Array:
    r"""Returns $Q \operatorname{diag}(s) Q^T x$ for $Q = \bigotimes_i Q_i$.

    Args:
        bases: The $Q_i$, with eigenvectors as columns; None is the identity.
        eigenvalues: $s$, with as many entries as `x` has. They need not be a
            Kronecker product themselves.
        x: As in `kron_multiply`.
        precision: That of the matrix products.
    """
    x = kron_multiply(bases, x, transpose=True, precision=precision)
    scale = eigenvalues.reshape(x.shape) if eigenvalues.size == x.size else eigenvalues
    return kron_multiply(bases, x * scale, precision=precision)


@usual_promotion
def pi_adjusted_factors(
    factors: Sequence[ArrayLike], damping: ArrayLike, norm: str = "trace"
) -> list[Array]:
    r"""Shares damping out among Kronecker factors (Martens and Grosse, 2015).

    With norms $c_i$, factor $i$ of $k$ becomes
    $F_i + c_i (\lambda / \prod_j c_j)^{1/k} I$, so that the product of the
    results approximates $\bigotimes_i F_i + \lambda I$. If any factor is zero,
    so is the product, and every result is $\lambda^{1/k} I$.

    Args:
        factors: PSD matrices.
        damping: $\lambda$.
        norm: ``"trace"``, ``"frobenius"`` or ``"spectral"``, each scaled so that the
            identity has norm 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> a, g = pi_adjusted_factors([4 * jnp.eye(1), jnp.eye(1)], damping=1.0)
        >>> round(a.item(), 3), round(g.item(), 3)
        (6.0, 1.5)
    """
    choose("norm", norm, ("trace", "frobenius", "spectral"))
    matrices = [square(factor) for factor in factors]
    norms = [_norm(matrix, norm) for matrix in matrices]
    vanishes, relative = pi_damping(norms, damping)
    return [
        add_diagonal(
            jnp.where(vanishes[..., None, None], 0, matrix),
            relative * jnp.where(vanishes, 1, size),
        )
        for matrix, size in zip(matrices, norms)
    ]


def pi_damping(norms: Sequence[Array], damping: ArrayLike) -> tuple[Array, Array]:
    """Returns whether the product vanishes, and the factors' damping over their norms.

    That ratio is the same for every factor. Where the product vanishes, the norms
    count as 1.
    """
    root = 1 / len(norms)
    # Roots come first, so that the product of the norms cannot overflow.
    size = jnp.asarray(math.prod(c**root for c in norms))
    return size == 0, jnp.asarray(damping, size.dtype) ** root / nonzero(size)


def pi_adjusted_inverses(
    factors: Sequence[ArrayLike],
    damping: ArrayLike,
    norm: str = "trace",
    method: str = "cholesky",
) -> list[Array]:
    """Returns the `inverse` of each of the `pi_adjusted_factors`."""
    damped = pi_adjusted_factors(factors, damping, norm)
    return [_psd.inverse(factor, method=method) for factor in damped]


def tnt_scale(factors: Sequence[ArrayLike]) -> Array:
    r"""Returns the $c$ that makes $c \bigotimes_i F_i$ a second moment.

    In Tensor Normal Training (Ren and Goldfarb, 2021), $F_i$ is a gradient
    contracted with itself over every axis but the $i$-th. Each then has the
    trace $t$ of the whole second moment, so $c = t^{1-k}$. Zero factors
    give 0.
    """
    traces = [jnp.trace(square(factor), axis1=-2, axis2=-1) for factor in factors]
    trace = jnp.asarray(sum(traces)) / len(traces)
    return jnp.where(trace == 0, 0, nonzero(trace) ** (1 - len(traces)))


def _norm(matrix: Array, norm: str) -> Array:
    if norm == "trace":
        return jnp.diagonal(matrix, axis1=-2, axis2=-1).mean(-1)
    if norm == "spectral":
        return _psd.eigh(matrix)[0][..., -1]
    peak = jnp.abs(matrix).max((-2, -1))
    unit = matrix / nonzero(peak)[..., None, None]
    return peak * jnp.linalg.norm(unit, axis=(-2, -1)) / matrix.shape[-1] ** 0.5
