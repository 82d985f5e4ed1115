"""Linear algebra for positive semi-definite (PSD) matrices and Kronecker products.

Every function treats leading axes as a stack of matrices, works under `jax.jit` and
`jax.vmap`, and computes in float32 or wider. Damping is absolute here.
"""

from kfac_lite.linalg._iterations import orthogonalize, quick_inverse_root
from kfac_lite.linalg._kronecker import (
    kron_eigen_multiply,
    kron_multiply,
    pi_adjusted_factors,
    pi_adjusted_inverses,
    tnt_scale,
)
from kfac_lite.linalg._psd import (
    eigh,
    inverse,
    inverse_cholesky,
    inverse_root,
    power,
    solve,
)
from kfac_lite.linalg._stacking import map_stacked

__all__ = [
    "eigh",
    "inverse",
    "inverse_cholesky",
    "inverse_root",
    "kron_eigen_multiply",
    "kron_multiply",
    "map_stacked",
    "orthogonalize",
    "pi_adjusted_factors",
    "pi_adjusted_inverses",
    "power",
    "quick_inverse_root",
    "solve",
    "tnt_scale",
]
