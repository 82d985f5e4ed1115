"""What a step rule is."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from kfac_lite._blocks.base import Block
from kfac_lite._tracing.layers import Layer


class Direction(NamedTuple):
    """How one layer's momentum M becomes the direction of its step.

    With P for the product of the damped factors, each raised to its power, the
    direction is ``P M``, or ``polar(P M)``, or ``Pᵀ polar(P M)``.

    Attributes:
        name: What `describe` calls it.
        powers: -1, -½ or 0 for each factor. One whose power is 0 is not stored.
        iterations: How many Newton-Schulz iterations make up `polar`, if any do.
        whitened: Whether `polar` is taken where P has whitened the momentum, so that
            ``Pᵀ`` follows. Only ``PᵀP`` matters then, and P need not be symmetric.
    """

    name: str
    powers: tuple[float, ...]
    iterations: int = 0
    whitened: bool = False


class Measured(NamedTuple):
    """What is known of the factors when their damping is chosen, one entry for each.

    Attributes:
        factors: How many factors its layer has.
        curvature: The geometric mean of those factors' mean eigenvalues.
        scarcity: Its width over the example batch's rows, if it was measured on those.
    """

    factors: ArrayLike
    curvature: Array
    scarcity: ArrayLike = 0


class StepRule(NamedTuple):
    """What `step_rule` names.

    Attributes:
        choose: Maps a block, its layer and the estimator to the layer's direction, or
            to None for Adam's step.
        damping: Maps the user's damping to each factor's, which is relative to that
            factor's mean eigenvalue.
    """

    choose: Callable[[Block, Layer, str], Direction | None]
    damping: Callable[[Array, Measured], Array] = lambda damping, _: damping


def safe_powers(
    block: Block, layer: Layer, estimator: str, empirical_power: float = 0.0
) -> tuple[float, ...]:
    """Returns the most negative powers that the layer's factors are safe to take.

    Only the true Fisher may be inverted whole. A factor made from real gradients
    shrinks along the directions that are nearly solved, so its inverse overshoots.

    Args:
        empirical_power: The power of G under the empirical Fisher.
    """
    if not layer.uses:
        return (-0.5,) * len(block.factors)
    return -1.0, empirical_power if estimator == "empirical" else -1.0
