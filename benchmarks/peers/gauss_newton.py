"""The exact Gauss-Newton step from the whole Jacobian, with a line search on a grid."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

_SHORT = 0.2


def step(
    residuals: Callable[[Array], Array], rows: Sequence[Array], x: Array, damping: Array
) -> tuple[Array, Array]:
    """Returns the new point, and a damping that is lower unless the step was short.

    `rows` are the Jacobian's, in groups. Each pair of groups is multiplied only once,
    so that more groups approach half the cost of the plain product.
    """
    lower = [[a @ b.T for b in rows[: i + 1]] for i, a in enumerate(rows)]
    upper = [[each[i].T for each in lower[i + 1 :]] for i in range(len(rows))]
    gram = jnp.block([a + b for a, b in zip(lower, upper)])
    before, pull = jax.vjp(residuals, x)
    factor = jax.scipy.linalg.cho_factor(
        gram + damping * jnp.eye(len(gram)), lower=True
    )
    direction = jnp.nan_to_num(pull(jax.scipy.linalg.cho_solve(factor, before))[0])
    lengths = jnp.array([0, 1, 0.5, 0.25, 0.125])
    losses = jax.vmap(lambda t: jnp.sum(residuals(x - t * direction) ** 2))(lengths)
    length = lengths[jnp.nanargmin(losses)]
    return x - length * direction, damping * jnp.where(length > _SHORT, 1 / 3, 4)
