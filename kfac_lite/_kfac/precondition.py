"""Turns each matrix's momentum into its direction: ``Pᵀ polar(P M)``, or a part."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors
from kfac_lite._kfac.inverses import Damping
from kfac_lite._kfac.matrices import Matrices
from kfac_lite._kfac.stacks import Stack
from kfac_lite._kfac.state import FactorState
from kfac_lite.linalg._common import in_half_precision, join, nonzero, pseudo_power


class _Preconditioner(NamedTuple):
    """The matrix P of one stack: a matrix for each axis, or None for the identity.

    Under EKFAC those rotate into the eigenbasis, where `scales` multiplies each entry.
    """

    sides: list[Array | None]
    scales: Array | None = None


def directions(
    matrices: Matrices,
    state: FactorState,
    damping: Damping,
    momenta: Sequence[Array],
    polar: Callable[[Stack, Array], Array] | None = None,
) -> tuple[list[Array], Array]:
    """Returns each stack's directions, and the mean curvature of each matrix."""
    natural = matrices.plan.options.rule.natural

    def apply(stack: Stack, x: Array, p: _Preconditioner) -> Array:
        whitened = stack.direction.whitened
        multiply = functools.partial(
            kronecker.multiply,
            jax.tree.map(lambda side: side.astype(x.dtype), p.sides),
            precision="highest" if natural else None,
        )
        if p.scales is None:
            x = multiply(x)
        else:
            x = p.scales * multiply(x, transpose=True)
            x = x if whitened else multiply(x)
        if polar and stack.direction.iterations:
            x = polar(stack, x)
        if not whitened:
            return x
        return (
            multiply(x, transpose=True) if p.scales is None else multiply(p.scales * x)
        )

    bases = {x: _bases(x, state) for x in matrices.plan.stacks if x.direction.ekfac}
    curvatures = state.cache.curvatures
    for stack, own in bases.items():
        mean = own["eigenvalues"].mean((1, 2))
        curvatures = jax.lax.dynamic_update_slice_in_dim(
            curvatures, mean.astype(curvatures.dtype), matrices.spans[stack].start, 0
        )
    if bases:  # EKFAC's eigenvalues vary between rebuilds, so each step damps them.
        added = damping(state.estimates, jnp.sqrt(curvatures)).factor
        added = jnp.where(curvatures == 0, 1, jnp.atleast_2d(added)[0])

    found = []
    for stack, x in zip(matrices.plan.stacks, matrices.store(momenta)):
        if stack in bases:
            p = _ekfac(stack, bases[stack], added[matrices.spans[stack]], natural)
        else:
            inverses = state.cache.inverses[stack.name]
            p = _Preconditioner([inverses.get(side.name) for side in stack.sides])
        function = functools.partial(apply, stack)
        if stack.direction.bfloat16:
            function = functools.partial(in_half_precision, function)
        found.append(matrices.devices.map_momenta(function, x, p))
    return found, curvatures


def _bases(stack: Stack, state: FactorState) -> Factors:
    own = (state.estimates.eigenbases[block.name] for block in stack.blocks)
    return jax.tree.map(lambda *parts: join(parts), *own)


def _ekfac(
    stack: Stack, bases: Factors, damping: Array, natural: bool
) -> _Preconditioner:
    values = bases["eigenvalues"]
    d = damping.astype(values.dtype)[:, None, None]
    # For a Kronecker product of eigenvalues, this damps each factor by itself.
    values /= nonzero(values.mean((1, 2), keepdims=True))
    values += d * (values.mean(1, keepdims=True) + values.mean(2, keepdims=True) + d)
    values /= 1 if natural else (1 + d) ** 2
    scales = pseudo_power(values, stack.direction.powers[0])
    return _Preconditioner([bases["A"], bases["G"]], scales)
