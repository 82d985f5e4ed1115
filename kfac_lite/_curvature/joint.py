"""One full block for the few parameters that belong to no layer, such as a curve's.

They are often strongly correlated, and in units that differ by many powers of ten. So
their block is exact, and it is scaled to a unit diagonal before it is inverted.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding, linalg, parallel
from kfac_lite._blocks.base import Block, Factor, Factors
from kfac_lite._curvature.products import Linearisation
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.model import Model
from kfac_lite.linalg._common import end_to_end, matmul, nonzero

_MOST = 256


@dataclasses.dataclass(frozen=True)
class Joint(Block):
    """Its one factor is the Gauss-Newton matrix of its members, end to end."""

    kind = "joint"
    members: tuple[Block, ...] = ()

    @property
    def sides(self) -> tuple[Factor, ...]:
        return (Factor("joint", sum(x.size for x in self.members), diagonal=False),)

    @property
    def leaves(self) -> tuple[int, ...]:
        return tuple(x.leaf for x in self.members)

    def take(self, leaves: Mapping[int, Array], lay_out: Any = None) -> Array:
        parts = [jnp.reshape(leaves[i], (1, -1)) for i in self.leaves]
        return jnp.concatenate(parts, 1, dtype=self.dtype)

    def put(self, x: Array, leaves: dict[int, Array], shapes: Any = None) -> None:
        for block, span in zip(
            self.members, end_to_end([y.size for y in self.members])
        ):
            leaves[block.leaf] = x[0, span].reshape(block.shape)

    def measure_exactly(
        self, model: Model, inputs: Sequence[Array], axes: Sequence[Hashable]
    ) -> Factors:
        linear = Linearisation.of(model, inputs, self.leaves, axes)

        def column(unit: Array) -> Array:
            v: dict[int, Array] = {}
            self.put(_sharding.vary(unit[None], _sharding.checked(axes)), v)
            found = linear.pull(
                linear.push({i: x.astype(inputs[i].dtype) for i, x in v.items()})
            )
            return self.take(_sharding.replicated(found))

        units = jnp.eye(self.size, dtype=self.dtype)
        columns = jax.lax.map(column, units, batch_size=16).swapaxes(0, 1)
        return {"joint": parallel.sum(columns, axes)}

    def spread(self, numbers: Sequence[Any]) -> Array:
        """Returns a vector, from a number for each member."""
        return jnp.concatenate(
            [jnp.full(x.size, y) for x, y in zip(self.members, numbers)]
        )


def find(blocks: Mapping[Block, Layer], limit: int, exact: bool) -> Joint | None:
    """Returns the block of the loose parameters, if they are few enough to have one.

    Beside layers, it takes a pass through the model for each of them. That is left to
    the `exact` estimator, and to the numbers and vectors that no layer uses.
    """
    members = [x for x, layer in blocks.items() if not (layer.unmarked or x.is_complex)]
    if any(x.kernel for x in blocks):
        members = [x for x in members if exact and not x.kernel]
        members = [x for x in members if x.kind == "diagonal" or x.size == 1]
    if not 1 < sum(math.prod(x.shape) for x in members) <= min(limit, _MOST):
        return None
    first, dtype = members[0], jnp.result_type(*(x.dtype for x in members))
    return Joint(
        first.name, first.leaf, (), None, None, None, dtype, members=tuple(members)
    )


def apply(
    matrix: Array, damping: Array, x: Array, exponent: Any, symmetric: bool
) -> Array:
    """Applies a power of the damped matrix, where None stands for the inverse.

    Unless it must be `symmetric`, the power is -½, and only its square matters.
    """
    if exponent is not None and symmetric:
        return matmul(x, linalg.power(_damped(matrix, damping), exponent))
    units, scaled = _equilibrated(matrix, damping)
    if exponent is not None:
        return matmul(x, linalg.power(scaled, exponent)) / units
    rounding = len(scaled) * jnp.finfo(scaled.dtype).eps
    return matmul(x / units, jnp.linalg.pinv(scaled, rounding, hermitian=True)) / units


def logdet(matrix: Array, damping: Array) -> Array:
    units, scaled = _equilibrated(matrix, damping)
    sign, logarithm = jnp.linalg.slogdet(scaled)
    return jnp.where(sign > 0, logarithm + 2 * jnp.log(units).sum(), -jnp.inf)


def _damped(matrix: Array, damping: Array) -> Array:
    return matrix[0] + damping.astype(matrix.dtype) * jnp.eye(
        matrix.shape[-1], dtype=matrix.dtype
    )


def _equilibrated(matrix: Array, damping: Array) -> tuple[Array, Array]:
    damped = _damped(matrix, damping)
    units = jax.lax.stop_gradient(jnp.sqrt(nonzero(damped.diagonal())))
    return units, damped / units / units[:, None]
