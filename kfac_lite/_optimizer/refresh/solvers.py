"""Takes the inverse square roots of damped factors, by the method `inverse` names."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite.linalg._common import pseudo_power, wants_full_precision


@jax.jit(static_argnames=("inverse", "symmetric"), inline=True)
def root(inverse: str, symmetric: bool, x: Array, damping: Array) -> Array:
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
    }.get(inverse, (by_eigh, by_eigh))
    return jax.lax.platform_dependent(
        cpu=lambda: cpu(x, damping=damping), default=lambda: other(x, damping=damping)
    )


def _quick_root(x: Array, damping: Array) -> Array:
    root = linalg.quick_inverse_root
    if x.dtype != jnp.float32 or wants_full_precision():
        return root(x, damping)
    half = functools.partial(root, dtype=jnp.float16)
    return jax.lax.platform_dependent(x, damping, cuda=half, default=root)
