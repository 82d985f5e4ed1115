"""Nesterov's momentum, which every step rule starts from."""

from typing import Any, NamedTuple

import jax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._kfac.matrices import mean_sizes
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.state import KfacState
from kfac_lite._tracing.parameters import Leaves


class Momentum(NamedTuple):
    """The gradient, its average, and what that would be if it came once more.

    Attributes:
        weight: The total weight in the average.
        adam_sizes: The mean absolute `nesterov` of each leaf that takes Adam's step.
    """

    gradient: Leaves
    average: Leaves
    nesterov: Leaves
    weight: Array
    adam_sizes: Array

    @classmethod
    def of(
        cls, plan: Plan, state: KfacState, gradient: Leaves, decay: Any
    ) -> "Momentum":
        old = state.first_moment
        gradient = {i: x.astype(old[i].dtype) for i, x in gradient.items()}
        if not _sharding.mesh_of(gradient):
            kernels = {x.leaf for x in plan.directions if x.kind == "conv"}
            gradient |= {i: _row_major(gradient[i]) for i in sorted(kernels)}
        weight = (decay * state.first_moment_weight + 1).astype(plan.dtype)
        fractions = 1 / weight, 1 / (decay * weight + 1)
        both = {i: _averages(old[i], g, *fractions) for i, g in gradient.items()}
        average, nesterov = ({i: x[k] for i, x in both.items()} for k in (0, 1))
        sizes = mean_sizes([nesterov[i] for i in plan.adam]).astype(plan.dtype)
        return cls(gradient, average, nesterov, weight, sizes)

    @property
    def fields(self) -> dict[str, Any]:
        """What the state keeps of it."""
        return {"first_moment": self.average, "first_moment_weight": self.weight}


@jax.jit  # So it is traced and lowered once for each shape, and not for each leaf.
def _averages(old: Array, g: Array, now: Array, again: Array) -> tuple[Array, Array]:
    average = old + now.astype(old.real.dtype) * (g - old)
    return average, average + again.astype(old.real.dtype) * (g - average)


def _row_major(x: Array) -> Array:
    """Keeps the layout of a convolution's gradient from spreading to the whole step.

    On a GPU it differs from the parameter's. The momentum would be transposed to match
    it and back, and could not be updated in place.
    """
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
