"""One step of `scale_by_kfac`, in the order of its mathematics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._optimizer import inputs
from kfac_lite._optimizer.options import Numbers, Options
from kfac_lite._optimizer.plan import table
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.refresh.stages import Refresh
from kfac_lite._optimizer.refresh.statistics import Statistics
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.stacks.matrices import Matrices
from kfac_lite._optimizer.state import fresh
from kfac_lite._optimizer.state.fields import KfacState
from kfac_lite._optimizer.step import adam, effective, fading, length
from kfac_lite._optimizer.step.momentum import Momentum
from kfac_lite._optimizer.step.precondition import Preconditioners
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import PyTree


class Given(NamedTuple):
    """The arrays that a step is given, besides its state.

    Attributes:
        weights: The parameters, if `update` was given them.
        slopes: As in `effective.slopes`.
    """

    gradient: Leaves
    weights: Leaves | None
    call: Call | None
    slopes: dict[str, Array]


def step(
    plan: Plan,
    statistics: Statistics | None,
    numbers: Numbers,
    state: KfacState,
    given: Given,
) -> tuple[Leaves, KfacState]:
    """Returns the step, before the learning rate, and the state after it."""
    options, damping = plan.options, jnp.asarray(numbers.damping, plan.dtype)
    devices = Devices.of(options.axes, (state, given), state.sharded)
    matrices = Matrices(plan.groups, plan.shapes, devices, options.half_precision)

    # M, Nesterov's momentum. If it is not finite, nothing below takes effect.
    old = state.first_moment._replace(value=plan.leaves(state.first_moment.value))
    m = Momentum.of(plan, matrices, old, given.gradient, numbers.momentum)
    ok = m.finite & state.readable

    # A and G are measured and averaged, and then damped and inverted, each when due.
    refresh = Refresh(plan, devices, numbers, state, statistics, given.call, ok)
    estimates, cache = refresh.invert(refresh.gather(m.gradient), damping)

    # Each matrix's direction, such as A^-½ polar(A^-½ M G^-½) G^-½.
    inverses = Preconditioners.of(plan, estimates, cache, damping)
    around = effective.reciprocals(matrices, given.slopes, m.gradient, damping)
    directions = inverses.apply(matrices, m.normalised(matrices), around)

    # Its length, which fades once its gradient has died away.
    activity = inverses.curvatures if options.natural else m.magnitudes
    shares, adam_shares, usual = fading.fade(
        plan, matrices, state.usual_activity, activity, m.in_others
    )
    if options.natural:
        lengths = (
            shares * m.units * length.over_curvature(plan, inverses.curvatures, damping)
        )
        stacks = length.scaled(matrices, directions, lengths, m)
    elif options.default:
        stacks = length.default(plan, matrices, directions, shares, m, given.weights)
    else:
        stacks = length.fixed(matrices, directions, shares, m)

    # Tables and vectors take Adam's step.
    steps, roots = adam.step(plan, state.second_moment, m, adam_shares, state.step)
    steps = _constrained(
        steps | matrices.put(stacks), m.leaves, numbers.norm_constraint
    )
    after = state._replace(
        first_moment=m.average, second_moment=roots, usual_activity=usual
    )
    steps, after = _unless_skipped(
        ok, steps, after.with_damping(damping), state._replace(first_moment=old)
    )
    average = after.first_moment._replace(
        value=plan.tree(after.first_moment.value, state.first_moment.value)
    )
    return steps, after._replace(first_moment=average, estimates=estimates, cache=cache)


def _constrained(steps: Leaves, momentum: Leaves, limit: Any) -> Leaves:
    """Caps the natural step's squared Fisher norm. An infinite limit caps nothing."""
    if limit is None:
        return steps
    squared_norm = optax.tree.vdot(steps, momentum).real
    excess = squared_norm / jnp.where(squared_norm > limit, limit, 1)
    return optax.tree.scale(
        jax.lax.rsqrt(jnp.where(squared_norm > limit, excess, 1)), steps
    )


def _unless_skipped(
    ok: Array, steps: Leaves, new: KfacState, old: KfacState
) -> tuple[Leaves, KfacState]:
    # XLA merges GPU kernels that read the same array, unless it is a scalar. With the
    # flag in a pair, the kernel that moves a parameter also stores its momentum.
    ok = jax.lax.optimization_barrier(jnp.stack([ok, ok]))[0]
    fields = "first_moment", "second_moment", "usual_activity", "rule"
    kept = {x: optax.tree.where(ok, getattr(new, x), getattr(old, x)) for x in fields}
    steps = {i: jnp.where(ok, x, 0) for i, x in steps.items()}
    steps = _sharding.shard_like(steps, kept["first_moment"].value)
    return steps, new._replace(**kept).counted(ok)


@compiled_when_eager
def update(
    settings: tuple[Options, str],
    call: Call | None,
    numbers: Numbers,
    grads: PyTree,
    state: KfacState,
    weights: list[Array] | None,
) -> tuple[PyTree, KfacState]:
    """Plans and checks a step, and takes it with shardings left to the compiler.

    Args:
        settings: The options, and whether the batch is the "example", the user's own
            "batch", or stands in for an "empty" one.
    """
    options, source = settings
    inputs.check_axes(options, call)
    plan = table.make(
        options, state.first_moment.value if call is None else grads, call
    )
    fresh.check(plan, state, grads)
    state = state.started(numbers.seed, numbers.damping)
    statistics = (
        None if source == "empty" else Statistics(plan, call, source == "example")
    )
    gradient = jax.tree.map(jnp.asarray, plan.leaves(grads))
    given = Given(
        gradient,
        plan.leaves(weights) if weights else None,
        call,
        effective.slopes(plan, call),
    )
    steps, state = _sharding.automatic(
        functools.partial(step, plan, statistics),
        numbers,
        state,
        given,
        like=(gradient, state),
    )
    return plan.tree(steps, grads), state
