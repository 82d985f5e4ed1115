"""Nesterov's momentum, and how large it is in each matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.stacks.matrices import Matrices, Stacks
from kfac_lite.accumulators import MovingAverage
from kfac_lite.linalg._common import nonzero

# A preconditioner can multiply the momentum by anything from 1e-7 to 1e24. From this
# size, the square of the result fits in float32 at both ends.
_WORKING_SIZE = 1e-9


class Momentum(NamedTuple):
    """What the average gradient would be, if this step's came once more.

    Attributes:
        average: The average itself, which the state keeps.
        stacks: The momentum's matrices.
        in_kernels, in_biases: Those two parts of each matrix's mean absolute value.
        in_others: The mean absolute value of each leaf that takes Adam's step.
    """

    gradient: Leaves
    average: MovingAverage
    leaves: Leaves
    stacks: Stacks
    in_kernels: Array
    in_biases: Array
    in_others: Array

    @classmethod
    def of(
        cls,
        plan: Plan,
        matrices: Matrices,
        old: MovingAverage,
        gradient: Leaves,
        decay: Any,
    ) -> "Momentum":
        gradient = {i: x.astype(old.value[i].dtype) for i, x in gradient.items()}
        if not matrices.devices.mesh:
            kernels = {x.leaf for x in plan.treatments if x.kind == "conv"}
            gradient |= {i: _row_major(gradient[i]) for i in sorted(kernels)}
        average = old.update(gradient, decay)
        leaves = average.update(gradient, decay).value
        stacks = matrices.take(leaves)
        parts = matrices.means(
            lambda x, bias: [
                jnp.where(bias, 0, jnp.abs(x)),
                jnp.where(bias, jnp.abs(x), 0),
            ],
            *(stacks, matrices.bias_rows()),
        )
        others = groups.mean_sizes([leaves[i] for i in plan.adam])
        return cls(
            gradient,
            average,
            leaves,
            stacks,
            *(x.astype(plan.dtype) for x in (*parts, others)),
        )

    @property
    def magnitudes(self) -> Array:
        return self.in_kernels + self.in_biases

    @property
    def finite(self) -> Array:
        return jnp.isfinite(jnp.concatenate([self.magnitudes, self.in_others])).all()

    @property
    def units(self) -> Array:
        """What `normalised` divides each matrix by."""
        return nonzero(self.magnitudes) / _WORKING_SIZE

    def normalised(self, matrices: Matrices) -> Stacks:
        return matrices.map(
            lambda x, size: x / size * _WORKING_SIZE,
            self.stacks,
            nonzero(self.magnitudes),
        )


def _row_major(x: Array) -> Array:
    """Keeps the layout of a convolution's gradient from spreading to the whole step.

    On a GPU it differs from the parameter's. The momentum would be transposed to match
    it and back, and could not be updated in place.
    """
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
