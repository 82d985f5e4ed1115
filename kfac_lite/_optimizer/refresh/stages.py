"""The two stages that keep the preconditioners up to date, each on its own schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding
from kfac_lite._optimizer.options import Numbers
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.refresh import ekfac, schedule
from kfac_lite._optimizer.refresh.average import average
from kfac_lite._optimizer.refresh.invert import invert
from kfac_lite._optimizer.refresh.statistics import Statistics
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.state.fields import Cache, Estimates, State
from kfac_lite._tracing.loss import Call

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class Refresh:
    """One step's refresh. On most steps, each stage only tests a flag.

    Attributes:
        statistics: None if the batch is empty.
        allowed: False on a step that is skipped.
    """

    plan: Plan
    devices: Devices
    numbers: Numbers
    state: State
    statistics: Statistics | None
    call: Call | None
    allowed: Array

    def gather(self, gradient: Leaves) -> Estimates:
        """Measures the factors and adds them to their averages, if that is due."""
        state, statistics = self.state, self.statistics
        if statistics is None or not self.plan.groups:
            return state.estimates
        # After `restore`, a layer whose block has changed has no factors to build from.
        missing = self._stale & (state.estimates.weights == 0).any()
        due = self.allowed & (self._scheduled[0] | missing)

        def work(old: Estimates) -> Estimates:
            # Or the factors' sharding would spread through the gradient to the step.
            own = {i: self.devices.momenta(x[None])[0] for i, x in gradient.items()}
            measured = statistics.factors(self.call, own, state.step_key())
            new = average(old, measured, self.numbers.ema_decay, state.step, due)
            return jax.tree.map(self.devices.factors, new)

        new = self._when(due, work, state.estimates._replace(eigenbases={}))
        return new._replace(eigenbases=state.estimates.eigenbases)

    def invert(self, estimates: Estimates, damping: Array) -> tuple[Estimates, Cache]:
        """Builds the preconditioners again, if that is due."""
        plan, scheduled = self.plan, self._scheduled[1]
        if not plan.groups:
            return estimates, self.state.cache
        due = self.allowed & (scheduled | self._stale)

        def work(old: tuple[Estimates, Cache]) -> tuple[Estimates, Cache]:
            cache, failed = invert(plan, self.devices, estimates, old[1], damping, due)
            # EKFAC keeps the eigenvectors that its eigenvalues were measured along,
            # unless the schedule asks for others.
            keeps = jnp.array([x.ekfac for x in plan.treatments.values()]) & ~scheduled
            wanted = due & ~(keeps & (estimates.inverted_from > 0))
            bases, unsound = ekfac.find_bases(plan, self.devices, estimates, wanted)
            failed = wanted & (failed | unsound)
            built = jnp.where(
                wanted & ~failed, estimates.measured_at, estimates.inverted_from
            )
            failures = estimates.failed_factorizations + failed.sum(dtype=jnp.int32)
            return old[0]._replace(
                eigenbases=bases, inverted_from=built, failed_factorizations=failures
            ), cache

        new, cache = self._when(
            due, work, (estimates._replace(factors={}), self.state.cache)
        )
        bases = self._with_eigenvalues(new.eigenbases)
        return new._replace(factors=estimates.factors, eigenbases=bases), cache

    def _with_eigenvalues(self, bases: dict[str, Any]) -> dict[str, Any]:
        statistics, due = (
            self.statistics,
            self.allowed & jnp.logical_or(*self._scheduled),
        )
        if statistics is None or not bases:
            return bases

        def measure(vectors: Any) -> Any:
            return statistics.eigenvalues(self.call, vectors, self.state.step_key())

        def work(old: dict[str, Any]) -> dict[str, Any]:
            new = ekfac.average_eigenvalues(old, measure, self.numbers.ema_decay, due)
            return jax.tree.map(self.devices.factors, new)

        return self._when(due, work, bases)

    @property
    def _scheduled(self) -> tuple[Array, Array]:
        periods = self.numbers.statistics_period, self.numbers.inverse_period
        return schedule.due(self.state.clock, *periods)

    @property
    def _stale(self) -> Array:
        return self.state.cache.layout != groups.fingerprint(self.plan.groups)

    def _when(self, due: Array, work: Callable[[_Tree], _Tree], old: _Tree) -> _Tree:
        """Under `vmap`, `work` runs if any copy is due, and must itself heed `due`."""
        varying = _sharding.varying_in((due, self.state))
        return jax.lax.cond(
            schedule.for_any_copy(due),
            lambda x: _sharding.vary(work(x), varying),
            lambda x: x,
            _sharding.vary(old, varying),
        )
