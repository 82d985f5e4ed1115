"""One step of `scale_by_kfac`, in the order of its mathematics."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._optimizer.options import Numbers
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.refresh.stages import Refresh
from kfac_lite._optimizer.refresh.statistics import Statistics
from kfac_lite._optimizer.shell import Given, Source
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.stacks.matrices import Matrices
from kfac_lite._optimizer.state.fields import KfacState
from kfac_lite._optimizer.step import adam, effective, fading, length
from kfac_lite._optimizer.step.momentum import Momentum
from kfac_lite._optimizer.step.precondition import Preconditioners
from kfac_lite.accumulators import MovingAverage


def step(
    plan: Plan,
    statistics: Statistics | None,
    numbers: Numbers,
    state: KfacState,
    given: Given,
    slopes: dict[str, Array],
) -> tuple[Leaves, KfacState]:
    """Returns the step, before the learning rate, and the state after it."""
    options, damping = plan.options, jnp.asarray(numbers.damping, plan.dtype)
    devices = Devices.of(options.axes, (state, given), state.sharded)
    matrices = Matrices(plan.groups, plan.shapes, devices, options.half_precision)

    # M, Nesterov's momentum. If it is not finite, nothing below takes effect.
    m = Momentum.of(
        plan, matrices, state.first_moment, given.gradient, numbers.momentum
    )
    ok = m.finite & state.readable

    # A and G are measured and averaged, and then damped and inverted, each when due.
    refresh = Refresh(plan, devices, numbers, state, statistics, given.call, ok)
    estimates, cache = refresh.invert(refresh.gather(m.gradient), damping)

    # Each matrix's direction, such as A^-½ polar(A^-½ M G^-½) G^-½.
    inverses = Preconditioners.of(plan, estimates, cache, damping)
    around = effective.reciprocals(matrices, slopes, m.gradient, damping)
    directions = inverses.apply(matrices, m.normalised(matrices), around)

    # Its length, which fades once its gradient has died away.
    activity = inverses.curvatures if options.natural else m.magnitudes
    shares, adam_shares, usual = fading.fade(
        plan, matrices, state.usual_activity, activity, m.in_others
    )
    if options.natural:
        shares *= m.units * length.over_curvature(plan, inverses.curvatures, damping)
        stacks = length.scaled(matrices, directions, shares, m)
    elif options.default:
        stacks = length.default(plan, matrices, directions, shares, m, given.weights)
    else:
        stacks = length.fixed(matrices, directions, shares, m)

    # Tables and vectors take Adam's step.
    steps, roots = adam.step(plan, state.second_moment, m, adam_shares, state.step)
    steps = length.capped(
        steps | matrices.put(stacks), m.leaves, numbers.norm_constraint
    )

    new = state._replace(
        first_moment=m.average, second_moment=roots, usual_activity=usual
    )
    steps, new = _unless_skipped(ok, steps, new.with_damping(damping), state)
    return steps, new._replace(estimates=estimates, cache=cache)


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


def take(
    plan: Plan, source: Source, numbers: Numbers, state: KfacState, given: Given
) -> tuple[Leaves, KfacState]:
    """Runs `step` on the momentum's leaves, with shardings left to the compiler."""
    statistics = None
    if source != "empty":
        statistics = Statistics(plan, given.call, source == "example")
    tree, weight = state.first_moment
    state = state._replace(first_moment=MovingAverage(plan.leaves(tree), weight))
    steps, state = _sharding.automatic(
        functools.partial(step, plan, statistics),
        *(numbers, state, given, effective.slopes(plan, given.call)),
        like=(given.gradient, state),
    )
    leaves, weight = state.first_moment
    average = MovingAverage(plan.tree(leaves, tree), weight)
    return steps, state._replace(first_moment=average)
