"""EKFAC (George et al., 2018): the factors' eigenvectors, with measured eigenvalues."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors
from kfac_lite._kfac.devices import Devices
from kfac_lite._kfac.matrices import cut
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.state import Estimates
from kfac_lite.accumulators import MovingAverage
from kfac_lite.linalg._common import join


def find_bases(
    plan: Plan, devices: Devices, estimates: Estimates, wanted: Array
) -> tuple[dict[str, Factors], Array]:
    """Returns the eigenbases, and for each layer whether its factorisation failed.

    A layer that is `wanted` gets new eigenvectors, with its factors' own eigenvalues
    until some are measured.
    """
    bases, failed = {}, jnp.zeros(len(plan.directions), bool)
    for stack in (x for x in plan.stacks if x.direction.ekfac):
        factors = [kronecker.with_bias(estimates.factors[x.name]) for x in stack.blocks]
        fresh, values = {}, []
        for side in stack.sides:
            x = devices.factors(join([each[side.name] for each in factors]))
            pair = (
                (x.real, jnp.ones_like(x))
                if side.diagonal
                else devices.map_factors(linalg.eigh, x)
            )
            values.append(pair[0])
            fresh[side.name] = pair[1]
        fresh |= {
            "eigenvalues": kronecker.outer(values),
            "weight": jnp.zeros_like(values[0][:, 0]),
        }
        parts = {
            k: cut(x, [(b.stack, *x.shape[1:]) for b in stack.blocks])
            for k, x in fresh.items()
        }
        for i, block in enumerate(stack.blocks):
            good, position = (
                jnp.isfinite(parts["eigenvalues"][i]).all(),
                plan.position[block],
            )
            failed = failed.at[position].set(~good)
            bases[block.name] = {
                k: devices.factors(jnp.where(good & wanted[position], parts[k][i], old))
                for k, old in estimates.eigenbases[block.name].items()
            }
    return bases, failed


def average_eigenvalues(
    old: dict[str, Factors], measure: Callable[[Any], Any], decay: Any, due: Array
) -> dict[str, Factors]:
    """`measure` maps the eigenvectors, by layer, to the curvature along them."""

    def average(own: Factors, values: Array) -> Factors:
        total = values.sum()
        usable = due & jnp.isfinite(total) & (total > 0)
        before = MovingAverage(own["eigenvalues"], own["weight"])
        new = before.update(values, jnp.where(usable, decay, 1), usable)
        return own | {"eigenvalues": new.value, "weight": new.weight}

    bases = {name: {k: x[k] for k in "AG" if x[k].ndim == 3} for name, x in old.items()}
    return {k: jax.vmap(average)(old[k], x.real) for k, x in measure(bases).items()}
