"""One step of `scale_by_kfac`: momentum, refresh, step rule."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _sharding
from kfac_lite._optimizer import binding, refresh, steps
from kfac_lite._optimizer.options import Cadence, Method
from kfac_lite._optimizer.problem import Leaves, Problem, check_axes
from kfac_lite._optimizer.state import (
    FORMAT_VERSION,
    KfacState,
    UsualSizes,
    counter,
    key_data,
    placeholder,
)
from kfac_lite._tracing import parameters
from kfac_lite._tracing.loss import compiled_when_eager
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite.accumulators import MovingAverage


class Numbers(NamedTuple):
    """This step's hyperparameters."""

    damping: Any
    momentum: Any
    norm_constraint: Any
    cadence: Cadence


def init(problem: Problem | None, params: PyTree, seed: Any, damping: Any) -> KfacState:
    dtype = problem.dtype if problem else jnp.float32
    roots, usual, estimates = placeholder(), placeholder(), placeholder()
    if problem:
        leaves, count = problem.number(params), steps.count_sizes(problem)
        roots = binding.wide_zeros({n: leaves[i] for i, n in problem.entrywise.items()})
        usual = UsualSizes(jnp.zeros(count, dtype), jnp.zeros(count, jnp.int32))
        estimates = refresh.initial(problem)
    replicate = binding.beside(params)
    return KfacState(
        format_version=replicate(counter(FORMAT_VERSION)),
        step=replicate(counter()),
        skipped_steps=replicate(counter()),
        key=replicate(key_data(seed)),
        last_damping=replicate(jnp.array(damping, dtype)),
        first_moment=MovingAverage(
            binding.wide_zeros(params), replicate(jnp.zeros((), dtype))
        ),
        second_moment=roots,
        usual_sizes=replicate(usual),
        estimates=replicate(estimates),
    )


@compiled_when_eager("method")
def update(
    method: Method,
    numbers: Numbers,
    grads: PyTree,
    state: KfacState,
    whole: PyTree,
    batch: Packed,
) -> tuple[PyTree, KfacState]:
    check_axes(method, (whole, batch))
    moments = state.first_moment.value
    shapes = [jnp.shape(x) for x in jax.tree.leaves(moments)]
    parameters.leaves_like(grads, parameters.names(moments), shapes, "updates")
    problem = Problem.of(method, grads, whole, batch)
    refresh.check_fit(problem, state.estimates)

    old = MovingAverage(problem.number(moments), state.first_moment.weight)
    gradient = {
        i: jnp.asarray(x, old.value[i].dtype) for i, x in problem.number(grads).items()
    }
    average = old.update(gradient, numbers.momentum)
    # Nesterov's look-ahead: the average, if the next gradient were this one again.
    momentum = average.update(gradient, numbers.momentum).value
    sizes = _sharding.automatic(functools.partial(steps.sizes, problem), momentum)
    # Under `jit` a newer format cannot raise an error, so it takes no step.
    ok = jnp.isfinite(sizes).all() & (state.format_version == FORMAT_VERSION)

    damping = jnp.asarray(numbers.damping, problem.dtype)
    refresher = refresh.Refresher(
        problem, numbers.cadence, gradient, state.step, state.key
    )
    estimates = refresher.refresh(state.estimates, damping, ok)

    old_roots = {i: state.second_moment[n] for i, n in problem.entrywise.items()}
    roots = {
        i: steps.second_moment(x, gradient[i], state.step) for i, x in old_roots.items()
    }
    found = estimates.preconditioners
    arguments: tuple[Any, ...]
    if method.keeps_scale:
        shares, usual = steps.fade_where_flat(problem, state.usual_sizes, found)
        rule: Any = steps.natural
        arguments = (found, damping, numbers.norm_constraint, shares)
    else:
        shares, usual = steps.fade(state.usual_sizes, sizes)
        rule = steps.fixed_size
        arguments = (roots, found, sizes, shares, damping)
    like = {i: gradient[i] for i in problem.shapes}
    step: Leaves = _sharding.automatic(
        functools.partial(rule, problem), momentum, *arguments, like=like
    )

    # XLA merges GPU kernels that read the same array, unless it is a scalar. With the
    # flag in a pair, the kernel that moves a parameter also stores its momentum.
    ok = jax.lax.optimization_barrier(jnp.stack([ok, ok]))[0]
    average, roots, usual, damping = optax.tree.where(
        ok,
        (average, roots, usual, damping),
        (old, old_roots, state.usual_sizes, state.last_damping),
    )
    step = _sharding.shard_like(
        {i: jnp.where(ok, x, 0) for i, x in step.items()},
        {i: average.value[i] for i in step},
    )
    return problem.restore(step, grads), state._replace(
        step=state.step + ok,
        skipped_steps=state.skipped_steps + ~ok,
        last_damping=damping,
        first_moment=MovingAverage(
            problem.restore(average.value, moments), average.weight
        ),
        second_moment={name: roots[i] for i, name in problem.entrywise.items()},
        usual_sizes=usual,
        estimates=estimates,
    )
