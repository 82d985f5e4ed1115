"""`gauss_newton`: the exact damped Gauss-Newton step, and SPRING."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._curvature import jacobian
from kfac_lite._optimizer import options
from kfac_lite._optimizer.exact.control import Objective
from kfac_lite._optimizer.exact.memory import with_last_step
from kfac_lite._optimizer.exact.quadratic import Quadratic, dot
from kfac_lite._optimizer.exact.system import System, check_size
from kfac_lite._optimizer.inputs import Inputs
from kfac_lite._optimizer.options import Options
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.shell import Optimizer
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state.fields import ExactState, saturating_add
from kfac_lite._tracing.loss import Call, LossFn
from kfac_lite.linalg._common import nonzero, safe_sqrt

# With a learning rate, this is the damping of SPRING's paper.
_FIXED_DAMPING = 1e-3
# Without one, these lengths are tried along the step, and the best says what to
# multiply the damping by. Short steps at a low damping fit the hard directions while
# the loss is still large. Left until it is small, they take many more steps.
_FACTORS = {1.0: 0.1, 0.63: 0.1, 0.4: 0.1, 0.25: 0.1, 0.16: 3.0, 0.1: 10.0}


class _Numbers(NamedTuple):
    """A `damping` of 0 is to be chosen on the first step. Nothing here is random."""

    learning_rate: Any
    damping: Any
    momentum: Any
    norm_constraint: Any
    seed: int = 0


def gauss_newton(
    loss_fn: LossFn,
    example_batch: Any,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: optax.ScalarOrSchedule | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: optax.Params | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""The exact damped Gauss-Newton step, for a loss from `kfac_lite.losses`.

    With $F = J^T H J$ for the batch's Gauss-Newton matrix and $g$ for the gradient, the
    update is

    $$-\eta \, (F + \lambda I)^{-1} g.$$

    It is solved among the predictions or the parameters, whichever are fewer, and from
    each layer's inputs and cotangents wherever that is cheaper than the Jacobian. Time
    grows with the cube of that number, and memory with its square. `update` needs
    ``params`` and ``batch=``.

    **Without a learning rate** there is nothing to tune. $\eta$ is the best of six
    lengths from 1 to 0.1, and a step that would raise the loss is rejected. $\lambda$
    falls tenfold after a step of at least ¼, and otherwise rises three to ten times. A
    gradient that is not that of `loss_fn` is followed as in `adaptive_kfac`. Use
    float64 for more than three or four digits: `diagnostics` says when rounding limits
    the step.

    **With one**, $\lambda$ is fixed, and this is stochastic reconfiguration (MinSR).
    With `momentum` it is SPRING (Goldshlager, Abrahamsen and Lin, 2024), whose
    direction is $\phi = (F + \lambda I)^{-1} (g + \lambda \mu \, \phi_\text{last})$.

    Args:
        learning_rate: $\eta$, a number or a schedule.
        damping: $\lambda$, which is absolute. With a rate it may be a schedule, and
            None means 1e-3. Without one it is only where $\lambda$ starts, and None
            means the mean eigenvalue.
        momentum: $\mu$. It needs a rate, and may be a schedule.
        norm_constraint: The largest squared Euclidean length of an update, after the
            rate has multiplied it. It needs a rate, and may be a schedule. The other
            arguments are as in `kfac`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from kfac_lite import losses
        >>> def loss_fn(w, x):
        ...     return losses.l2_loss(x @ w, jnp.array([3.0, 4.0])).sum()
        >>> w, x = jnp.zeros(2), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> tx = gauss_newton(loss_fn, x, learning_rate=1.0, damping=1e-6)
        >>> updates, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, batch=x)
        >>> print(*(f"{x:.3f}" for x in updates))
        3.000 2.000
    """
    springs = {"momentum": momentum, "norm_constraint": norm_constraint}
    for name, value in springs.items():
        if value is not None and learning_rate is None:
            raise ValueError(
                f"`{name}` needs a `learning_rate`: without one, `gauss_newton` "
                "chooses its own step. Give it a rate, or drop the option."
            )
    ranges = [
        (options.NON_NEGATIVE, "learning_rate", learning_rate),
        (options.POSITIVE, "damping", damping),
        (options.FRACTION, "momentum", momentum),
        (options.POSITIVE, "norm_constraint", norm_constraint),
    ]
    for allowed, name, value in (x for x in ranges if x[2] is not None):
        allowed.check(True, **{name: value})
    if damping is None:
        damping = 0.0 if learning_rate is None else _FIXED_DAMPING
    static = Options("gauss_newton", options.axes_of(axis_name))
    numbers = _Numbers(learning_rate, damping, momentum, norm_constraint)
    given = Inputs(static, loss_fn, example_batch, has_aux, example_params)
    check = functools.partial(check_size, devices=1)
    return Optimizer(static, numbers, given, ExactState, _step, check).transformation()


