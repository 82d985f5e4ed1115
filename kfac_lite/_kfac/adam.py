"""Adam's step, for the parameters that a rule gives no preconditioner."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._kfac import fading
from kfac_lite._kfac.matrices import scalars
from kfac_lite._kfac.momentum import Momentum
from kfac_lite._kfac.options import Hyperparameters
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.state import KfacState
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import nonzero

_DECAY = 0.99
_LARGEST_STEP = 3.0


def steps(
    plan: Plan, state: KfacState, momentum: Momentum, fractions: Array
) -> tuple[Leaves, dict[str, Array]]:
    """Returns these fractions of the steps, and the new roots of the second moments."""
    weight, found, roots = newest_weight(state), {}, {}
    for (i, name), fraction in zip(plan.adam.items(), scalars(fractions)):
        moments = momentum.gradient[i], momentum.nesterov[i], state.second_moment[name]
        found[i], roots[name] = _step(*moments, weight, fraction)
    return found, roots


def step_alone(
    plan: Plan, hyper: Hyperparameters, state: KfacState, gradient: Leaves
) -> tuple[Leaves, KfacState]:
    """Is the whole step of a model that has no matrix."""
    m = Momentum.of(plan, state, gradient, hyper.momentum)
    fractions, activity = fading.fade(state.usual_activity, m.adam_sizes)
    found, roots = steps(plan, state, m, fractions)
    return state.with_damping(hyper.damping).stepped(
        jnp.isfinite(m.adam_sizes).all() & state.readable,
        found,
        second_moment=roots,
        usual_activity=activity,
        **m.fields,
    )


def newest_weight(state: KfacState) -> Array:
    """Returns the newest value's part of a second moment, with Adam's correction."""
    count = state.step.astype(state.damping.dtype) + 1
    return jnp.minimum((1 - _DECAY) / (1 - _DECAY**count), 1)


def root_mean_square(root: Array, size: Array, weight: Any) -> Array:
    """Adds to a second moment that is kept as its root, since it could overflow."""
    return jnp.hypot(jnp.sqrt(1 - weight) * root, jnp.sqrt(weight) * size)


@jax.jit  # So it is traced and lowered once for each shape.
def _step(g: Array, m: Array, root: Array, weight: Array, fraction: Array) -> Any:
    """Clipping stands in for Adam's ε, which would have a scale."""
    root = root_mean_square(root, jnp.abs(g), weight.astype(root.dtype))
    divisor = nonzero(jnp.maximum(root, jnp.abs(m) / _LARGEST_STEP))
    return fraction.astype(root.dtype) * (m / divisor), root
