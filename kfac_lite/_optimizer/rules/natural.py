"""`step_rule="natural"`: the textbook step of Martens and Grosse (2015).

It is ``(A ⊗ G + λ I)⁻¹ M``, with λ shared out between the factors in proportion to
their mean eigenvalues. Its length comes from the curvature, and is not rescaled.
"""

from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules.base import Direction, Measured
from kfac_lite._tracing.layers import Layer
from kfac_lite.linalg._common import nonzero


def choose(block: Block, layer: Layer, estimator: str) -> Direction:
    return Direction("natural", (-1.0,) * len(block.factors))


def relative_damping(damping: Array, measured: Measured) -> Array:
    """λ is `damping` times the mean eigenvalue of ``A ⊗ G``."""
    return damping ** (1 / measured.factors)


def absolute_damping(damping: Array, measured: Measured) -> Array:
    """λ is `damping`, as in kfac-jax."""
    return relative_damping(damping, measured) / nonzero(measured.curvature)
