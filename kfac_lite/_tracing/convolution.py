"""Spells a small convolution as a matrix product.

XLA runs a `lax.cond` on a GPU without asking the host only if its branches hold no
library convolution. That wait costs a small model more than its statistics do.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from kfac_lite import _sharding
from kfac_lite._tracing.jaxprs import shape_of

_MOST_PATCH_ENTRIES = 2**24
_LARGEST_WINDOW = 27


def pays(eqn: JaxprEqn, x: Array, kernel: Array) -> bool:
    if eqn.primitive.name != "conv_general_dilated" or jax.default_backend() != "gpu":
        return False
    params, outputs = eqn.params, math.prod(shape_of(eqn.outvars[0]))
    out, _, *window = (kernel.shape[i] for i in params["dimension_numbers"][1])
    return (
        params["feature_group_count"] == params["batch_group_count"] == 1
        and math.prod(window) <= _LARGEST_WINDOW
        and 0 < outputs * kernel.size <= _MOST_PATCH_ENTRIES * out**2
        and _sharding.mesh_of((x, kernel)) is None
    )


def as_product(eqn: JaxprEqn, x: Array, kernel: Array) -> Array:
    """Evaluates an ungrouped convolution."""
    params = eqn.params
    image_spec, kernel_spec, output_spec = params["dimension_numbers"]
    x = x.transpose(image_spec[0], *image_spec[2:], image_spec[1])
    kernel = kernel.transpose(*kernel_spec[2:], kernel_spec[1], kernel_spec[0])
    edges = [(*p, d - 1) for p, d in zip(params["padding"], params["lhs_dilation"])]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    positions = np.take(shape_of(eqn.outvars[0]), output_spec[2:])
    strides = np.array(params["window_strides"], int)
    shifted = []
    for offset in itertools.product(*map(range, kernel.shape[:-2])):
        start = np.array(offset, int) * np.array(params["rhs_dilation"], int)
        stop = start + (positions - 1) * strides + 1
        shifted.append(
            jax.lax.slice(
                x, (0, *start, 0), (len(x), *stop, x.shape[-1]), (1, *strides, 1)
            )
        )
    y = jnp.matmul(
        jnp.concatenate(shifted, -1),
        kernel.reshape(-1, kernel.shape[-1]),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    order = (output_spec[0], *output_spec[2:], output_spec[1])
    return y.transpose(np.argsort(order).tolist())
