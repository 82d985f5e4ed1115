"""Turns each matrix's momentum into its direction: ``Pᵀ polar(P M)``, or a part."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._blocks.tnt import squarest_split
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.rules.base import Measured
from kfac_lite._optimizer.stacks.groups import Group
from kfac_lite._optimizer.stacks.matrices import Matrices, Stacks
from kfac_lite._optimizer.state.fields import Cache, Estimates
from kfac_lite.linalg._common import (
    abs_square,
    in_half_precision,
    join,
    nonzero,
    pseudo_power,
    safe_sqrt,
)
from kfac_lite.linalg._iterations import polar_iterations
from kfac_lite.linalg._sharing import share_calls


class _Preconditioner(NamedTuple):
    """The matrix P of one group: a matrix for each axis, or None for the identity.

    Under EKFAC those rotate into the eigenbasis, where `scales` multiplies each entry.
    """

    sides: list[Array | None]
    scales: Array | None = None


class Preconditioners(NamedTuple):
    """Each group's P, and the mean eigenvalue of each matrix's block."""

    each: list[_Preconditioner]
    curvatures: Array
    precision: jax.lax.PrecisionLike

    @classmethod
    def of(
        cls, plan: Plan, estimates: Estimates, cache: Cache, damping: Array
    ) -> "Preconditioners":
        each, curvatures, start = [], [cache.curvatures[:0]], 0
        for group in plan.groups:
            if group.ekfac:
                own = (estimates.eigenbases[block.name] for block in group.blocks)
                bases = jax.tree.map(lambda *parts: join(parts), *own)
                scales, mean = _eigenvalue_scales(
                    plan, group, bases["eigenvalues"], damping
                )
                each.append(_Preconditioner([bases["A"], bases["G"]], scales))
            else:
                inverses, start = cache.inverses[group.name], start + group.count
                each.append(
                    _Preconditioner([inverses.get(x.name) for x in group.sides])
                )
                mean = cache.curvatures[start - group.count : start]
            curvatures.append(mean)
        precision = "highest" if plan.options.natural else None
        return cls(each, jnp.concatenate(curvatures), precision)

    def apply(
        self, matrices: Matrices, momenta: Stacks, around: Sequence[Any]
    ) -> Stacks:
        """Returns the directions. `around` is as in `effective.reciprocals`."""

        def multiply(sides: Any, x: Array, transpose: bool = False) -> Array:
            product = functools.partial(
                kronecker.multiply, transpose=transpose, precision=self.precision
            )
            return (
                in_half_precision(product, sides, x)
                if matrices.half_precision
                else product(sides, x)
            )

        def forward(group: Group, p: _Preconditioner, x: Array) -> Array:
            if p.scales is None:
                return multiply(p.sides, x)
            x = p.scales * multiply(p.sides, x, transpose=True)
            return x if group.direction.whitened else multiply(p.sides, x)

        def back(group: Group, p: _Preconditioner, x: Array) -> Array:
            if not group.direction.whitened:
                return x
            if p.scales is None:
                return multiply(p.sides, x, transpose=True)
            return multiply(p.sides, p.scales * x)

        def directions(groups: Sequence[Group], stacks: Stacks, each: Any) -> Stacks:
            stacks = [*map(forward, groups, each, stacks)]
            return [*map(back, groups, each, _polar(groups, stacks))]

        momenta = [x * jnp.conj(e) for x, e in zip(momenta, around)]
        found = matrices.share_out(directions, momenta, self.each)
        return [x * e for x, e in zip(found, around)]


def _polar(groups: Sequence[Group], stacks: Stacks) -> Stacks:
    """Moves the singular values towards 1, where a group's direction asks for it."""
    alike: dict[Any, dict[int, Array]] = collections.defaultdict(dict)
    for i, (group, x) in enumerate(zip(groups, stacks)):
        if iterations := group.direction.iterations:
            rows = math.prod(group.dims[: squarest_split(group.blocks[0].dims)])
            alike[iterations, x.dtype][i] = x.reshape(len(x), rows, -1)
    results = list(stacks)
    for (iterations, _), own in alike.items():

        def iterate(x: Array, iterations: int = iterations) -> Array:
            wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
            norm = safe_sqrt(abs_square(wide).sum((1, 2), keepdims=True))
            return polar_iterations((wide / nonzero(norm)).astype(x.dtype), iterations)

        # A CPU would pay for the padding that lets small stacks share a call.
        done = jax.lax.platform_dependent(
            [*own.values()],
            cpu=lambda stacks: [*map(iterate, stacks)],
            default=lambda x: in_half_precision(
                functools.partial(share_calls, iterate), x
            ),
        )
        for i, x in zip(own, done):
            results[i] = x.reshape(stacks[i].shape)
    return results


def _eigenvalue_scales(
    plan: Plan, group: Group, values: Array, damping: Array
) -> tuple[Array, Array]:
    """Returns the damped power of EKFAC's eigenvalues, which vary between rebuilds."""
    mean = values.mean((1, 2), keepdims=True)
    d = plan.options.rule.damping(damping, Measured(2, jnp.sqrt(mean)))
    d = jnp.where(mean == 0, 1, d).astype(values.dtype)
    # For a Kronecker product of eigenvalues, this damps each factor by itself.
    values /= nonzero(mean)
    values += d * (values.mean(1, keepdims=True) + values.mean(2, keepdims=True) + d)
    values /= 1 if plan.options.natural else jnp.maximum(d, 1) ** 2
    return pseudo_power(values, group.direction.powers[0]), mean.ravel()
