"""Judges a step by the batch's loss, and by how well the model predicted that.

The function to minimise is the one whose gradients the optimizer is given. Where that
is not `loss_fn`, the difference, the *excess*, is modelled by a slope and a curvature.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._optimizer.exact.quadratic import Quadratic, dot, unit
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state.fields import ExactState, saturating_add
from kfac_lite.linalg._common import nonzero

# Above this cosine, a gradient counts as a multiple of that of `loss_fn`.
_SAME_DIRECTION = 0.99
# One step shows one direction, so a high curvature is forgotten only at this rate.
_EXCESS_DECAY = 0.95
_DAMPING_ON_REJECTION = 2.0
# The loss falls twice as far as predicted when damping is all that limits the step.
_OVERDAMPED, _DAMPING_WHEN_OVERDAMPED = 1.6, 0.5


class Objective(NamedTuple):
    """The function to minimise, near the present parameters."""

    model: Quadratic
    gradient: Leaves
    excess: Leaves
    excess_curvature: Array

    @classmethod
    def of(
        cls, model: Quadratic, given: Leaves, last: Leaves, state: ExactState
    ) -> "Objective":
        own = unfrozen(model.gradient(like=given), given)
        a, b = unit(given), unit(own)
        alike = dot(a, b) > _SAME_DIRECTION * jnp.sqrt(dot(a, a) * dot(b, b))
        excess = {i: jnp.where(alike, 0, given[i] - own[i]) for i in own}
        # The curvature is estimated from how the excess has changed over the last step.
        old = state.excess_curvature
        new = (dot(excess, last) - state.excess_slope) / nonzero(dot(last, last))
        curvature = jnp.where(
            jnp.isfinite(new), jnp.maximum(new, _EXCESS_DECAY * old), old
        )
        return cls(
            model, optax.tree.add(own, excess), excess, curvature.astype(old.dtype)
        )

    def change(self, step: Leaves) -> Array:
        change = self.model.loss_after(step) - self.model.loss
        return (
            change
            + dot(self.excess, step)
            + self.excess_curvature * dot(step, step) / 2
        )

    def is_hidden(self, predicted: Array) -> Array:
        """Whether rounding could hide a change, which then says nothing."""
        loss = self.model.loss
        return -predicted <= 8 * jnp.finfo(loss.dtype).eps * jnp.abs(loss)

    def damping_factor(self, change: Array, predicted: Array, decay: float) -> Array:
        """Returns what to multiply the damping by. `decay` is for a good prediction."""
        ratio = change / nonzero(predicted)
        cases = [
            (~jnp.isfinite(predicted), _DAMPING_ON_REJECTION / decay),
            (self.is_hidden(predicted), 1),
            (~(change <= 0), _DAMPING_ON_REJECTION),
            (ratio < 0.25, 1 / decay),
            (ratio > _OVERDAMPED, min(_DAMPING_WHEN_OVERDAMPED, decay)),
            (ratio > 0.75, decay),
        ]
        return jnp.select([x for x, _ in cases], [x for _, x in cases], 1)

    def conclude(
        self, state: ExactState, step: Leaves, last: Leaves, ok: Array, accepted: Array
    ) -> tuple[Leaves, Leaves, ExactState]:
        """Returns the step to take, the one to remember, and the state after it."""
        step = {i: jnp.where(ok & accepted, x, 0) for i, x in step.items()}
        step = _sharding.shard_like(step, last)
        slope = jnp.where(accepted, dot(self.excess, step), 0).astype(
            state.excess_slope.dtype
        )
        return (
            step,
            optax.tree.where(ok, step, last),
            state._replace(
                rejected_steps=saturating_add(state.rejected_steps, ok & ~accepted),
                excess_slope=jnp.where(ok, slope, state.excess_slope),
                excess_curvature=jnp.where(
                    ok, self.excess_curvature, state.excess_curvature
                ),
            ),
        )


def unfrozen(x: Leaves, gradient: Leaves) -> Leaves:
    """A parameter with no gradient at all is frozen, and is left out of the model."""
    return {i: jnp.where((gradient[i] != 0).any(), x[i], 0) for i in x}
