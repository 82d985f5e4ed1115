"""Chooses the routine that raises a stack of damped factors to a power."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._optimizer.groups import Recipe

Solver = Callable[[Array, Array], Any]


def choose(inverse: str, recipe: Recipe, power: float) -> Solver:
    """Returns one object for equal work, so that it can be stacked."""
    if recipe.corrected:
        return _eigenbasis
    if power == -1:
        return _solver(inverse, linalg.inverse, _inverse_by_eigh, _quick_inverse)
    # Any root will do for whitening that is undone afterwards.
    exact = linalg.inverse_cholesky if recipe.two_sided else _symmetric_root
    return _solver(inverse, exact, linalg.inverse_root, linalg.quick_inverse_root)


@functools.cache
def _solver(inverse: str, cholesky: Solver, eigh: Solver, quick: Solver) -> Solver:
    if inverse == "auto":
        # A GPU runs a step of matrix products alone without waiting for the host.
        return functools.partial(
            jax.lax.platform_dependent, cpu=cholesky, default=quick
        )
    return {"cholesky": cholesky, "newton_schulz": quick}.get(inverse, eigh)


def _eigenbasis(matrices: Array, _: Array) -> tuple[Array, Array]:
    return linalg.eigh(matrices)


def _inverse_by_eigh(matrices: Array, damping: Array) -> Array:
    return linalg.inverse(matrices, damping, "eigh")


def _quick_inverse(matrices: Array, damping: Array) -> Array:
    root = linalg.quick_inverse_root(matrices, damping)
    return jnp.matmul(root.mT, root, precision="high")


def _symmetric_root(matrices: Array, damping: Array) -> Array:
    return jax.lax.platform_dependent(
        matrices,
        damping,
        cpu=linalg.inverse_root,
        default=functools.partial(linalg.inverse_root, method="newton_schulz"),
    )
