"""Parameters that are only multiplied or added entry by entry."""

import jax
from jax import Array

from kfac_lite._blocks.base import Factors
from kfac_lite._blocks.diagonal import Diagonal
from kfac_lite._tracing.records import Use
from kfac_lite.linalg._common import abs_square


class ScaleAndShift(Diagonal):
    """The Gauss-Newton diagonal: each row's own gradient, squared and summed."""

    kind = "scale_and_shift"

    def sums_of(self, use: Use, sums: Factors) -> Factors:
        return {"diagonal": use.layout.take(sums["diagonal"])}

    def measure(
        self, use: Use, other: Array, g: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        digits = use.piece.flat
        g = use.outputs(g).reshape([n for n, _ in digits]) * use.piece.scale
        g = (g if self.is_complex else g.real).astype(self.dtype)
        repeated = [i for i, (_, stride) in enumerate(digits) if stride == 0]
        total = self.share * abs_square(g).sum(repeated)
        return {"diagonal": total.reshape(1, -1).astype(self.dtype)}
