"""Runs the loss of a model with Linen's fp8 layers, without their scales.

Such a loss takes all of the model's variables, but Flax's `TrainState` gives an
optimizer only the "params" among them. The curvature needs no scales, since it is
measured with plain products in place of the fp8 ones.
"""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import FlaxError
from flax.linen import fp8_ops


def like(own: Any, whole: Any) -> Any:
    """Returns only the "params" of such a model's variables, if `own` has no more."""
    key = fp8_ops.OVERWRITE_WITH_GRADIENT
    has_scales = isinstance(whole, Mapping) and key in whole
    return whole["params"] if has_scales and key not in own else whole


def call(loss_fn: Callable[[Any, Any], Any], params: Any, batch: Any) -> Any:
    """Calls any loss. One that misses its variables gets them, if it has fp8 layers."""
    try:
        return loss_fn(params, batch)
    except (KeyError, FlaxError) as error:
        replaced = []

        def plain(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if not isinstance(context.module, fp8_ops.Fp8DotGeneralBase):
                return method(*args, **kwargs)
            replaced.append(context.module)
            if context.method_name == "setup":
                return None
            if isinstance(context.module, fp8_ops.Fp8Einsum):
                return jnp.einsum(*args, **kwargs)
            return jax.lax.dot_general(
                args[0].astype(args[1].dtype), *args[1:], **kwargs
            )

        try:
            with nn.intercept_methods(plain):
                loss = loss_fn({"params": params}, batch)
        except (KeyError, FlaxError):
            raise error from None
        if not replaced:
            raise
        return loss
