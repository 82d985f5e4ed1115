"""Shrinks a layer's step once its gradient has died away.

A step of fixed size would go on shaking a model that has converged. So each layer's
activity, which for most rules is the size of its momentum, is compared with its usual
level. For the natural step it is the curvature: a classifier that has fitted its data
has next to none, and dividing by that would throw it far away.
"""

import math

import jax.numpy as jnp
from jax import Array

from kfac_lite._kfac.state import Activity
from kfac_lite.linalg._common import nonzero

# Below this fraction of the usual activity, the step shrinks in proportion.
_THRESHOLD = 0.03
# The number of steps that the usual activity remembers.
_MEMORY = 1000


def fade(
    usual: Activity, activity: Array, recovers: bool = True
) -> tuple[Array, Activity]:
    """Returns the fraction of a full step that each takes, and the new usual levels.

    The usual level is a geometric mean. One step can raise it only by a bounded factor,
    so that a spike in the gradient cannot stall training afterwards.

    Args:
        recovers: Whether the usual level sinks slowly while the step is faded, so that
            a lasting change of scale ends in full steps again.
    """
    seen = activity > 0
    observations = jnp.minimum(usual.observations + seen, _MEMORY)
    logarithms = jnp.log(nonzero(activity))
    before = jnp.where(usual.observations == 0, logarithms, usual.logarithms)
    fraction = jnp.exp(jnp.minimum(logarithms - before - math.log(_THRESHOLD), 0))
    change = jnp.minimum(logarithms - before, 1) / jnp.maximum(observations, 1)
    after = before + fraction * change - recovers * (1 - fraction) / _MEMORY
    return fraction, Activity(jnp.where(seen, after, usual.logarithms), observations)
