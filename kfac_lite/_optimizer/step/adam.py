"""Adam's step, for the parameters that a rule gives no preconditioner."""

import jax.numpy as jnp
from jax import Array

from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.step.momentum import Momentum
from kfac_lite.linalg._common import nonzero

_DECAY = 0.99
_LARGEST_STEP = 3.0


def step(
    plan: Plan,
    roots: dict[str, Array],
    momentum: Momentum,
    fractions: Array,
    count: Array,
) -> tuple[Leaves, dict[str, Array]]:
    """Returns the steps, and the new roots of the second moments.

    Those moments could themselves overflow float32. Clipping stands in for Adam's ε,
    which would have a scale.
    """
    weight = jnp.minimum(
        (1 - _DECAY) / (1 - _DECAY ** (count.astype(plan.dtype) + 1)), 1
    )
    steps, new = {}, {}
    for (i, name), fraction in zip(plan.adam.items(), groups.scalars(fractions)):
        old, m = roots[name], momentum.leaves[i]
        own, size = weight.astype(old.dtype), jnp.abs(momentum.gradient[i])
        new[name] = jnp.hypot(jnp.sqrt(1 - own) * old, jnp.sqrt(own) * size)
        divisor = nonzero(jnp.maximum(new[name], jnp.abs(m) / _LARGEST_STEP))
        steps[i] = fraction.astype(old.dtype) * (m / divisor)
    return steps, new
