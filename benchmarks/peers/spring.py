"""SPRING (arXiv 2401.10190), for variational Monte Carlo.

It solves for the exact natural gradient in the space of the walkers, and of all the
solutions takes the one nearest to the step before.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def direction(
    scores: Array, centred: Array, previous: Array, damping: Any, momentum: Any
) -> Array:
    """Returns the direction to move in.

    Args:
        scores: Each walker's gradient of log|ψ|, as ``(walkers, parameters)``.
        centred: Each walker's local energy, less their mean.
        previous: What this function returned on the step before.
    """
    count = len(scores)
    scores = (scores - scores.mean(0)) / count**0.5
    residual = -centred / count**0.5 - momentum * scores @ previous
    # Centring makes this singular along the vector of ones, which the last term mends.
    gram = scores @ scores.T + damping * jnp.eye(count) + 1 / count
    weights = jax.scipy.linalg.solve(gram, residual, assume_a="pos")
    return weights @ scores + momentum * previous
