"""One step of `scale_by_kfac`, from the top down: gradient, momentum, rule, step."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._optimizer import (
    arguments,
    batching,
    directions,
    fading,
    migration,
    refresh,
)
from kfac_lite._optimizer.batching import Group
from kfac_lite._optimizer.devices import Devices, allocate
from kfac_lite._optimizer.directions import Magnitudes
from kfac_lite._optimizer.factors import Statistics
from kfac_lite._optimizer.options import Hyperparameters, Options
from kfac_lite._optimizer.plan import Leaves, Plan
from kfac_lite._optimizer.preconditioners import Stored
from kfac_lite._optimizer.rules import adam
from kfac_lite._optimizer.state import KfacState, UsualActivity
from kfac_lite._tracing import parameters
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite.accumulators import MovingAverage


def init(plan: Plan, params: PyTree, numbers: Hyperparameters) -> KfacState:
    leaves = plan.leaves(params)
    count = max(sum(map(len, plan.places.values())), 1)

    def build(seed: Any, damping: Any) -> dict[str, Any]:
        usual = UsualActivity(jnp.zeros(count, plan.dtype), jnp.zeros(count, jnp.int32))
        return refresh.initial(plan, seed, damping) | {
            "usual_activity": usual,
            "first_rms": jnp.zeros(count, plan.dtype),
            "weight": jnp.zeros((), plan.dtype),
        }

    fields = allocate(
        build, params, jnp.asarray(numbers.seed, jnp.uint32), numbers.damping
    )
    average = MovingAverage(arguments.wide_zeros(params), fields.pop("weight"))
    roots = arguments.wide_zeros({name: leaves[i] for i, name in plan.adam.items()})
    return KfacState(**fields, first_moment=average, second_moment=roots)


@compiled_when_eager("options", "measurable")
def update(
    options: Options,
    measurable: bool,
    numbers: Hyperparameters,
    grads: PyTree,
    state: KfacState,
    params: PyTree,
    batch: Packed,
) -> tuple[PyTree, KfacState]:
    arguments.check_axes(options, (params, batch))
    moments = state.first_moment.value
    shapes = [jnp.shape(x) for x in jax.tree.leaves(moments)]
    parameters.leaves_like(grads, parameters.names(moments), shapes, "updates")
    plan = arguments.make_plan(options, grads, params, batch)
    groups = batching.group(plan)
    refresh.check_fit(plan, state)

    old = MovingAverage(plan.leaves(moments), state.first_moment.weight)
    given = plan.leaves(grads)
    gradient = {
        i: _sharding.reshard_like(jnp.asarray(given[i], x.dtype), x)
        for i, x in old.value.items()
    }
    devices = Devices.of(options.axes, state, (gradient, batch.arrays))
    if not (devices.sharded_moments or _sharding.mesh_of(gradient)):
        kernels = {e.block.leaf for e in plan.entries if e.block.kind == "conv"}
        gradient |= {i: _row_major(gradient[i]) for i in sorted(kernels)}
    average = old.update(gradient, numbers.momentum)
    # Nesterov's look-ahead: the average, if the next gradient were this one again.
    momentum = average.update(gradient, numbers.momentum).value
    magnitudes = _sharding.automatic(
        functools.partial(_magnitudes, plan, groups, devices), momentum
    )
    # Under `jit` a newer format cannot raise an error, so it takes no step.
    ok = jnp.isfinite(jnp.concatenate(jax.tree.leaves(magnitudes))).all()
    ok &= state.format_version == migration.FORMAT_VERSION

    damping = jnp.asarray(numbers.damping, plan.dtype)
    statistics = Statistics(plan, params, batch, gradient, state.step_key)
    if measurable:
        state = refresh.refresh(
            plan, groups, state, statistics, numbers, lambda _: damping, ok, devices
        )

    old_roots = {i: state.second_moment[name] for i, name in plan.adam.items()}
    roots = {
        i: adam.update_root(x, gradient[i], state.step) for i, x in old_roots.items()
    }
    stored, usual = refresh.stored(state), state.usual_activity
    first_rms = state.first_rms
    step, _, rules, usual = _sharding.automatic(
        functools.partial(_step, plan, groups, devices),
        *(momentum, magnitudes, roots, stored, usual),
        *(damping, numbers.norm_constraint, state.step),
        like=({i: gradient[i] for i in plan.shapes}, first_rms, stored.rules, usual),
    )

    # XLA merges GPU kernels that read the same array, unless it is a scalar. With the
    # flag in a pair, the kernel that moves a parameter also stores its momentum.
    ok = jax.lax.optimization_barrier(jnp.stack([ok, ok]))[0]
    average, roots, rules, usual, damping = optax.tree.where(
        ok,
        (average, roots, rules, usual, damping),
        (old, old_roots, stored.rules, state.usual_activity, state.record.last_damping),
    )
    step = _sharding.shard_like(
        {i: jnp.where(ok, x, 0) for i, x in step.items()},
        {i: average.value[i] for i in step},
    )
    step = {i: _sharding.reshard_like(x, given[i]) for i, x in step.items()}
    state = state.recording(last_damping=damping, layers=rules).counted(ok)
    return plan.tree(step, grads), state._replace(
        first_moment=MovingAverage(plan.tree(average.value, moments), average.weight),
        second_moment={name: roots[i] for i, name in plan.adam.items()},
        usual_activity=usual,
    )


def _row_major(x: Array) -> Array:
    """Keeps the layout of a convolution's gradient from spreading to the whole step.

    On a GPU it differs from the parameter's. The momentum would be transposed to match
    it and back, and could not be updated in place.
    """
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _magnitudes(
    plan: Plan, groups: Sequence[Group], devices: Devices, momentum: Leaves
) -> tuple[Magnitudes, Array]:
    """Returns the mean ``|momentum|`` in each matrix, and in each of Adam's leaves."""
    means = []
    for alike in _adam_by_shape(plan):
        stack = jnp.abs(jnp.stack([momentum[i] for i in alike]))
        means.append(stack.mean(range(1, stack.ndim)))
    others = jnp.concatenate([jnp.zeros(0), *means], dtype=plan.dtype)
    return Magnitudes.of(groups, momentum, devices), others


