"""The exact Gauss-Newton step for a sum of squares, with a line search on a grid."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_SHORT = 0.2


def step(
    residuals: Callable[[Array], Array], jacobian: Array, x: Array, damping: Array
) -> tuple[Array, Array]:
    """Returns the new point, and a damping that is lower unless the step was short."""
    before = residuals(x)
    # The system is solved among the residuals or the parameters, whichever are fewer.
    few_residuals = len(before) < len(x)
    gram = jacobian @ jacobian.T if few_residuals else jacobian.T @ jacobian
    gram += damping * jnp.eye(len(gram))
    right = before if few_residuals else before @ jacobian
    solved = jax.scipy.linalg.solve(gram, right, assume_a="pos")
    direction = jnp.nan_to_num(solved @ jacobian if few_residuals else solved)
    lengths = jnp.append(0.5 ** jnp.arange(8), 0)
    losses = jax.vmap(lambda t: jnp.sum(residuals(x - t * direction) ** 2))(lengths)
    length = lengths[jnp.nanargmin(losses)]
    return x - length * direction, damping * jnp.where(length > _SHORT, 1 / 3, 4)
