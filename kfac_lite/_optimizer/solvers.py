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
from kfac_lite._optimizer.devices import Devices
from kfac_lite._optimizer.options import HEAVY_DAMPING
from kfac_lite.linalg._common import end_to_end, join, pad, pseudo_power

# Maps a stack of matrices, and a damping for each, to the result.
Solver = Callable[[Array, Array], Any]

# Up to this size, a call costs more than its arithmetic, to compile and to launch. So
# smaller matrices are padded to share a call, as are those of nearly equal sizes.
_SMALL = 160
_NEARLY_EQUAL = 1.05


class _Job(NamedTuple):
    factor: Array
    damping: Array
    power: float | None
    halved: bool


class Work:
    """Collects stacks of factors, and then solves them all at once."""

    def __init__(self, inverse: str, damping: Array, devices: Devices) -> None:
        """`inverse` is as in `Options`, and `damping` is the user's."""
        self._inverse, self._damping, self._devices = inverse, damping, devices
        self._jobs: list[_Job] = []
        self._places: dict[Hashable, tuple[int, int]] = {}

    def add(
        self,
        keys: Sequence[Hashable],
        factor: Array,
        damping: Array,
        power: float | None,
        halved: bool,
    ) -> None:
        """Adds a stack, but for any matrix whose key has come before.

        Args:
            power: None asks for the eigenvalues and the eigenvectors.
            halved: Asks for any R such that RᵀR is that power.
        """
        rows: list[int] = []
        for row, key in enumerate(keys):
            if key not in self._places:
                self._places[key] = len(self._jobs), len(rows)
                rows.append(row)
        if rows:
            job = _Job(_take(factor, rows), _take(damping, rows), power, halved)
            self._jobs.append(job)

    def run(self) -> Callable[[Sequence[Hashable]], Any]:
        """Returns a function from keys to the stack of their results."""
        if self._inverse == "auto":
            results = jax.lax.platform_dependent(
                cpu=lambda: _run(self._jobs, "cholesky", self._devices),
                default=lambda: jax.lax.cond(
                    self._damping >= HEAVY_DAMPING,
                    lambda: _run(self._jobs, "newton_schulz", self._devices),
                    lambda: _run(self._jobs, "cholesky", self._devices),
                ),
            )
        else:
            results = _run(self._jobs, self._inverse, self._devices)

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


def _run(jobs: Sequence[_Job], inverse: str, devices: Devices) -> list[Any]:
    """Returns each job's result. Matrices of nearly one size are solved together."""
    results: list[Any] = [None] * len(jobs)
    alike = collections.defaultdict(list)
    for i, (factor, damping, power, halved) in enumerate(jobs):
        if factor.ndim > 2:
            alike[_choose(inverse, power, halved)].append(i)
        elif power is None:
            results[i] = factor, jnp.ones_like(factor)
        else:
            results[i] = pseudo_power(factor + damping[:, None], power / (1 + halved))
    for solver, members in alike.items():
        sizes = {i: jobs[i].factor.shape[-1] for i in members}
        members.sort(key=lambda i: -sizes[i])
        calls, size = collections.defaultdict(list), sizes[members[0]]
        for i in members:
            near = size <= max(_SMALL, _NEARLY_EQUAL * sizes[i])
            # Eigenvectors would mix with those of the padding.
            size = size if near and solver is not _eigenbasis else sizes[i]
            calls[size, jobs[i].factor.dtype].append(i)
        for (size, _), call in calls.items():
            solved = _solve(solver, [jobs[i] for i in call], size, devices)
            for i, x in zip(call, solved):
                results[i] = x
    return results


def _solve(
    solver: Solver, jobs: Sequence[_Job], size: int, devices: Devices
) -> list[Any]:
    """Solves all the jobs' matrices, or their diagonal blocks, in one call."""
    stacks, dampings = [], []
    for factor, damping, *_ in jobs:
        matrices = factor.reshape(-1, *factor.shape[-2:])
        sizes = np.full(len(matrices), factor.shape[-1])
        padded = kronecker.pad_with_identity(pad(matrices, (size, size)), sizes)
        stacks.append(devices.factors(padded))
        dampings.append(damping.repeat(len(matrices) // len(factor)))
    solved = devices.map_factors(solver, devices.factors(join(stacks)), join(dampings))
    results = []
    for job, span in zip(jobs, end_to_end([len(x) for x in stacks])):
        if solver is _eigenbasis:
            results.append(tuple(x[span] for x in solved))
        else:
            width = job.factor.shape[-1]
            results.append(solved[span, :width, :width].reshape(job.factor.shape))
    return results


@functools.cache
def _choose(inverse: str, power: float | None, halved: bool) -> Solver:
    """Returns one object for equal work, so that it can be stacked."""
    if power is None:
        return _eigenbasis
    if inverse == "quick":
        # A GPU runs a step of matrix products alone without waiting for the host.
        return functools.partial(
            jax.lax.platform_dependent,
            cpu=_choose("cholesky", power, halved),
            default=_choose("newton_schulz", power, halved),
        )
    solvers: dict[tuple[float, bool], tuple[Solver, Solver, Solver]] = {
        (-1, False): (linalg.inverse, _quick_inverse, _inverse_by_eigh),
        (-1, True): (linalg.inverse_cholesky, _quick_root, linalg.inverse_root),
        (-0.5, False): (_symmetric_root, _quick_root, linalg.inverse_root),
    }
    cholesky, newton_schulz, eigh = solvers[power, halved]
    return {"cholesky": cholesky, "newton_schulz": newton_schulz}.get(inverse, eigh)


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
