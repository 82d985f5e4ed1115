"""Reduces K-FAC's state to the few numbers that show how it is doing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kfac_lite import tree
from kfac_lite._transformation.diagnostics import diagnostics
from kfac_lite.summaries._reductions import Histogram, histograms


@functools.partial(jax.jit, static_argnames="spectra")
def measure(
    state: Any, grads: Any, updates: Any, spectra: bool
) -> tuple[dict[str, Any], dict[str, Histogram]]:
    """Returns the scalars and the histograms of `Writer.health`, by tag."""
    found = diagnostics(state, spectra=spectra)
    scalars = {
        "damping": found.damping,
        "skipped_steps": found.skipped_steps,
        "skipped_statistics": found.skipped_statistics,
        "failed_factorizations": found.failed_factorizations,
        "rejected_steps": found.rejected_steps,
    }
    if grads is not None:
        scalars["angle_degrees"] = _angle(grads, updates)
    buckets = {}
    for name, block in found.blocks.items():
        scalars[f"age/{name}"] = block.age
        for factor, traces in block.traces.items():
            scalars[f"trace/{name}/{factor}"] = traces.mean()
        for factor, values in (block.eigenvalues or {}).items():
            largest = values[:, -1:]
            values = jnp.maximum(values, jnp.finfo(values.dtype).eps * largest)
            conditions = values[:, -1] / values[:, 0]
            scalars[f"condition/{name}/{factor}"] = jnp.nanmax(conditions)
            buckets[f"log10_spectrum/{name}/{factor}"] = histograms(jnp.log10(values))
    return scalars, buckets


def _angle(grads: Any, updates: Any) -> jax.Array:
    """The degrees between the step and steepest descent, or NaN if either is zero."""
    has_direction = [
        jnp.array([x.any() for x in jax.tree.leaves(vector)]).any()
        for vector in (grads, updates)
    ]
    angle = jnp.degrees(jnp.arccos(-tree.cosine_similarity(grads, updates)))
    return jnp.where(jnp.array(has_direction).all(), angle, jnp.nan)
