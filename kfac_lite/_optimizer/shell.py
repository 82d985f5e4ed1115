"""What every optimizer does around its step: it reads the arguments, and plans."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite._optimizer import inputs, options
from kfac_lite._optimizer.inputs import Inputs
from kfac_lite._optimizer.options import Options
from kfac_lite._optimizer.plan import table
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state import fresh, pytree, versions
from kfac_lite._optimizer.state.fields import State
from kfac_lite._tracing import parameters
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import PyTree
from kfac_lite.linalg._common import usual_promotion

# A step's batch is the example, or the user's own, or zeros in place of an empty one.
Source = Literal["example", "own", "empty"]


class Given(NamedTuple):
    """The arrays that a step is given, besides its state.

    Attributes:
        weights: The parameters, if `update` was given them. The exact optimizers get
            none, since they read them from `call`.
        call: The loss with its arguments, if there is a loss.
    """

    gradient: Leaves
    weights: Leaves | None
    call: Call | None


# Maps the plan, the batch's source, the numeric options, the state and the arrays, to
# the step and the new state.
Step = Callable[[Plan, Source, Any, Any, Given], tuple[Leaves, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """Optax's two functions, which keep nothing between calls.

    Attributes:
        numbers: The options that may be traced, with a `seed` and a first `damping`.
        check: Looks at the plan that `init` makes.
    """

    options: Options
    numbers: Any
    inputs: Inputs
    kind: type[State]
    step: Step
    check: Callable[[Plan, Call], None] = lambda plan, _: plan.warn_of_fallbacks()

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @usual_promotion
    def init(self, params: optax.Params) -> Any:
        if pytree.is_placeholder(params):
            return pytree.template(self.kind, params)
        call = self.inputs.at_init(params)
        plan = table.make(self.options, params, call)
        if call:
            self.check(plan, call)
        numbers = options.at_step(self.numbers, jnp.zeros((), jnp.int32))
        return fresh.make(self.kind, plan, params, numbers.seed, numbers.damping)

    @usual_promotion
    def update(
        self,
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        batch: Any = None,
        full_params: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, Any]:
        versions.check(state, self.options.step_rule)
        if not parameters.shapes(updates):
            return updates, state
        call = self.inputs.at_update(params, batch, full_params)
        source: Source = "example" if call and batch is None else "own"
        if call and self.inputs.example.is_empty(call.batch):
            call, source = call.on(self.inputs.example.zeros()), "empty"
        numbers = options.at_step(self.numbers, state.calls)
        settings = self.options, self.step, source
        exact = self.options.step_rule in options.EXACT
        weights = None if exact else inputs.trained(updates, params)
        return _update(settings, call, numbers, updates, state, weights)


def plan_of(tx: Any, params: optax.Params) -> Plan:
    """Returns the plan that an optimizer's `transformation` follows."""
    own: Optimizer = tx.init.__self__
    return table.make(own.options, params, own.inputs.at_init(params))


@compiled_when_eager
def _update(
    settings: tuple[Options, Step, Source],
    call: Call | None,
    numbers: Any,
    grads: PyTree,
    state: State,
    weights: list[Array] | None,
) -> tuple[PyTree, State]:
    static, step, source = settings
    inputs.check_axes(static, call)
    plan = table.make(static, grads if call else pytree.moments(state), call)
    fresh.check(plan, state, grads)
    state = state.started(numbers.seed, numbers.damping)
    gradient = jax.tree.map(jnp.asarray, plan.leaves(grads))
    given = Given(gradient, plan.leaves(weights) if weights else None, call)
    steps, state = step(plan, source, numbers, state, given)
    return plan.tree(steps, grads), state
