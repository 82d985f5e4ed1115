"""Gives each direction its length."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks.factors import gathered
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.stacks.matrices import Matrices, Stacks
from kfac_lite._optimizer.step.momentum import Momentum
from kfac_lite.linalg._common import abs_square, nonzero, safe_sqrt

# The root mean square of a typical step of Adam's, so that learning rates carry over.
STEP_RMS = 0.2
# The limit on a layer's effect leaves it at least this fraction of its step.
SHORTEST = 0.1
# The projection is whole while the gradient's mean slope along the weights is below the
# first of these, and is gone at the second.
FLAT, STEEP = 0.04, 0.06
# Momentum that is this small beside its partner's is what remains of a frozen gradient.
_FROZEN = 1e-14


def default(
    plan: Plan,
    matrices: Matrices,
    directions: Stacks,
    fractions: Array,
    momentum: Momentum,
    weights: Leaves | None,
) -> Stacks:
    """Returns the default rule's steps, which turn each matrix more than they grow it.

    Steps of a fixed size make a weight grow whether or not the loss gains by it, and
    each then turns it by less. So the step's part along the weight is replaced by that
    of the normalised gradient, which is zero unless the loss depends on that size.
    """
    if not directions:
        return []
    gradient = momentum.gradient
    w = matrices.take(weights or {i: jnp.zeros_like(x) for i, x in gradient.items()})
    # An entry that has never had a gradient does not move.
    x, w = (
        matrices.map(lambda y, m: jnp.where(m == 0, 0, y), y, momentum.stacks)
        for y in (directions, w)
    )
    xx, ww, xw, gw = matrices.means(
        lambda x, w, g: [
            abs_square(x),
            abs_square(w),
            (x.conj() * w).real,
            (g.conj() * w).real,
        ],
        *(x, w, matrices.view(gradient)),
    )
    x_size, w_size = nonzero(safe_sqrt(xx)), nonzero(safe_sqrt(ww))
    slope = (gw / nonzero(momentum.magnitudes) / w_size).clip(-1, 1)
    along = _flatness(matrices, slope) * (slope - xw / x_size / w_size)
    length = STEP_RMS * fractions * _limits(plan, matrices, momentum.magnitudes)
    return matrices.map(
        lambda x, w, a, b: a * x + b * w, x, w, length / x_size, length * along / w_size
    )


def fixed(
    matrices: Matrices, directions: Stacks, fractions: Array, momentum: Momentum
) -> Stacks:
    """Returns steps with a fixed root mean square."""
    (squares,) = matrices.means(lambda x: [abs_square(x)], directions)
    return scaled(
        matrices,
        directions,
        STEP_RMS * fractions / nonzero(safe_sqrt(squares)),
        momentum,
    )


def over_curvature(plan: Plan, curvatures: Array, damping: Array) -> Array:
    """Returns the natural step's lengths, since its factors were normalised."""
    flat = nonzero(damping) if plan.options.absolute_damping else 1
    return 1 / jnp.where(curvatures == 0, flat, curvatures)


def scaled(
    matrices: Matrices, directions: Stacks, lengths: Array, momentum: Momentum
) -> Stacks:
    """A preconditioner mixes a kernel with its bias, but one that is frozen stays."""
    kernel, bias = momentum.in_kernels, momentum.in_biases
    return matrices.map(
        lambda x, is_bias, kernel, bias: x * jnp.where(is_bias, bias, kernel),
        directions,
        matrices.bias_rows(),
        jnp.where(kernel > _FROZEN * bias, lengths, 0),
        jnp.where(bias > _FROZEN * kernel, lengths, 0),
    )


def capped(steps: Leaves, momentum: Leaves, limit: ArrayLike | None) -> Leaves:
    """Caps the natural step's squared Fisher norm. An infinite limit caps nothing."""
    if limit is None:
        return steps
    squared_norm = optax.tree.vdot(steps, momentum).real
    excess = squared_norm / jnp.where(squared_norm > limit, limit, 1)
    return optax.tree.scale(
        jax.lax.rsqrt(jnp.where(squared_norm > limit, excess, 1)), steps
    )


def _flatness(matrices: Matrices, slopes: Array) -> Array:
    """Falls from 1 to 0 as the loss comes to depend on the weights' sizes.

    Growing a weight is then a stiff direction, which the preconditioner has taken care
    to move along slowly, and a projection would undo that.
    """
    slope = jnp.average(jnp.abs(slopes), weights=matrices.sizes.astype(slopes.dtype))
    return ((STEEP - slope) / (STEEP - FLAT)).clip(0, 1)


def _limits(plan: Plan, matrices: Matrices, magnitudes: Array) -> Array:
    """Shortens a step that moves the predictions more than a whole model's would.

    For steps of one size, a layer's effect is in proportion to the norm of its
    gradient, and L independent effects add up to √L times one. The groups, experts or
    modes that one product applies count as one layer.
    """
    members = matrices.each(
        lambda x: max((use.groups for use in plan.layers[x.name].uses), default=1)
    )
    firsts = np.concatenate(
        [np.arange(x.stack) for group in plan.groups for x in group.blocks]
    )
    layer = np.cumsum(firsts % members == 0) - 1
    sizes = np.bincount(layer, matrices.sizes).astype(magnitudes.dtype)
    means = gathered(magnitudes / members.astype(magnitudes.dtype), layer, 0).sum(1)
    effects = means * (sizes / sizes.max()) ** 0.5
    # A geometric mean would sink with the layers that have next to no gradient yet, as
    # half of a LoRA has, and every other layer would then be shortened.
    counted = jnp.where(means > 0, sizes, 0)
    typical = (effects * (counted / nonzero(counted.sum()))).sum()
    together = typical * jnp.sqrt((means > 0).sum(dtype=typical.dtype))
    return (together / nonzero(effects)).clip(SHORTEST, 1)[layer]
