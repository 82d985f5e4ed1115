"""Turns each matrix's momentum into its direction: ``Pᵀ polar(P M)``, or a part."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks import kronecker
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
    """Returns each stack's directions, and the mean eigenvalue of each matrix's block."""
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

    found, curvatures = [], []
    for stack, x in zip(matrices.plan.stacks, matrices.store(momenta)):
        if stack.direction.ekfac:
            p, curvature = _ekfac(stack, state, damping, natural)
        else:
            inverses = state.cache.inverses[stack.name]
            p = _Preconditioner([inverses.get(side.name) for side in stack.sides])
            curvature = state.cache.curvatures[stack.name]
        own = functools.partial(apply, stack)
        if stack.direction.bfloat16:
            own = functools.partial(in_half_precision, own)
        found.append(matrices.devices.map_momenta(own, x, p))
        curvatures.append(curvature)
    return found, jnp.concatenate(curvatures)


def _ekfac(
    stack: Stack, state: FactorState, damping: Damping, natural: bool
) -> tuple[_Preconditioner, Any]:
    """EKFAC's eigenvalues vary between rebuilds, so each step damps them itself."""
    own = (state.estimates.eigenbases[block.name] for block in stack.blocks)
    bases = jax.tree.map(lambda *parts: join(parts), *own)
    mean = bases["eigenvalues"].mean((1, 2))
    d = jnp.where(
        mean == 0, 1, damping(state.estimates, stack, 0, jnp.sqrt(mean)).factor
    )
    d = d.astype(mean.dtype)[:, None, None]
    # For a Kronecker product of eigenvalues, this damps each factor by itself.
    values = bases["eigenvalues"] / nonzero(mean)[:, None, None]
    values += d * (values.mean(1, keepdims=True) + values.mean(2, keepdims=True) + d)
    values /= 1 if natural else (1 + d) ** 2
    scales = pseudo_power(values, stack.direction.powers[0])
    return _Preconditioner([bases["A"], bases["G"]], scales), mean
