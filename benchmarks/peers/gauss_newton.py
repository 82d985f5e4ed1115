"""Levenberg-Marquardt on the exact Gauss-Newton matrix, for a sum of squares."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def step(
    residuals: Callable[[Array], Array], jacobian: Array, x: Array, damping: Array
) -> tuple[Array, Array]:
    """Returns the new point and damping. A step that goes uphill is not taken."""
    before = residuals(x)
    # The system is solved among the residuals or the parameters, whichever are fewer.
    few_residuals = len(before) < len(x)
    gram = jacobian @ jacobian.T if few_residuals else jacobian.T @ jacobian
    gram += damping * jnp.eye(len(gram))
    right = before if few_residuals else before @ jacobian
    solved = jax.scipy.linalg.solve(gram, right, assume_a="pos")
    moved = x - (solved @ jacobian if few_residuals else solved)
    better = jnp.sum(residuals(moved) ** 2) < jnp.sum(before**2)
    return jnp.where(better, moved, x), damping * jnp.where(better, 1 / 3, 4)
