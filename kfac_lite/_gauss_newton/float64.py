"""Lets a part of a float32 step run in float64, whatever the user's setting is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_lite._tracing import jaxprs


def solve_dtype(dtype: Any) -> Any:
    """Returns float64 where the device has it, since JᵀJ squares J's condition."""
    return jnp.dtype("float64" if jax.default_backend() in ("cpu", "gpu") else dtype)


def enabled(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with jax.enable_x64():
            return function(*args)

    return call


def call_mappably(function: Callable[[], Any]) -> Any:
    """Calls a function that has `enabled` parts, in such a way that `vmap` keeps them.

    `vmap` may rewrite a program after it was traced, and would then make those parts
    float32 again.
    """
    if jax.enable_x64.value:
        return function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, constants = jaxprs.unpack(closed)
    results = _mappable(lambda *x: jax.core.eval_jaxpr(jaxpr, x))(*constants)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _mappable(function: Callable[..., Any]) -> Callable[..., Any]:
    guarded = jax.custom_batching.custom_vmap(enabled(function))

    @guarded.def_vmap
    def mapped(size: int, batched: Any, *args: Any) -> Any:
        axes = [0 if x else None for x in batched]
        results = _mappable(jax.vmap(function, axes))(*args)
        return results, [True] * len(results)

    return guarded
