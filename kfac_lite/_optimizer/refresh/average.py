"""Keeps the moving averages of the factors."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import accumulators
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors
from kfac_lite._optimizer.refresh.statistics import Measurement
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.factors import gathered
from kfac_lite._optimizer.state.fields import Estimates, saturating_add


def average(
    old: Estimates,
    measured: Mapping[str, Measurement],
    decay: Any,
    step: Array,
    due: Array,
) -> Estimates:
    """Adds new factors to their averages. It skips any that are zero or not finite."""
    names, dtype = sorted(old.factors), old.weights.dtype
    fresh = [{k: measured[x].factors[k] for k in old.factors[x]} for x in names]
    finite, positive = _inspect(fresh)
    usable = due & finite & positive

    added, rows = jnp.array([measured[x][1:] for x in names], dtype).T
    decay = jnp.where(usable, decay, 1).astype(dtype)
    weights, fractions = accumulators._weigh(old.weights, decay, added * usable)
    return old._replace(
        factors={
            name: accumulators._blend(old.factors[name], new, fraction)
            for name, new, fraction in zip(names, fresh, groups.scalars(fractions))
        },
        weights=weights,
        example_rows=jnp.where(due, rows, old.example_rows),
        measured_at=jnp.where(usable, saturating_add(step, 1), old.measured_at),
        skipped_statistics=old.skipped_statistics + (due & ~finite.all()),
    )


def _inspect(layers: Sequence[Factors]) -> tuple[Array, Array]:
    """Returns whether each layer's factors are finite, and whether none is zero.

    Their traces tell, because a sum of outer products is finite if its diagonal is.
    """
    diagonals: list[Array] = []
    owners: list[int] = []
    for i, factors in enumerate(layers):
        own = {
            k: kronecker.diagonal(x).ravel()
            for k, x in factors.items()
            if k != kronecker.BIAS
        }
        if kronecker.BIAS in factors:
            own["A"] = jnp.append(own["A"], factors[kronecker.BIAS][:, -1].real)
        diagonals += own.values()
        owners += [i] * len(own)
    traces = gathered(groups.mean_sizes(diagonals), np.array(owners), 1)
    return jnp.isfinite(traces).all(1), (traces > 0).all(1)
