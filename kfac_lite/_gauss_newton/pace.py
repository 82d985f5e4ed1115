"""Holds the steps back when each has a batch of its own.

A step that is judged only on its own batch fits that batch, noise and all. But each new
batch gives an honest loss before the step. While that falls quickly, nothing is held
back. As it levels out, the steps are shortened and damped, and so average over batches.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._tracing.parameters import is_key
from kfac_lite._tracing.subsample import scramble
from kfac_lite.linalg._common import nonzero

# The logarithm of the loss is averaged over windows of this share of the steps so far,
# and of at least this many.
WINDOW_SHARE, SHORTEST_WINDOW = 0.2, 8
# Once a window lowers it by less than `QUICK`, a step has at most the length `STEADY`.
QUICK, STEADY = 1.0, 0.3
# One that lowers it by less than `STALLED` multiplies the longest length by `SHORTER`,
# down to `SHORTEST`. Any other undoes that.
STALLED, SHORTER, SHORTEST = 0.1, 0.7, 0.03
# The least damping falls by a factor of e for each 1/40 that recent steps have each
# taken off the logarithm of the next batch's loss.
TRUST, RECENT_STEPS = 40, 4
# The least damping is for a variance of this many times that of the noise.
NOISE = 4
# The loss is taken for noise, unless `System.roughness` is below this. Otherwise a
# plateau would pass for noise, and be damped too much ever to be left.
SMOOTH = 0.1
# A network's next direction is the one nearest to this much of the last. After a long
# step it is less, since little of the last direction is then left to take.
MOMENTUM, MOMENTUM_PER_REMAINDER = 0.9, 1.3
# A direction of which less than this could be taken was too long, and is cut down.
SHORT = 0.25
# The factors of K-FAC's metric are at least this share of the identity.
LEAST_IDENTITY = 0.1


class Pace(NamedTuple):
    """What is remembered of the batches so far.

    Attributes:
        checksum: The last batch's, or 0 before the first.
        shortening: One less the longest length that a step on a new batch may have.
        momentum: What the last update is multiplied by, to give the next momentum.
        gain: The recent steps' mean relative gain, each on the batch after its own.
        level, seen: The sum and the number of the losses' logarithms in this window.
        last_level: Their mean in the last window, or 0 before the first has ended.
        smooth: 1 if the residuals were no noise when this window began, or else 0.
    """

    checksum: Array
    shortening: Array
    momentum: Array
    gain: Array
    level: Array
    seen: Array
    last_level: Array
    smooth: Array

    def observe(self, step: Array, loss: Array, loss_before: Array) -> "Pace":
        """Takes a new batch's loss, and what it would be without the last step."""
        gain = 2 * (loss_before - loss) / nonzero(jnp.abs(loss_before) + jnp.abs(loss))
        gain = jnp.where(jnp.isfinite(gain), gain.clip(-1, 1), 0)
        level = self.level + jnp.sign(loss) * jnp.log(nonzero(jnp.abs(loss)))
        seen = self.seen + 1
        ends = seen >= jnp.maximum(WINDOW_SHARE * step, SHORTEST_WINDOW)
        fall = jnp.where(self.last_level == 0, QUICK, self.last_level - level / seen)
        old = 1 - self.shortening
        new = jnp.where(fall < STALLED, old * SHORTER, old / SHORTER)
        new = new.clip(
            SHORTEST, jnp.where(fall < QUICK, STEADY, jnp.maximum(old, STEADY))
        )
        found = self._replace(
            shortening=jnp.where(ends, 1 - new, self.shortening),
            gain=self.gain + (gain - self.gain) / RECENT_STEPS,
            level=jnp.where(ends, 0, level),
            seen=jnp.where(ends, 0, seen),
            last_level=jnp.where(ends, level / seen, self.last_level),
        )
        return _sharding.cast_like(found, self)

    def least_damping(self, noise: Array, weights: Array) -> Array:
        """Returns the damping at which a step that fits only noise is as large as the
        weights. It is higher still once the steps have been shortened.

        Args:
            noise: The variance of the noise in a residual.
            weights: The mean square of the parameters.
        """
        shortened = jnp.maximum(STEADY / (1 - self.shortening), 1)
        least = NOISE * noise / nonzero(weights) * shortened**2
        return least * jnp.exp(-TRUST * self.gain)

    def restraint(self, fresh: Array, least: Array) -> tuple[Array, Array, Array]:
        """Returns a step's `momentum`, its longest length and its `Request.identity`.

        All three are for slow progress. They give way to the plain Gauss-Newton step,
        as far as recent steps have each gained on the next batch.

        Args:
            fresh: Whether the batch is new.
            least: The least damping, as a share of the step's own.
        """
        quick = fresh * self.gain.clip(0, 1)
        # K-FAC's metric would fit noise, or a fixed batch, with a rougher function. So
        # it is for fresh batches, and leaves no direction with under the least damping.
        identity = jnp.maximum(quick, jnp.sqrt(least)).clip(LEAST_IDENTITY, 1)
        return (
            self.momentum * (1 - quick),
            jnp.where(fresh, jnp.maximum(1 - self.shortening, quick), 1),
            jnp.where(fresh, identity, 1),
        )

    def stepped(self, checksum: Array, length: Array, smooth: Array) -> "Pace":
        """Remembers a step of this length, on the batch with this checksum."""
        momentum = jnp.minimum(MOMENTUM, MOMENTUM_PER_REMAINDER * (1 - length))
        momentum /= jnp.maximum(length, SHORT)
        return self._replace(checksum=checksum, momentum=momentum, smooth=smooth)


def checksum(arrays: Sequence[Any], axes: Sequence[Hashable]) -> Array:
    """Returns a number other than 0, which changes whenever any device's batch does."""

    def total(*arrays: Array) -> Array:
        found = jnp.zeros((), jnp.uint32)
        for x in arrays:
            x = jax.random.key_data(x) if is_key(x) else x
            bits = jax.lax.bitcast_convert_type(x.real.astype(jnp.float32), jnp.uint32)
            found = scramble(found) + scramble(bits).sum(dtype=jnp.uint32)
        return found

    found = _sharding.automatic(total, *map(jnp.asarray, arrays))
    return parallel.sum(_sharding.vary(found, _sharding.checked(axes)), axes) | 1
