"""Respells convolutions, which XLA runs slowly inside a `lax.cond`."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from kfac_lite import _sharding
from kfac_lite._tracing.jaxprs import shape_of

_MOST_PATCH_ENTRIES = 2**28
_LARGEST_WINDOW = 27


def respelled(eqn: JaxprEqn, x: Array, kernel: Array) -> Array | None:
    """Evaluates a convolution, or returns None if it is best left as it is."""
    if _sharding.mesh_of((x, kernel)) is not None:
        return None
    if jax.default_backend() == "cpu":
        return channels_last(eqn, x, kernel)
    if jax.default_backend() == "gpu" and _is_small(eqn, kernel):
        return as_product(eqn, x, kernel)
    return None


def channels_last(eqn: JaxprEqn, x: Array, kernel: Array) -> Array:
    """Evaluates a convolution, and its input's cotangent, in the layout NHWC by HWIO.

    Inside a branch or a loop, a CPU has only a naive kernel for any other layout:
    https://github.com/jax-ml/jax/issues/12868.
    """
    params = dict(eqn.params)
    image_spec, kernel_spec, output_spec = params.pop("dimension_numbers")
    spatial = "abcdefgh"[: x.ndim - 2]

    def convolve(x: Array, kernel: Array, features: str = "IO") -> Array:
        order = [kernel_spec["OI".index(axis)] for axis in features]
        image = f"N{spatial}C"
        y = jax.lax.conv_general_dilated(
            x.transpose(image_order(image_spec)),
            kernel.transpose(*kernel_spec[2:], *order),
            dimension_numbers=(image, spatial + features, image),
            **params,
        )
        return y.transpose(np.argsort(image_order(output_spec)).tolist())

    def linearise(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (x, kernel), (dx, dkernel) = primals, tangents
        # The backward pass exchanges I and O.
        terms = [] if isinstance(dx, SymbolicZero) else [convolve(dx, kernel, "OI")]
        terms += [] if isinstance(dkernel, SymbolicZero) else [convolve(x, dkernel)]
        return convolve(x, kernel), sum(terms[1:], terms[0])

    function = jax.custom_jvp(lambda x, kernel: convolve(x, kernel))
    function.defjvp(linearise, symbolic_zeros=True)
    return function(x, kernel)


def as_product(eqn: JaxprEqn, x: Array, kernel: Array) -> Array:
    """Evaluates a convolution as a matrix product for each group of its features.

    A GPU runs a `lax.cond` without asking the host only if its branches hold no library
    convolution. That wait costs a small model more than its statistics do.
    """
    params = eqn.params
    image_spec, kernel_spec, output_spec = params["dimension_numbers"]
    x = x.transpose(image_order(image_spec))
    kernel = kernel.transpose(*kernel_spec[2:], kernel_spec[1], kernel_spec[0])
    x = padded(eqn, x)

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
    groups = params["feature_group_count"]
    patches = jnp.concatenate(
        [x.reshape(*x.shape[:-1], groups, -1) for x in shifted], -1
    )
    y = jnp.einsum(
        "...gi,igo->...go",
        patches,
        kernel.reshape(patches.shape[-1], groups, -1),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    y = jax.lax.collapse(y, -2)
    return y.transpose(np.argsort(image_order(output_spec)).tolist())


def image_order(spec: tuple[int, ...]) -> tuple[int, ...]:
    """Returns an input's or output's axes as ``(batch, *spatial, channel)``."""
    return spec[0], *spec[2:], spec[1]


def padded(eqn: JaxprEqn, x: Array) -> Array:
    """Pads and dilates an input that is in `image_order`, as the convolution does."""
    params = eqn.params
    edges = [(*p, d - 1) for p, d in zip(params["padding"], params["lhs_dilation"])]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def _is_small(eqn: JaxprEqn, kernel: Array) -> bool:
    params, outputs = eqn.params, math.prod(shape_of(eqn.outvars[0]))
    out, _, *window = (kernel.shape[i] for i in params["dimension_numbers"][1])
    entries = outputs * kernel.size * params["feature_group_count"]
    return (
        params["batch_group_count"] == 1
        and math.prod(window) <= _LARGEST_WINDOW
        and 0 < entries <= _MOST_PATCH_ENTRIES * out**2
    )
