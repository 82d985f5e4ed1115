"""Turns factors into each group's preconditioner, and applies it.

A preconditioner holds one array for each kept factor: the factor over its mean
eigenvalue, damped and raised to its power. Where the curvature's scale matters, "gain"
restores it. A corrected group holds eigenvectors, and "eigenvalues" with their
"weight", in their place.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factor, Factors
from kfac_lite._optimizer import solvers
from kfac_lite._optimizer.groups import Group, Recipe
from kfac_lite._optimizer.options import Method
from kfac_lite._optimizer.problem import Problem
from kfac_lite.linalg._common import join, nonzero, pseudo_power

Preconditioner = dict[str, Array]

# A larger entry would overflow the step's norm. Damping of 1e-12 stays below it.
_LARGEST_ENTRY = 2e12
_ANNEALING_STEPS = 50


def identity(group: Group, method: Method) -> Preconditioner:
    stack, dtype = group.stack, group.blocks[0].dtype
    found = {
        factor.name: jnp.ones((stack, size), dtype)
        if factor.diagonal
        else jnp.tile(jnp.eye(size, dtype=dtype), (stack, 1, 1))
        for factor, _, size in group.kept
    }
    if group.recipe.corrected:
        found["eigenvalues"] = jnp.zeros((stack, *group.dims), dtype)
        found["weight"] = jnp.zeros(stack, dtype)
    elif method.keeps_scale:
        found["gain"] = jnp.ones(stack, dtype)
    return found


def mean_eigenvalue(factors: Mapping[str, Factors], problem: Problem) -> Array:
    """Returns that of the whole model's curvature, or 1 if it has none."""
    total, parts = sum(block.size for block in problem.layers), []
    for group in problem.groups:
        diagonals = [
            jax.tree.map(kronecker.diagonal, factors[b.name]) for b in group.blocks
        ]
        parts.append(
            _block_mean(_stack(diagonals)).sum() * (math.prod(group.dims) / total)
        )
    return nonzero(jnp.asarray(sum(parts), problem.dtype))


def scale_of(preconditioner: Preconditioner) -> Array:
    """Returns the mean eigenvalues that it divides by, or 0 for the identity."""
    if "eigenvalues" in preconditioner:
        return preconditioner["eigenvalues"].mean((1, 2))
    return jnp.where(preconditioner["gain"] == 1, 0, 1 / preconditioner["gain"])


def invert(
    problem: Problem,
    factors: Mapping[str, Factors],
    old: Mapping[str, Preconditioner],
    damping: Array,
    step: Array,
    map_stacked: Callable[..., Any],
) -> tuple[dict[str, Preconditioner], Array]:
    """Returns the new preconditioners, and whether each block's factorisation held.

    Blocks are in the order of their names.
    """
    method = problem.method
    if method.step_rule == "adaptive":
        damping *= mean_eigenvalue(factors, problem)
    work, places, stacks, gains = solvers.Work(), {}, {}, {}
    for group in problem.groups:
        own = stacks[group.name] = _stack([factors[b.name] for b in group.blocks])
        size = _block_mean(own, 1 / len(own))
        share, gains[group.name] = _split_damping(method, damping, size, len(own))
        for factor, power, padded in group.kept:
            power /= 2 if group.recipe.two_sided else 1
            solver = solvers.choose(method.inverse, group.recipe, power, factor)
            x = _normalise(own[factor.name], size == 0)
            multiple = _damping_multiple(group.recipe, factor, step, x.dtype)
            places[group.name, factor.name] = keys = [
                (group.recipe, _identity_of(problem, block, factor), member)
                for block in group.blocks
                for member in range(block.stack)
            ]
            work.add(keys, solvers.Job(solver, x, share * multiple, padded))
    look_up = work.run(map_stacked)

    new, held, owners = {}, [], []
    for group in problem.groups:
        fresh = {f.name: look_up(places[group.name, f.name]) for f, _, _ in group.kept}
        if group.recipe.corrected:
            fresh = _start_correction(fresh, stacks[group.name])
        ok = _is_sound(fresh)
        if "gain" in old[group.name]:
            fresh["gain"] = gains[group.name]
            ok &= jnp.isfinite(fresh["gain"])
        new[group.name] = {
            name: jnp.where(kronecker.each(ok, x), fresh[name].astype(x.dtype), x)
            for name, x in old[group.name].items()
        }
        held.append(ok)
        owners += [block.name for block in group.blocks for _ in range(block.stack)]
    _, owner = np.unique(owners, return_inverse=True)
    return new, jnp.ones(len(factors), bool).at[owner].min(jnp.concatenate(held))


def apply(
    group: Group,
    method: Method,
    preconditioner: Preconditioner,
    x: Array,
    damping: Array,
) -> Array:
    """Preconditions a group's stack. Only corrected eigenvalues need `damping` here.

    For `adaptive_kfac` it is absolute.
    """
    recipe = group.recipe
    matrices = [preconditioner.get(factor.name) for factor in group.blocks[0].factors]
    multiply = functools.partial(
        kronecker.multiply,
        matrices,
        precision="highest" if method.keeps_scale else None,
    )
    if recipe.corrected:
        values, gain = _damp_eigenvalues(method, preconditioner["eigenvalues"], damping)
        scales = pseudo_power(values, recipe.powers[0] / (2 if recipe.two_sided else 1))
        x = multiply(x, transpose=True) * scales
        x = _orthogonalize(x, recipe) if recipe.orthogonal else x
        return multiply(x * (scales if recipe.two_sided else gain))
    x = multiply(x)
    if recipe.orthogonal:
        x = _orthogonalize(x, recipe)
    if recipe.two_sided:
        x = multiply(x, transpose=True)
    return x * kronecker.each(preconditioner["gain"], x) if method.keeps_scale else x


