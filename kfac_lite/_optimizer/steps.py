"""The step rules: from momentum and preconditioners to a step of the right size."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._optimizer import preconditioners
from kfac_lite._optimizer.groups import Group, end_to_end, means
from kfac_lite._optimizer.preconditioners import Preconditioner
from kfac_lite._optimizer.problem import Leaves, Problem
from kfac_lite._optimizer.state import UsualSizes
from kfac_lite.linalg._common import nonzero

# That of a typical step of Adam's, so that learning rates carry over.
STEP_RMS = 0.2
# The least share of that for a layer that narrows.
_NARROWEST = 1 / 8
# Preconditioning scales momentum by 1e-7 to 1e24. This keeps its square in float32.
_HEADROOM = 1e-9
_ADAM_DECAY = 0.99
_ADAM_LARGEST_STEP = 3.0
# A layer's step shrinks once its momentum falls below this share of its usual size.
_FADING = 0.03
_USUAL_MEMORY = 1000


def count_sizes(problem: Problem) -> int:
    return sum(group.stack for group in problem.groups) + len(problem.entrywise)


def sizes(problem: Problem, momentum: Leaves) -> Array:
    """Returns the mean magnitude in each member of each group, then in other leaves."""
    stacks = [jnp.abs(group.take(momentum)) for group in problem.groups]
    found = [means(problem.groups, stacks)]
    found += [
        jnp.abs(jnp.stack([momentum[i] for i in alike])).reshape(len(alike), -1).mean(1)
        for alike in _entrywise_by_shape(problem)
    ]
    return jnp.concatenate(found, dtype=problem.dtype)


def fade(
    usual: UsualSizes, sizes: Array, sinks: bool = True
) -> tuple[Array, UsualSizes]:
    """Returns the share of a full step that each layer takes, and the new usual sizes.

    A step of fixed size would go on shaking a model whose gradient has died away. The
    usual size is a geometric mean. It rises by a bounded factor, so that a spike cannot
    stall training, and it sinks slowly while the step is faded, so that nothing can.
    """
    seen = sizes > 0
    observations = jnp.minimum(usual.observations + seen, _USUAL_MEMORY)
    logarithms = jnp.log(nonzero(sizes))
    before = jnp.where(usual.observations == 0, logarithms, usual.logarithms)
    share = jnp.exp(jnp.minimum(logarithms - before - math.log(_FADING), 0))
    change = share * jnp.minimum(logarithms - before, 1) / jnp.maximum(observations, 1)
    after = before + change - sinks * (1 - share) / _USUAL_MEMORY
    return share, UsualSizes(jnp.where(seen, after, usual.logarithms), observations)


def fade_where_flat(
    problem: Problem, usual: UsualSizes, found: Mapping[str, Preconditioner]
) -> tuple[Array, UsualSizes]:
    """`fade` for the natural step, going by the curvature and not by the momentum.

    A classifier that has fitted its data has next to none, and dividing by that would
    throw it far away.
    """
    scales = [preconditioners.scale_of(found[group.name]) for group in problem.groups]
    return fade(usual, jnp.concatenate(scales, dtype=problem.dtype), sinks=False)


def second_moment(old: Array, gradient: Array, step: Array) -> Array:
    """Updates a root mean square, whose square could overflow or underflow."""
    share = (1 - _ADAM_DECAY) / (1 - _ADAM_DECAY ** (step + 1).astype(old.dtype))
    share = jnp.minimum(share, 1)
    return jnp.hypot(jnp.sqrt(1 - share) * old, jnp.sqrt(share) * gradient)


def fixed_size(
    problem: Problem,
    momentum: Leaves,
    roots: Leaves,
    found: Mapping[str, Preconditioner],
    sizes: Array,
    shares: Array,
    damping: Array,
) -> Leaves:
    """Returns the step of the rules that fix its size."""
    directions = []
    for group, place in end_to_end(problem.groups):
        x = preconditioners.apply(
            group, problem.method, found[group.name], group.take(momentum), damping
        )
        if not group.recipe.orthogonal:
            x = x / kronecker.each(nonzero(sizes[place]), x) * _HEADROOM
        directions.append(x)
    squares = means(problem.groups, [jnp.square(x) for x in directions])
    step: Leaves = {}
    for (group, place), x in zip(end_to_end(problem.groups), directions):
        rms = jnp.sqrt(squares[place])
        scale = kronecker.each(_full_sizes(problem, group) * shares[place] / rms, x)
        x = jnp.where(kronecker.each(rms > 0, x), x * scale, 0).astype(x.dtype)
        group.put(x, step, problem.shapes)
    others = [i for alike in _entrywise_by_shape(problem) for i in alike]
    for n, i in enumerate(others, len(shares) - len(others)):
        ratio = momentum[i] / nonzero(roots[i])
        step[i] = shares[n] * ratio.clip(-_ADAM_LARGEST_STEP, _ADAM_LARGEST_STEP)
    return step


def natural(
    problem: Problem,
    gradient: Leaves,
    found: Mapping[str, Preconditioner],
    damping: Array,
    norm_constraint: Any = None,
    shares: Array | None = None,
) -> Leaves:
    """Returns the damped inverse of the curvature times `gradient`."""
    step: Leaves = {}
    for group, place in end_to_end(problem.groups):
        x = group.take(gradient)
        if shares is not None:
            x *= kronecker.each(shares[place], x).astype(x.dtype)
        x = preconditioners.apply(group, problem.method, found[group.name], x, damping)
        group.put(jnp.where(jnp.isfinite(x), x, 0), step, problem.shapes)
    if norm_constraint is None:
        return step
    squared_norm = sum(jnp.sum(step[i] * gradient[i]) for i in step)
    scale = jnp.sqrt(norm_constraint / jnp.maximum(squared_norm, norm_constraint))
    return {i: x * scale for i, x in step.items()}


def _full_sizes(problem: Problem, group: Group) -> np.ndarray:
    """Returns the root mean square of each member's step, before it fades.

    A step moves each output by a sum over the inputs, so a hidden layer that narrows
    is the first to be thrown off by a high rate. An output layer is not held back,
    because it must grow to the scale of the targets.
    """
    shares = np.ones(group.stack, problem.dtype)
    if problem.method.step_rule == "auto" and not group.recipe.orthogonal:
        for block, span in group.spans():
            if problem.layers[block].hidden and block.kernel:
                _, inputs, outputs = block.kernel.shape
                shares[span] = np.clip(outputs / inputs, _NARROWEST, 1)
    return STEP_RMS * shares


def _entrywise_by_shape(problem: Problem) -> list[list[int]]:
    alike = collections.defaultdict(list)
    for i in problem.entrywise:
        alike[problem.shapes[i]].append(i)
    return list(alike.values())
