"""Decides on which steps statistics are gathered and preconditioners rebuilt.

Steps are cut into windows, and one step in each is due. Windows are one step long at
first, and double from steps 8, 16, 32 and so on, until they reach their period. Which
step of a window is due follows a hash, so that no period in the data can hide from it.
The hash depends on the step alone, so all devices, and all seeds, refresh together.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._tracing.subsample import scramble


def due(
    clock: Array, statistics_period: Any, inverse_period: Any
) -> tuple[Array, Array]:
    """Returns whether to gather statistics, and whether to rebuild."""
    early = 1 << (31 - jax.lax.clz(jnp.maximum(clock // 4, 1)))
    gathering, inverting = (
        jnp.minimum(early, jnp.asarray(period, jnp.uint32))
        for period in (statistics_period, inverse_period)
    )

    def is_chosen(window: Array, candidates: Array) -> Array:
        place = clock % window
        return place == scramble(clock - place) % candidates

    # Two windows that start together choose the same step, so a preconditioner is built
    # from statistics that have only just been gathered.
    return (
        is_chosen(gathering, gathering),
        is_chosen(inverting, jnp.minimum(gathering, inverting)),
    )


@jax.custom_batching.custom_vmap
def for_any_copy(flag: Array) -> Array:
    """Returns `flag` or, under `vmap`, whether it is set in any copy.

    A `cond` on a mapped flag runs both branches on every step. This one is not mapped.
    """
    return flag


@for_any_copy.def_vmap
def _for_any_mapped_copy(size: int, mapped: Any, flags: Array) -> tuple[Array, bool]:
    return for_any_copy(flags.any()), False