@with_last_step
def _step(
    plan: Plan,
    call: Call,
    numbers: _Numbers,
    state: ExactState,
    gradient: Leaves,
    last: Leaves,
) -> tuple[Leaves, Leaves, ExactState]:
    check_size(plan, call, parallel.sum(1, plan.options.axes))
    model = Quadratic(plan, call)
    finite, moves = _inspect(gradient)
    ok, system = finite & state.readable, System(plan, call, model, moves)
    size = system.matrix.diagonal().sum()
    # Rounding moves the eigenvalues by about this much. At a thousandth of it some
    # factorisations fail, and a thousand times more costs a digit.
    least = jnp.finfo(size.dtype).eps * size

    if numbers.learning_rate is not None:
        damping = jnp.asarray(numbers.damping, plan.dtype)
        step, direction, solved = _spring(system, numbers, damping, gradient, last)
        step = {i: jnp.where(ok & solved, x, 0) for i, x in step.items()}
        last, after = optax.tree.where(ok & solved, direction, last), damping
    else:
        objective = Objective.of(model, gradient, last, state)
        damping = jnp.where(state.damping > 0, state.damping, size / len(system.matrix))
        damping = jnp.maximum(damping, least)
        step, accepted, factor, predicted = _search(
            system, objective, nonzero(damping + objective.excess_curvature)
        )
        solved = jnp.isfinite(predicted)
        step, last, state = objective.conclude(state, step, last, ok, accepted)
        after = jnp.where(objective.is_hidden(predicted), damping, damping * factor)

    usable = ok & jnp.isfinite(size)
    estimates = state.estimates._replace(
        skipped_statistics=saturating_add(
            state.estimates.skipped_statistics, ok & ~usable
        ),
        failed_factorizations=saturating_add(
            state.estimates.failed_factorizations, usable & ~solved
        ),
    )
    rounded = saturating_add(
        state.rounded_steps, usable & (size > 0) & (~solved | (damping <= least))
    )
    after = jnp.where(
        usable & jnp.isfinite(after), after.astype(plan.dtype), state.damping
    )
    state = state._replace(estimates=estimates, rounded_steps=rounded)
    return step, last, state.with_damping(after).counted(ok)


def _inspect(gradient: Leaves) -> tuple[Array, Leaves]:
    """Returns whether the gradient is finite, and for each leaf whether it is not 0.

    One pass over all the leaves spares an accelerator a kernel for each.
    """
    flat = jacobian.flatten(_sharding.replicated([*gradient.values()]))
    ends = np.cumsum([0, *map(jacobian.real_size, gradient.values())])
    counts = jnp.cumulative_sum(flat != 0, include_initial=True)[ends]
    return jnp.isfinite(flat).all(), dict(zip(gradient, jnp.diff(counts) > 0))


def _spring(
    system: System, numbers: _Numbers, damping: Array, gradient: Leaves, last: Leaves
) -> tuple[Leaves, Leaves, Array]:
    """Returns the step, its direction, and whether that is finite."""
    momentum = 0 if numbers.momentum is None else numbers.momentum
    direction = system.solve(
        gradient, optax.tree.scale(damping * momentum, last), damping
    )
    rate, square = numbers.learning_rate, jnp.sum(system.flat(direction) ** 2)
    if numbers.norm_constraint is not None:
        rate = jnp.minimum(
            rate, numbers.norm_constraint**0.5 / nonzero(safe_sqrt(square))
        )
    return optax.tree.scale(-rate, direction), direction, jnp.isfinite(square)


def _search(
    system: System, objective: Objective, damping: Array
) -> tuple[Leaves, Array, Array, Array]:
    """Returns the best step, if it is downhill, its factor and the predicted change."""
    gradient = objective.gradient
    direction = system.solve(gradient, optax.tree.zeros_like(gradient), damping)

    def along(length: Array) -> Leaves:
        return {i: -length.astype(x.dtype) * x for i, x in direction.items()}

    lengths, factors = jnp.array([*_FACTORS.items()], damping.dtype).T
    changes = jax.vmap(lambda x: objective.change(along(x)))(lengths)
    changes = jnp.where(jnp.isnan(changes), jnp.inf, changes)
    best, accepted = changes.argmin(), changes.min() <= 0
    factor = jnp.where(accepted, factors[best], factors[-1])
    return along(lengths[best]), accepted, factor, -dot(gradient, direction) / 2
