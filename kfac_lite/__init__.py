"""K-FAC for JAX, as a drop-in `optax.GradientTransformation`."""

from kfac_lite import accumulators, baselines, linalg, losses, parallel, summaries, tree
from kfac_lite._curvature.curvature import Curvature
from kfac_lite._curvature.estimate import estimate_curvature
from kfac_lite._curvature.products import ggn_vector_product, hessian_vector_product
from kfac_lite._optimizer.describe import Description, describe
from kfac_lite._optimizer.diagnostics import Diagnostics, diagnostics
from kfac_lite._optimizer.exact.adaptive import adaptive_kfac
from kfac_lite._optimizer.exact.gauss_newton import gauss_newton
from kfac_lite._optimizer.kfac import kfac, scale_by_kfac
from kfac_lite._optimizer.state.restoring import restore
from kfac_lite._optimizer.train_state import TrainState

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
