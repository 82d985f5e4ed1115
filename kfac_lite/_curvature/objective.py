"""The function that an exact optimizer minimises: the one whose gradients it is given.

Where that is not `loss_fn`, the difference, the *excess*, is modelled by a slope and a
curvature.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite._curvature.quadratic import Quadratic, dot, unit
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import nonzero

# Above this cosine, a gradient counts as a multiple of that of `loss_fn`.
_SAME_DIRECTION = 0.99
# One step shows one direction, so a high curvature is forgotten only at this rate.
_EXCESS_DECAY = 0.95


@dataclasses.dataclass(frozen=True)
class Objective:
    """That function, near the present parameters, which are leaves or one vector."""

    # The fields of a state that carry the excess to the next step: its slope along the
    # last update, and its curvature along the last step that was taken.
    MEMORY: ClassVar = "excess_slope", "excess_curvature"

    model: Quadratic
    gradient: Any
    excess: Any
    excess_curvature: Array

    @classmethod
    def of(
        cls,
        model: Quadratic,
        given: Any,
        own: Any,
        last: Any,
        slope: Array,
        curvature: Array,
    ) -> "Objective":
        """`own` is the gradient of `loss_fn`, with zeros for whatever is frozen."""
        a, b = unit(given), unit(own)
        alike = dot(a, b) > _SAME_DIRECTION * jnp.sqrt(dot(a, a) * dot(b, b))
        excess = jax.tree.map(lambda x, y: jnp.where(alike, 0, x - y), given, own)
        # The curvature is estimated from how the excess has changed over the last step.
        new = (dot(excess, last) - slope) / nonzero(dot(last, last))
        new = jnp.where(
            jnp.isfinite(new), jnp.maximum(new, _EXCESS_DECAY * curvature), curvature
        )
        return cls(
            model, optax.tree.add(own, excess), excess, new.astype(curvature.dtype)
        )

    def change(self, step: Any, loss: Array) -> Array:
        """Returns the change over a step, after which `loss_fn` is `loss`."""
        excess = dot(self.excess, step) + self.excess_curvature * dot(step, step) / 2
        return loss - self.model.loss + excess

    def is_hidden(self, predicted: Array) -> Array:
        """Whether rounding could hide a change, which then says nothing."""
        loss = self.model.loss
        return -predicted <= 8 * jnp.finfo(loss.dtype).eps * jnp.abs(loss)

    def memory(self, step: Any) -> dict[str, Array]:
        """Returns the state's fields after this step."""
        slope = dot(self.excess, step).astype(self.excess_curvature.dtype)
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
        return dict(zip(self.MEMORY, (slope, self.excess_curvature)))


def unfrozen(x: Leaves, gradient: Leaves) -> Leaves:
    """A parameter with no gradient at all is frozen, and is left out of the model."""
    return {i: jnp.where((gradient[i] != 0).any(), x[i], 0) for i in x}
