"""Keeps the last step, on which `adaptive_kfac` and `gauss_newton` both build."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _sharding
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.shell import Given, Source, Step
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state.fields import ExactState
from kfac_lite._tracing.loss import Call

# Maps the plan, the call, the numbers, the state, the gradient and the last step, to
# the step, the step to remember and the new state.
_ExactStep = Callable[
    [Plan, Call, Any, ExactState, Leaves, Leaves], tuple[Leaves, Leaves, ExactState]
]


def with_last_step(step: _ExactStep) -> Step:
    """Gives `step` the last step, and a gradient of the same types and shardings."""

    def take(
        plan: Plan, source: Source, numbers: Any, state: ExactState, given: Given
    ) -> tuple[Leaves, ExactState]:
        assert given.call is not None
        if source == "empty":
            skipped = state.counted(taken=jnp.array(False))
            return optax.tree.zeros_like(given.gradient), skipped
        last = plan.leaves(state.last_update)
        gradient = {
            i: _sharding.reshard_like(given.gradient[i].astype(x.dtype), x)
            for i, x in last.items()
        }
        taken, last, state = step(plan, given.call, numbers, state, gradient, last)
        state = state._replace(last_update=plan.tree(last, state.last_update))
        return jax.tree.map(_sharding.reshard_like, taken, given.gradient), state

    return take