def _step(
    plan: Plan,
    groups: Sequence[Group],
    devices: Devices,
    momentum: Leaves,
    magnitudes: tuple[Magnitudes, Array],
    roots: Leaves,
    stored: Stored,
    usual: UsualActivity,
    damping: Array,
    norm_constraint: Any,
    count: Array,
) -> tuple[Leaves, Array, Any, UsualActivity]:
    """Returns the step, how far it has faded, and the new rules' state and activity."""
    in_groups, in_others = magnitudes
    found = directions.find(
        groups, devices, stored, momentum, in_groups, damping, count
    )
    leaves = [i for alike in _adam_by_shape(plan) for i in alike]
    matrices = len(in_groups.kernel)
    activity = jnp.concatenate([*found.activity, in_others], dtype=plan.dtype)

    spans = [plan.places[entry] for group in groups for entry in group.entries]
    places = np.concatenate([*spans, *(plan.places[i] for i in leaves)])
    order = np.argsort(places)
    by_name, usual = fading.fade(usual, activity[order], not plan.options.rule.natural)
    fractions = by_name[places]

    step = found.step(plan, fractions[:matrices])
    for position, i in enumerate(leaves, matrices):
        scale = fractions[position] * plan.adam_multiples.get(i, 1)
        step[i] = scale * adam.apply(roots[i], momentum[i])
    if norm_constraint is not None:
        squared_norm = sum(jnp.sum(step[i] * momentum[i]) for i in step)
        scale = jnp.sqrt(norm_constraint / jnp.maximum(squared_norm, norm_constraint))
        step = {i: x * scale for i, x in step.items()}
    return step, jnp.where(activity[order] > 0, by_name, 0), found.rules, usual


def _adam_by_shape(plan: Plan) -> list[list[int]]:
    alike = collections.defaultdict(list)
    for i in plan.adam:
        alike[plan.shapes[i]].append(i)
    return list(alike.values())
