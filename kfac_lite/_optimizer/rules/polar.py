"""`step_rule="polar"`: K-FAC's direction, orthogonalised as in Muon."""

from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._blocks.tnt import squarest_split
from kfac_lite._optimizer.rules.base import (
    Orthogonalization,
    Preconditioner,
    Rule,
    RuleState,
    safe_powers,
)
from kfac_lite._optimizer.rules.rms import Rms
from kfac_lite._tracing.layers import Layer


class Polar(Rule):
    """The direction is ``orth(A⁻¹ M G⁻¹)``, the polar factor of K-FAC's."""

    @classmethod
    def choose(cls, block: Block, layer: Layer, estimator: str) -> Rule | None:
        if block.entrywise or len(block.dims) == 1:
            return Rms.choose(block, layer, estimator)
        # A small matrix that K-FAC has already evened out has no tiny singular values.
        easy = bool(layer.uses) and min(block.dims) <= 128
        powers = safe_powers(block, layer, estimator, empirical_power=-0.5)
        how = Orthogonalization(squarest_split(block.dims), 3 if easy else 5)
        return cls(powers, orthogonalization=how)

    def apply(
        self,
        state: RuleState,
        preconditioner: Preconditioner,
        momentum: Array,
        magnitude: Array,
    ) -> tuple[Array, RuleState]:
        return preconditioner(momentum), state
