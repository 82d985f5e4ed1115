"""What `gauss_newton` keeps between steps. All of it is promised."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape

from kfac_lite._gauss_newton.pace import Pace
from kfac_lite._transformation.diagnostics import Status
from kfac_lite._transformation.state import State, common_shapes, register


class Outcome(NamedTuple):
    """How the last step ended, as `Diagnostics` explains."""

    loss: Array
    gradient_norm: Array
    status: Array


@register
@dataclasses.dataclass(frozen=True)
class GaussNewtonState(State):
    """`Diagnostics` explains the counts, and `Objective` the excess.

    Attributes:
        last_update: The last step or, with a learning rate, its direction.
        metric: By name, the recent size of the Jacobian's columns, for the parameters
            that are no weights of a network.
    """

    MOMENTS = "last_update"

    last_update: Any
    excess_slope: Array
    excess_curvature: Array
    metric: dict[str, Array]
    pace: Pace
    outcome: Outcome
    rejected_steps: Array
    rounded_steps: Array
    skipped_statistics: Array
    failed_factorizations: Array

    @classmethod
    def shapes(cls, metric: dict[str, Any], dtype: Any) -> dict[str, Any]:
        """Returns the shapes of all the fields but `last_update`."""
        number: Any = Shape((), dtype)
        count: Any = Shape((), jnp.int32)
        checksum: Any = Shape((), jnp.uint32)
        return common_shapes("gauss_newton", dtype) | {
            **dict.fromkeys(_COUNTS, count),
            **dict.fromkeys(("excess_slope", "excess_curvature"), number),
            "metric": metric,
            "pace": Pace(checksum, *[number] * (len(Pace._fields) - 1)),
            "outcome": Outcome(number, number, count),
        }

    def report(self, spectra: bool) -> dict[str, Any]:
        outcome = self.outcome._replace(status=Status(self.outcome.status))._asdict()  # type: ignore[arg-type]
        return super().report(spectra) | outcome | {x: self.fields[x] for x in _COUNTS}


_COUNTS = (
    "rejected_steps",
    "rounded_steps",
    "skipped_statistics",
    "failed_factorizations",
)
