"""Raises damped factors to their powers, in as few calls as possible."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factor
from kfac_lite._optimizer.groups import Recipe
from kfac_lite.linalg._common import pseudo_power

Solver = Callable[[Array, Array], Any]

# Up to this size, a call costs more than its arithmetic, to compile and to launch.
_SMALL = 160
_NEARLY_EQUAL = 1.05


class Job(NamedTuple):
    """A stack of factors with their damping, and the size to pad the result to."""

    solver: Solver
    factor: Array
    damping: Array
    padded: int


class Work:
    """Collects jobs, leaving out each matrix whose key has come before."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._places: dict[Hashable, tuple[int, int]] = {}

    def add(self, keys: Sequence[Hashable], job: Job) -> None:
        rows: list[int] = []
        for row, key in enumerate(keys):
            if key not in self._places:
                self._places[key] = len(self._jobs), len(rows)
                rows.append(row)
        if rows:
            factor, damping = _take(job.factor, rows), _take(job.damping, rows)
            self._jobs.append(job._replace(factor=factor, damping=damping))

    def run(
        self, map_stacked: Callable[..., Any]
    ) -> Callable[[Sequence[Hashable]], Any]:
        """Returns a function from keys to the stack of their results."""
        results = _run(self._jobs, map_stacked)

        def look_up(keys: Sequence[Hashable]) -> Any:
            places = [self._places[key] for key in keys]
            used = sorted({job for job, _ in places})
            counts = (len(self._jobs[job].factor) for job in used)
            starts = dict(zip(used, itertools.accumulate(counts, initial=0)))
            rows = [starts[job] + row for job, row in places]
            return jax.tree.map(
                lambda *parts: _take(jnp.concatenate(parts), rows),
                *(results[job] for job in used),
            )

        return look_up


def _take(stack: Array, rows: list[int]) -> Array:
    return stack if rows == list(range(len(stack))) else stack[np.array(rows)]


def _run(jobs: Sequence[Job], map_stacked: Callable[..., Any]) -> list[Any]:
    """Returns each job's result. Matrices of nearly one size are solved together."""
    results: list[Any] = [None] * len(jobs)
    stacks = collections.defaultdict(list)
    for i, job in enumerate(jobs):
        if kronecker.is_full(job.factor):
            stacks[job.solver].append(i)
        else:
            results[i] = job.solver(_pad(job.factor, job.padded), job.damping)
    for solver, members in stacks.items():
        members.sort(key=lambda i: -jobs[i].padded)
        matrices, size = [], jobs[members[0]].padded
        for job in (jobs[i] for i in members):
            near = size <= max(_SMALL, _NEARLY_EQUAL * job.padded)
            # Eigenvectors would mix with those of the padding.
            size = size if near and solver is not _eigenbasis else job.padded
            matrices.append(_pad(job.factor, size))
        dampings = [jobs[i].damping for i in members]
        solved = map_stacked(solver, matrices, dampings)
        for i, x in zip(members, solved):
            size = jobs[i].padded
            results[i] = x if solver is _eigenbasis else x[:, :size, :size]
    return results


def _pad(factor: Array, padded: int) -> Array:
    """Extends a factor with the identity."""
    size = factor.shape[1]
    if size == padded:
        return factor
    factor = jnp.pad(factor, [(0, 0)] + [(0, padded - size)] * (factor.ndim - 1))
    padding = (jnp.arange(padded) >= size).astype(factor.dtype)
    return factor + (jnp.diag(padding) if kronecker.is_full(factor) else padding)


def choose(inverse: str, recipe: Recipe, power: float, factor: Factor) -> Solver:
    """Returns one object for equal work, so that it can be stacked."""
    if recipe.corrected:
        return (lambda x, _: (x, jnp.ones_like(x))) if factor.diagonal else _eigenbasis
    if factor.diagonal:
        return lambda x, damping: pseudo_power(x + damping[:, None], power)
    if power == -1:
        return _solver(inverse, linalg.inverse, _inverse_by_eigh, _quick_inverse)
    # Any root will do for whitening that is undone afterwards.
    exact = linalg.inverse_cholesky if recipe.two_sided else _symmetric_root
    return _solver(inverse, exact, linalg.inverse_root, _quick_root)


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


def _quick_root(matrices: Array, damping: Array) -> Array:
    root = linalg.quick_inverse_root
    half = functools.partial(root, dtype=jnp.float16)
    if matrices.dtype != jnp.float32:
        return root(matrices, damping)
    return jax.lax.platform_dependent(matrices, damping, cuda=half, default=root)


def _quick_inverse(matrices: Array, damping: Array) -> Array:
    root = _quick_root(matrices, damping)
    return jnp.matmul(root.mT, root, precision="high")


def _symmetric_root(matrices: Array, damping: Array) -> Array:
    return jax.lax.platform_dependent(
        matrices,
        damping,
        cpu=linalg.inverse_root,
        default=functools.partial(linalg.inverse_root, method="newton_schulz"),
    )
