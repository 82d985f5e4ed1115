"""Pulls a weight that has grown back towards the size at which training found it.

Steps of a fixed size make a weight grow without end, and each then turns it by less. In
front of a normalisation only that angle matters, so the growth would slow learning down
in a way that the schedule never asked for. Hyperball (arXiv 2606.16899) fixes each norm
outright. A pull needs no knowledge of the learning rate, and leaves room to grow.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._optimizer import batching
from kfac_lite._optimizer.plan import Leaves, Plan
from kfac_lite._optimizer.rules.base import STEP_RMS, Hold
from kfac_lite._tracing.layout import Layout
from kfac_lite.linalg._common import end_to_end, nonzero, safe_sqrt

# Each limit grows as the root of 1 + steps over this. At a constant rate only growth
# quietens the noise, and a long run without any ends at many times the loss.
_GROWTH_STEPS = 2000


@dataclasses.dataclass(frozen=True)
class Held:
    """A stack of matrices that is held.

    Attributes:
        kernel: Where they lie in their leaf, or None if the whole leaf is one.
        inputs: How many inputs each is taken to have.
        places: Where they lie in the state's vectors.
    """

    leaf: int
    kernel: Layout | None
    shape: tuple[int, ...]
    inputs: int
    places: range
    hold: Hold

    def take(self, leaf: Array) -> Array:
        return self.kernel.take(leaf) if self.kernel else leaf.reshape(self.shape)


def find(plan: Plan) -> list[Held]:
    """Returns the matrices that the plan's rule holds."""
    held = []
    parts = [(x.block, x.layer, x.block.kernel, plan.places[x]) for x in plan.by_name]
    # A bias that is folded into its kernel's layer has none of its own.
    blocks = {block.leaf: (block, layer) for block, layer in plan.blocks.items()}
    parts += [(*x, None, plan.places[i]) for i, x in blocks.items() if i in plan.adam]
    for block, layer, kernel, places in parts:
        whole = plan.shapes[layer.leaf]
        hold = plan.options.rule.hold(block, layer)
        if hold and (layer.kernel or layer.kind == "tnt"):
            columns = math.prod(whole[-1:])
            shape = kernel.shape if kernel else (1, math.prod(whole[:-1]), columns)
            held.append(Held(layer.leaf, kernel, shape, block.inputs, places, hold))
    return held


def pull(
    held: Sequence[Held],
    step: Leaves,
    weights: Leaves,
    first_rms: Array,
    fractions: Array,
    count: Array,
) -> tuple[Leaves, Array]:
    """Returns the step with the pull added, and the new `first_rms`.

    Args:
        first_rms: The size of each matrix on its first step, or 0 before that. It
            is not read at `init`, since pretrained weights may be loaded after that.
        fractions: The part of a full step that each matrix takes.
        count: The number of steps so far.
    """
    counts = [x.shape[0] for x in held]
    places = np.concatenate([x.places for x in held])
    wide = {x.leaf: weights[x.leaf].astype(first_rms.dtype) for x in held}
    # All the matrices share the kernel that sums over their rows.
    rows = [x.take(jnp.square(wide[x.leaf])).mean(2) / x.shape[1] for x in held]
    rms = safe_sqrt(batching.join_padded(rows).sum(1))

    # A weight that starts at zero may grow to the usual size of an initialisation.
    usual = np.repeat([x.inputs**-0.5 for x in held], counts)
    starting = (first_rms[places] == 0) & (rms > 0) & jnp.isfinite(rms)
    first = jnp.where(starting, jnp.maximum(rms, usual), first_rms[places])
    room, strength = np.repeat([x.hold for x in held], counts, axis=0).T
    limit = room * first * jnp.sqrt(1 + count.astype(rms.dtype) / _GROWTH_STEPS)
    pulls = STEP_RMS * strength * fractions[places] * (1 - limit / nonzero(rms))
    decays = jnp.where(rms > limit, pulls / nonzero(rms), 0).astype(rms.dtype)

    step = dict(step)
    for x, span in zip(held, end_to_end(counts)):
        weight = wide[x.leaf]
        decay = jnp.broadcast_to(decays[span, None, None], x.shape)
        decay = x.kernel.add(decay, None, weight.shape) if x.kernel else decays[span][0]
        step[x.leaf] += (decay * weight).astype(step[x.leaf].dtype)
    return step, first_rms.at[places].set(first.astype(first_rms.dtype))