def _stack(blocks: Sequence[Factors]) -> Factors:
    return jax.tree.map(lambda *parts: join(parts), *blocks)


def _mean(factor: Array) -> Array:
    return kronecker.diagonal(factor).mean(1)


def _block_mean(factors: Factors, power: float = 1) -> Array:
    """Returns a power of the mean eigenvalue of a Kronecker product."""
    return functools.reduce(jnp.multiply, (_mean(x) ** power for x in factors.values()))


def _split_damping(
    method: Method, damping: Array, size: Array, count: int
) -> tuple[Array, Array]:
    """Returns the damping of each normalised factor, and the gain of their product.

    `size` is the `count`-th root of a block's mean eigenvalue. A block without
    curvature gets the identity or, where damping is absolute, the damping's inverse.
    """
    damping = damping.astype(size.dtype)
    if not method.keeps_scale:
        return jnp.where(size == 0, 1, damping), jnp.ones_like(size)
    # With the trace norm, π-adjusted damping is the same share of each factor's mean.
    share, fallback = damping ** (1 / count), jnp.ones_like(damping)
    if method.step_rule == "adaptive":
        share, fallback = share / nonzero(size), 1 / damping
    gain = jnp.where(size == 0, fallback, nonzero(size) ** -count)
    return jnp.where(size == 0, 1, share), gain


def _damping_multiple(
    recipe: Recipe, factor: Factor, step: Array, dtype: Any
) -> Array | int:
    for name, first, last in recipe.annealing:
        if name == factor.name:
            return jnp.maximum(
                first / (1 + step.astype(dtype) / _ANNEALING_STEPS), last
            )
    return 1


def _normalise(factor: Array, vanishes: Array) -> Array:
    """Divides by the mean eigenvalue."""
    scale = jnp.where(vanishes, 0, 1 / nonzero(_mean(factor)))
    return factor * kronecker.each(scale, factor)


def _identity_of(problem: Problem, block: Block, factor: Factor) -> tuple:
    """Returns a key that is equal for factors that are: q, k and v share their A."""
    uses = problem.layers[block].uses
    shared = uses and all(use.input_key is not None for use in uses)
    if factor.name != "A" or not shared or problem.method.keeps_scale:
        return block.name, factor.name
    scales = [
        (use.piece.scale, block.bias and use.bias and use.bias.scale) for use in uses
    ]
    return factor, block.stack, block.dtype, *scales, *(use.input_key for use in uses)


def _is_sound(fresh: Preconditioner) -> Array:
    def one(name: str, x: Array) -> Array:
        limit = jnp.inf if name == "eigenvalues" else _LARGEST_ENTRY
        return (jnp.abs(x) < limit).all(range(1, x.ndim))

    return functools.reduce(jnp.logical_and, [one(*item) for item in fresh.items()])


def _start_correction(pairs: Mapping[str, Any], factors: Factors) -> Preconditioner:
    """Returns new bases, with Kronecker eigenvalues until some are measured."""
    means = _block_mean(factors)
    values = kronecker.outer([values for values, _ in pairs.values()])
    return {name: basis for name, (_, basis) in pairs.items()} | {
        "eigenvalues": values * kronecker.each(means, values),
        "weight": jnp.zeros_like(means),
    }


def _damp_eigenvalues(
    method: Method, values: Array, damping: Array
) -> tuple[Array, Array]:
    """Returns them normalised, and damped as their factors would be, with the gain."""
    mean = values.mean((1, 2))
    share, gain = _split_damping(method, damping, jnp.sqrt(mean), 2)
    share, gain, mean = (kronecker.each(x, values) for x in (share, gain, mean))
    values = values / nonzero(mean)
    margins = values.mean(1, keepdims=True) + values.mean(2, keepdims=True)
    return values + share * margins + share**2, gain


def _orthogonalize(x: Array, recipe: Recipe) -> Array:
    """Orthogonalises each member of a stack, as the squarest matrix that it makes."""
    dims = x.shape[1:]
    rows = min(
        (math.prod(dims[:i]) for i in range(1, len(dims))),
        key=lambda n: n + math.prod(dims) // n,
    )
    matrices = x.reshape(len(x), rows, -1)
    # A small matrix that K-FAC has already evened out has no tiny singular values.
    evened = not recipe.from_gradients and not recipe.two_sided
    easy = evened and min(matrices.shape[1:]) <= 128
    iterate = functools.partial(linalg.orthogonalize, steps=3 if easy else 5)
    quick = jnp.bfloat16 if x.dtype == jnp.float32 else None
    return jax.lax.platform_dependent(
        matrices, cpu=iterate, default=functools.partial(iterate, dtype=quick)
    ).reshape(x.shape)
