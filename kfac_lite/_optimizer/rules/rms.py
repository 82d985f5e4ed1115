"""`step_rule="rms"`: K-FAC's direction ``A⁻¹ M G⁻¹``, at a fixed root mean square."""

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules.base import Direction, safe_powers
from kfac_lite._tracing.layers import Layer


def choose(block: Block, layer: Layer, estimator: str) -> Direction | None:
    if block.entrywise:
        return None
    return Direction("rms", safe_powers(block, layer, estimator))
