"""`step_rule="polar"`: K-FAC's direction made orthogonal, ``polar(A⁻¹ M G⁻¹)``."""

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules import rms
from kfac_lite._optimizer.rules.base import Direction, safe_powers
from kfac_lite._tracing.layers import Layer


def choose(block: Block, layer: Layer, estimator: str) -> Direction | None:
    if block.entrywise or len(block.dims) == 1:
        return rms.choose(block, layer, estimator)
    # A small matrix that K-FAC has already evened out has no tiny singular values.
    iterations = 3 if layer.uses and min(block.dims) <= 128 else 5
    powers = safe_powers(block, layer, estimator, empirical_power=-0.5)
    return Direction("polar", powers, iterations)
