"""`step_rule="orthogonal"`: the direction ``A^-½ polar(A^-½ M G^-½) G^-½``."""

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules import polar
from kfac_lite._optimizer.rules.base import Direction, safe_powers
from kfac_lite._tracing.layers import Layer


def choose(block: Block, layer: Layer, estimator: str) -> Direction | None:
    # Factors made from gradients have only the power -½, so their step is polar.
    if block.entrywise or not layer.uses:
        return polar.choose(block, layer, estimator)
    halves = tuple(power / 2 for power in safe_powers(block, layer, estimator))
    return Direction("orthogonal", halves, iterations=5, whitened=True)
