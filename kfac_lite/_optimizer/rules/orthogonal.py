"""`step_rule="orthogonal"`: orthogonalises where the momentum is white."""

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
from kfac_lite._optimizer.rules.polar import Polar
from kfac_lite._tracing.layers import Layer


class Orthogonal(Polar):
    """The direction is ``A^-½ orth(A^-½ M G^-½) G^-½``."""

    @classmethod
    def choose(cls, block: Block, layer: Layer, estimator: str) -> Rule | None:
        # Factors made from gradients have only the power -½, so the step is polar.
        if block.entrywise or not layer.uses:
            return Polar.choose(block, layer, estimator)
        how = Orthogonalization(squarest_split(block.dims), 5)
        return cls(safe_powers(block, layer, estimator), orthogonalization=how)

    @property
    def whitens(self) -> bool:
        return True

    def apply(
        self,
        state: RuleState,
        preconditioner: Preconditioner,
        momentum: Array,
        magnitude: Array,
    ) -> tuple[Array, RuleState]:
        return preconditioner.whiten(momentum), state

    def finish(self, preconditioner: Preconditioner, x: Array) -> Array:
        return preconditioner.unwhiten(x)
