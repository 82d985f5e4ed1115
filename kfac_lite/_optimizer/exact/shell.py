"""What `adaptive_kfac` and `gauss_newton` do around their steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _sharding
from kfac_lite._optimizer import inputs, options
from kfac_lite._optimizer.inputs import Inputs
from kfac_lite._optimizer.options import Options
from kfac_lite._optimizer.plan import table
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state import fresh, pytree, versions
from kfac_lite._optimizer.state.fields import ExactState
from kfac_lite._tracing import parameters
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import PyTree
from kfac_lite.linalg._common import usual_promotion

# Maps the plan, the call, the numbers, the state, the gradient and the last step, to
# the step, the step to remember and the new state.
Step = Callable[
    [Plan, Call, Any, ExactState, Leaves, Leaves], tuple[Leaves, Leaves, ExactState]
]


class Exact:
    """The two functions of such an optimizer.

    Args:
        numbers: The options that may be traced, with a `seed` and a first `damping`.
        check: Looks at the plan that `init` makes.
    """

    def __init__(
        self,
        static: Options,
        given: Inputs,
        numbers: Any,
        step: Step,
        check: Callable[[Plan, Call], None],
    ) -> None:
        self._options, self._inputs, self._numbers = static, given, numbers
        self._step, self._check = step, check

    @usual_promotion
    def init(self, params: optax.Params) -> ExactState:
        if pytree.is_placeholder(params):
            return pytree.template(ExactState, params)
        call = self._inputs.at_init(params)
        plan = table.make(self._options, params, call)
        if call:
            self._check(plan, call)
        numbers = options.at_step(self._numbers, jnp.zeros((), jnp.int32))
        return fresh.make(ExactState, plan, params, numbers.seed, numbers.damping)

    def update(
        self,
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        batch: Any = None,
        full_params: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ExactState]:
        versions.check(state, self._options.step_rule)
        if not parameters.shapes(updates):
            return updates, state
        call = self._inputs.at_update(params, batch, full_params)
        assert call is not None
        if self._inputs.example.is_empty(call.batch):
            return optax.tree.zeros_like(updates), state.counted(jnp.array(False))
        numbers = options.at_step(self._numbers, state.calls)
        return _update((self._options, self._step), call, numbers, updates, state)


@compiled_when_eager
def _update(
    settings: tuple[Options, Step],
    call: Call,
    numbers: Any,
    grads: PyTree,
    state: ExactState,
) -> tuple[PyTree, ExactState]:
    static, step = settings
    inputs.check_axes(static, call)
    plan = table.make(static, grads, call)
    fresh.check(plan, state, grads)
    state = state.started(numbers.seed, numbers.damping)
    given, last = plan.leaves(grads), plan.leaves(state.last_update)
    gradient = {
        i: _sharding.reshard_like(jnp.asarray(given[i], x.dtype), x)
        for i, x in last.items()
    }
    taken, last, state = step(plan, call, numbers, state, gradient, last)
    taken = jax.tree.map(_sharding.reshard_like, taken, given)
    state = state._replace(last_update=plan.tree(last, state.last_update))
    return plan.tree(taken, grads), state
