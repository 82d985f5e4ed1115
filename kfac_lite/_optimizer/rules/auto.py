"""`step_rule="auto"`: the default, and the only rule that a release may change.

A hidden matrix takes the direction of `orthogonal`, a head that of `rms`, and a table
or a vector Adam's step. `step/length.py` then sizes them. docs/mathematics.md states
the whole, and docs/benchmarks.md says what each constant is worth.
"""

import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._optimizer.rules import polar, rms
from kfac_lite._optimizer.rules.base import Direction, Measured
from kfac_lite._tracing.layers import Layer

# What the user's damping is multiplied by, if there is a loss to measure. Whitening by
# lightly damped factors would lengthen the step along noise.
HEAVY_DAMPING = 10
# Whitening has evened the singular values out, so fewer than Muon's five will do.
ITERATIONS = 3


def choose(block: Block, layer: Layer, estimator: str) -> Direction | None:
    # Words differ so much in frequency that damping would stall the rare ones. So the
    # head that predicts them takes Adam's step, as the table that reads them does.
    if block.entrywise or layer.predicts_words:
        return None
    # Factors that are made from gradients alone are too rough to whiten by.
    if not layer.uses:
        return polar.choose(block, layer, estimator)
    if not layer.hidden:
        return rms.choose(block, layer, estimator)
    return Direction("orthogonal", (-0.5, -0.5), ITERATIONS, whitened=True)


def damping(damping: Array, measured: Measured) -> Array:
    """The example batch never changes, so its accidents do not average out."""
    return damping * jnp.maximum(measured.scarcity, 1)
