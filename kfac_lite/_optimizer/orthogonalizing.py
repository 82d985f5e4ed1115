"""Orthogonalises the stacks of all the rules that ask for it, together."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._optimizer.rules.base import Orthogonalization
from kfac_lite.linalg._sharing import share_calls


def apply(
    stacks: Sequence[Array], wanted: Sequence[Orthogonalization | None]
) -> list[Array]:
    """Moves the singular values towards 1, in the stacks for which that is `wanted`."""
    alike: dict[Any, dict[int, Array]] = collections.defaultdict(dict)
    for i, (x, how) in enumerate(zip(stacks, wanted)):
        if how:
            rows = math.prod(x.shape[1 : 1 + how.row_axes])
            alike[how.iterations, x.dtype][i] = x.reshape(len(x), rows, -1)
    results = list(stacks)
    for (iterations, _), matrices in alike.items():
        for i, x in zip(matrices, _orthogonalize([*matrices.values()], iterations)):
            results[i] = x.reshape(stacks[i].shape)
    return results


def _orthogonalize(stacks: list[Array], iterations: int) -> list[Array]:
    """An accelerator works in bfloat16, and a CPU would pay for any padding."""
    iterate = functools.partial(linalg.orthogonalize, steps=iterations)
    dtype = stacks[0].dtype
    quick = jnp.bfloat16 if dtype == jnp.float32 else dtype

    def accelerated(stacks: list[Array]) -> list[Array]:
        results = share_calls(
            lambda x: iterate(x, dtype=quick).astype(quick),
            [x.astype(quick) for x in stacks],
        )
        return [x.astype(dtype) for x in results]

    return jax.lax.platform_dependent(
        stacks, cpu=lambda stacks: [iterate(x) for x in stacks], default=accelerated
    )
