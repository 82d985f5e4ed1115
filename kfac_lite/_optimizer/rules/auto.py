"""`step_rule="auto"`: the default, and the only rule that a release may change.

A hidden matrix takes the direction of `orthogonal`, a head that of `rms`, and a table or
a vector Adam's step. `step/length.py` then sizes them. docs/mathematics.md states the
whole, and docs/benchmarks.md says what each constant is worth.
"""

import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules import rms
from kfac_lite._optimizer.rules.base import Direction, Measured
from kfac_lite._tracing.layers import Layer

# What the user's damping is multiplied by. The named rules keep it as it is.
HEAVY_DAMPING = 5
# Whitening has already evened the singular values out, so fewer than Muon's five will do.
ITERATIONS = 3


def choose(block: Block, layer: Layer, estimator: str) -> Direction | None:
    # Words differ so much in frequency that damping would stall the rare ones. So the
    # head that predicts them takes Adam's step, as the table that reads them does.
    if block.entrywise or layer.predicts_words:
        return None
    if len(block.dims) == 1 or (layer.uses and not layer.hidden):
        return rms.choose(block, layer, estimator)
    # A factor that is made from gradients is the square of one that K-FAC measures.
    power = -0.5 if layer.uses else -0.25
    return Direction("orthogonal", (power, power), ITERATIONS, whitened=True)


def damping(damping: Array, measured: Measured) -> Array:
    """A factor that rests on few rows has small eigenvalues that are only noise."""
    return damping * jnp.maximum(measured.scarcity, 1)
