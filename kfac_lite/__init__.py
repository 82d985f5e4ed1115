"""K-FAC for JAX, as a drop-in `optax.GradientTransformation`."""

from kfac_lite import accumulators, baselines, linalg, losses, parallel, summaries, tree
from kfac_lite._checkpoints.restoring import restore
from kfac_lite._curvature.curvature import Curvature
from kfac_lite._curvature.estimate import estimate_curvature
from kfac_lite._curvature.products import ggn_vector_product, hessian_vector_product
from kfac_lite._gauss_newton.optimizer import gauss_newton
from kfac_lite._kfac.adaptive import adaptive_kfac
from kfac_lite._kfac.describe import Description, describe
from kfac_lite._kfac.optimizer import kfac, scale_by_kfac
from kfac_lite._transformation.diagnostics import Diagnostics, diagnostics
from kfac_lite._transformation.train_state import TrainState

__all__ = [
    "Curvature",
    "Description",
    "Diagnostics",
    "TrainState",
    "accumulators",
    "adaptive_kfac",
    "baselines",
    "describe",
    "diagnostics",
    "estimate_curvature",
    "gauss_newton",
    "ggn_vector_product",
    "hessian_vector_product",
    "kfac",
    "linalg",
    "losses",
    "parallel",
    "restore",
    "scale_by_kfac",
    "summaries",
    "tree",
]
