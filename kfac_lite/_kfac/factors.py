"""Keeps the factors and their inverses up to date, each on its own schedule."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _sharding, accumulators
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors
from kfac_lite._kfac import ekfac, inverses, schedule
from kfac_lite._kfac.inverses import Damping
from kfac_lite._kfac.matrices import Matrices, looked_up, mean_sizes, scalars
from kfac_lite._kfac.options import Hyperparameters
from kfac_lite._kfac.stacks import fingerprint
from kfac_lite._kfac.state import Cache, Estimates, FactorState
from kfac_lite._kfac.statistics import Measurement, Statistics
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._transformation.state import saturating_add
from kfac_lite.linalg._common import places_by_key

_Tree = TypeVar("_Tree")
_State = TypeVar("_State", bound=FactorState)


@dataclasses.dataclass(frozen=True)
class Refresh:
    """One step's refresh. On most steps, it only tests a flag.

    Attributes:
        statistics: None if the batch is empty.
    """

    matrices: Matrices
    hyper: Hyperparameters
    statistics: Statistics | None
    call: Call | None

    def __call__(
        self, state: _State, gradient: Leaves, damping: Damping, allowed: Array
    ) -> _State:
        """Does what is due, unless the step is skipped, and so it is not `allowed`."""
        periods = self.hyper.statistics_period, self.hyper.inverse_period
        gathers, inverts = schedule.due(state.clock, *periods)
        stale = state.cache.layout != fingerprint(self.matrices.plan.stacks)
        varying = _sharding.varying_in((allowed, state))

        def when(due: Array, work: Callable[..., _Tree], old: _Tree) -> _Tree:
            """Under `vmap`, `work` runs if any copy is due, and must heed `due`."""
            due &= allowed
            return jax.lax.cond(
                schedule.for_any_copy(due),
                lambda x: _sharding.vary(work(x, due), varying),
                lambda x: x,
                _sharding.vary(old, varying),
            )

        def gather(old: Estimates, due: Array) -> Estimates:
            return self._gather(old, state, gradient, due)

        def refresh(old: tuple[Estimates, Cache], _: Array) -> tuple[Estimates, Cache]:
            estimates, cache = old
            if self.statistics:
                # After `restore`, a layer whose block has changed has no factors.
                missing = stale & (estimates.weights == 0).any()
                estimates = when(gathers | missing, gather, estimates)

            def invert(old: tuple[Estimates, Cache], due: Array) -> Any:
                new, cache = self._invert(estimates, old[1], damping, due, inverts)
                return new._replace(factors={}), cache

            start = estimates._replace(factors={}), cache
            new, cache = when(inverts | stale, invert, start)
            bases = self._eigenvalues(
                new.eigenbases, state, allowed & (gathers | inverts)
            )
            return new._replace(factors=estimates.factors, eigenbases=bases), cache

        old = state.estimates, state.cache
        estimates, cache = when(gathers | inverts | stale, refresh, old)
        return state._replace(estimates=estimates, cache=cache)

    def _gather(
        self, old: Estimates, state: FactorState, gradient: Leaves, due: Array
    ) -> Estimates:
        """Measures the factors, and adds them to their averages."""
        assert self.statistics is not None
        devices = self.matrices.devices
        # Or the factors' sharding would spread through the gradient to the step.
        own = {i: devices.momenta(x[None])[0] for i, x in gradient.items()}
        measured = self.statistics.factors(self.call, own, state.step_key())
        new = _average(old, measured, self.hyper.ema_decay, state.step, due)
        return jax.tree.map(devices.factors, new)

    def _invert(
        self,
        estimates: Estimates,
        cache: Cache,
        damping: Damping,
        due: Array,
        scheduled: Array,
    ) -> tuple[Estimates, Cache]:
        """Builds the preconditioners again."""
        plan, devices = self.matrices.plan, self.matrices.devices
        cache, failed = inverses.invert(self.matrices, estimates, cache, damping, due)
        # EKFAC keeps the eigenvectors that its eigenvalues were measured along, unless
        # the schedule asks for others.
        keeps = np.array([x.ekfac for x in plan.directions.values()]) & ~scheduled
        wanted = due & ~(keeps & (estimates.inverted_from > 0))
        bases, unsound = ekfac.find_bases(plan, devices, estimates, wanted)
        failed = wanted & (failed | unsound)
        built = jnp.where(
            wanted & ~failed, estimates.measured_at, estimates.inverted_from
        )
        failures = estimates.failed_factorizations + failed.sum(dtype=jnp.int32)
        return estimates._replace(
            eigenbases=bases, inverted_from=built, failed_factorizations=failures
        ), cache

    def _eigenvalues(
        self, bases: dict[str, Any], state: FactorState, due: Array
    ) -> Any:
        """Measures the curvature along EKFAC's eigenvectors, if there are any."""
        if not (statistics := self.statistics) or not bases:
            return bases

        def measure(vectors: Any) -> Any:
            return statistics.eigenvalues(self.call, vectors, state.step_key())

        new = ekfac.average_eigenvalues(bases, measure, self.hyper.ema_decay, due)
        return jax.tree.map(self.matrices.devices.factors, new)


def _average(
    old: Estimates,
    measured: Mapping[str, Measurement],
    decay: Any,
    step: Array,
    due: Array,
) -> Estimates:
    """Adds new factors to their averages. It skips any that are zero or not finite."""
    names, dtype = sorted(old.factors), old.weights.dtype
    fresh = [{k: measured[x].factors[k] for k in old.factors[x]} for x in names]
    finite, positive = _inspect(fresh)
    usable = due & finite & positive

    added, rows = jnp.array([measured[x][1:] for x in names], dtype).T
    decay = jnp.where(usable, decay, 1).astype(dtype)
    weights, fractions = accumulators._weigh(old.weights, decay, added * usable)
    return old._replace(
        factors={
            name: accumulators._blend(old.factors[name], new, fraction)
            for name, new, fraction in zip(names, fresh, scalars(fractions))
        },
        weights=weights,
        example_rows=jnp.where(due, rows, old.example_rows),
        measured_at=jnp.where(usable, saturating_add(step, 1), old.measured_at),
        skipped_statistics=old.skipped_statistics + (due & ~finite.all()),
    )


def _inspect(layers: list[Factors]) -> tuple[Array, Array]:
    """Returns whether each layer's factors are finite, and whether none is zero.

    Their traces tell, because a sum of outer products is finite if its diagonal is.
    """
    diagonals: list[Array] = []
    owners: list[int] = []
    for i, factors in enumerate(layers):
        own = {
            k: kronecker.diagonal(x).ravel()
            for k, x in factors.items()
            if k != kronecker.BIAS
        }
        if kronecker.BIAS in factors:
            own["A"] = jnp.append(own["A"], factors[kronecker.BIAS][:, -1].real)
        diagonals += own.values()
        owners += [i] * len(own)
    traces = mean_sizes(diagonals)
    faults = jnp.stack([~jnp.isfinite(traces), traces == 0], 1)
    table = places_by_key(np.array(owners))
    # A layer with fewer factors repeats its first.
    not_finite, zero = (
        looked_up(faults, np.where(table < 0, table[:, :1], table)).any(1).T
    )
    return ~not_finite, ~zero
