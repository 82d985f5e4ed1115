"""Chooses the metric K in which the step is damped: ``(JᵀJ + λ K)⁻¹ g``.

A network's weights share one scale, so for them K is the identity, unless `whitening`
changes that. Any other parameter may have a unit of its own, and is damped in
proportion to its own curvature, as in Marquardt (1963). Its unit then changes no step.
"""

import math
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._transformation.trained import Trained
from kfac_lite.linalg._common import nonzero

# A column's size is forgotten at this rate. If it were not remembered, a parameter
# could run off to where it has no effect. If it were never forgotten, one outlier would
# hold it still.
MEMORY = 0.7
# A parameter on which the predictions depend less, for a given relative change, than on
# another has its column's size raised by up to this factor. Without that, an amplitude
# would fall towards zero before a rate in its exponent had moved.
MOST_RELATIVE = 100
# A matrix for which no layer was found is taken for a network's, from this size.
_SMALLEST_WEIGHT = 17


def with_own_units(trained: Trained, model: Model) -> list[int]:
    """Returns the leaves that are no weights of a network."""
    deep = any(layer.hidden for layer in model.layers)
    weights = set()
    for layer in model.layers:
        places = [x for x in (layer.kernel, layer.bias) if x]
        large = math.prod(trained.shapes[layer.leaf]) >= _SMALLEST_WEIGHT
        if (
            (deep and places)
            or layer.kind == "embedding"
            or (layer.kind == "tnt" and large)
        ):
            weights |= {layer.leaf, *(part.leaf for x in places for part in x.parts)}
    return [i for i in trained.shapes if i not in weights]


def column_sizes(
    own: Collection[int],
    squares: Leaves,
    before: Leaves,
    params: Leaves,
    gradient: Leaves,
    loss: Array,
) -> Leaves:
    """Returns the recent size of the Jacobian's columns, for the leaves `own`."""
    # A sum of squares has columns at least this large. This stands in for them where a
    # robust loss has no curvature.
    root = jnp.sqrt(nonzero(2 * jnp.abs(loss)))
    sizes = {
        i: jnp.maximum(jnp.sqrt(squares[i]), jnp.abs(gradient[i]) / root) for i in own
    }
    if len(own) == len(squares):
        most = jnp.stack([jnp.abs(sizes[i] * params[i]).max() for i in own]).max()
        for i, x in sizes.items():
            relative = jnp.where(
                params[i] == 0, jnp.inf, most / nonzero(jnp.abs(params[i]))
            )
            sizes[i] = jnp.minimum(MOST_RELATIVE * x, relative)
    return {
        i: jnp.maximum(sizes[i], MEMORY * before[i]).astype(before[i].dtype)
        for i in own
    }


def roots(sizes: Leaves, squares: Leaves) -> Leaves:
    """Returns the root of K's diagonal, in units in which a network's is 1."""
    weights = [x for i, x in squares.items() if i not in sizes]
    total = jnp.asarray(sum(x.sum() for x in weights))
    unit = jnp.sqrt(nonzero(total / max(sum(x.size for x in weights), 1)))
    return {
        i: nonzero(sizes[i] / unit).astype(x.dtype) if i in sizes else jnp.ones_like(x)
        for i, x in squares.items()
    }
