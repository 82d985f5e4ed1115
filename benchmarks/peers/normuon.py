"""NorMuon (Li et al., 2025): Muon, then a running scale for each output unit."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.peers import _matrices

_DECAY = 0.95


def scale_by_normuon(as_matrices: Any, momentum: Any) -> optax.GradientTransformation:
    def init(stack: Array) -> Array:
        return jnp.zeros_like(stack[:, :1].real)

    def finish(x: Array, scales: Array) -> tuple[Array, Array]:
        by_unit = _matrices.squares(x).mean(1, keepdims=True)
        scales = _DECAY * scales + (1 - _DECAY) * by_unit
        return _matrices.at_adams_size(x * jax.lax.rsqrt(scales + 1e-20)), scales

    even = _matrices.stacked(as_matrices, init, lambda x, own, _: (x, own), finish)
    return optax.chain(optax.trace(momentum, nesterov=True), even)
