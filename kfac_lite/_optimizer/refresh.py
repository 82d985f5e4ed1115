"""Keeps the factors and their preconditioners up to date, each on its own period."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _sharding, linalg, parallel
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factors
from kfac_lite._curvature.statistics import Pass
from kfac_lite._optimizer import preconditioners
from kfac_lite._optimizer.options import Cadence
from kfac_lite._optimizer.problem import Leaves, Problem
from kfac_lite._optimizer.state import Estimates, counter, key_of
from kfac_lite._tracing import subsample
from kfac_lite._tracing.layers import Layer
from kfac_lite.accumulators import MovingAverage
from kfac_lite.linalg._common import nonzero

_Measured = dict[str, tuple[Factors, Array]]


def initial(problem: Problem) -> Estimates:
    """Returns the estimates before any statistics: every preconditioner is 1."""
    factors = {
        block.name: {
            factor.name: jnp.zeros(factor.shape(block.stack), block.dtype)
            for factor, _, _ in group.kept
        }
        for group in problem.groups
        for block in group.blocks
    }
    count = max(len(factors), 1)  # Orbax stores no empty array.
    return Estimates(
        factors,
        weights=jnp.zeros(count, problem.dtype),
        measured_at=jnp.zeros(count, jnp.int32),
        inverted_from=jnp.zeros(count, jnp.int32),
        preconditioners={
            group.name: preconditioners.identity(group, problem.method)
            for group in problem.groups
        },
        skipped_statistics=counter(),
        failed_factorizations=counter(),
    )


def check_fit(problem: Problem, estimates: Estimates) -> None:
    """Refuses estimates that were made for other blocks."""

    def outline(tree: Estimates) -> dict[tuple[str, str], Any]:
        return {
            (name, part): jax.tree.map(jnp.shape, value)
            for part in ("factors", "preconditioners")
            for name, value in getattr(tree, part).items()
        }

    found = outline(estimates)
    expected = outline(jax.eval_shape(lambda: initial(problem)))
    for key in sorted(found.keys() | expected.keys()):
        if found.get(key) != expected.get(key):
            raise ValueError(
                f"The optimizer's state does not fit '{key[0]}': it holds {key[1]} "
                f"{found.get(key)}, and this step needs {expected.get(key)}. The state "
                "must come from `init` with the same options and parameters, and "
                "`example_batch` must take the same path through `loss_fn` as `batch`."
            )


def is_due(step: Array, period: Any) -> Array:
    """Says when to refresh: on every step, then half as often from 8, 16, 32..."""
    early = 1 << (31 - jax.lax.clz(jnp.maximum(step // 4, 1)))
    return step % jnp.minimum(early, jnp.asarray(period, jnp.int32)) == 0


class Refresher(parallel.Staged):
    """One step's refresh. Staged methods become branches of the caller's program."""

    def __init__(
        self, problem: Problem, cadence: Cadence, grads: Leaves, step: Array, key: Array
    ) -> None:
        super().__init__()
        self._problem, self._cadence = problem, cadence
        self._grads, self._step, self._key = grads, step, key
        self._mesh = _sharding.mesh_of((grads, problem.batch.arrays, step))

    def refresh(
        self, estimates: Estimates, damping: Array, allowed: Array
    ) -> Estimates:
        """Does whatever is due, if `allowed`. Most steps only test one flag."""
        if not self._problem.groups:
            return estimates
        gathering = is_due(self._step, self._cadence.statistics_period)
        inverting = is_due(self._step, self._cadence.inverse_period)

        def work(estimates: Estimates) -> Estimates:
            estimates = self._when(gathering, self.gather, estimates)
            invert = functools.partial(self.invert, damping=damping)
            estimates = self._when(inverting, invert, estimates)
            corrects = any(group.recipe.corrected for group in self._problem.groups)
            return self.correct(estimates) if corrects else estimates

        return self._when(allowed & (gathering | inverting), work, estimates)

    @parallel.staged
    def gather(self, estimates: Estimates) -> Estimates:
        """Adds this step's statistics to the moving averages."""
        measured: _Measured = {}
        if layers := self._layers(lambda recipe: not recipe.from_gradients):
            measured = self._pass().factors(layers)
        now = self._grads, self._step, self._cadence.ema_decay
        return _sharding.automatic(self._average, estimates, measured, *now)

    @parallel.staged
    def invert(self, estimates: Estimates, damping: Array) -> Estimates:
        """Makes new preconditioners, with each device taking a share of the work."""
        return _sharding.automatic(self._invert, estimates, damping, self._step)

    @parallel.staged
    def correct(self, estimates: Estimates) -> Estimates:
        """Measures the curvature along the eigenvectors that are in use."""
        bases = {
            block.name: {
                factor.name: estimates.preconditioners[group.name][factor.name][span]
                for factor, _, _ in group.kept
                if not factor.diagonal
            }
            for group in self._problem.groups
            for block, span in group.spans()
        }
        layers = self._layers(lambda recipe: recipe.corrected)
        measured = self._pass().eigenvalues(layers, bases)
        new = dict(estimates.preconditioners)
        for group in self._problem.groups:
            if group.recipe.corrected:
                old = new[group.name]
                values = jnp.concatenate([measured[b.name] for b in group.blocks])
                total = values.sum((1, 2))
                average = jax.vmap(functools.partial(_blend, self._cadence.ema_decay))(
                    MovingAverage(old["eigenvalues"], old["weight"]),
                    values,
                    (jnp.isfinite(total) & (total > 0)).astype(total.dtype),
                )
                new[group.name] = old | dict(zip(("eigenvalues", "weight"), average))
        return estimates._replace(preconditioners=new)

    def _when(
        self,
        due: Array,
        function: Callable[[Estimates], Estimates],
        estimates: Estimates,
    ) -> Estimates:
        varying = _sharding.varying_in((due, estimates, self._grads))

        def branch(estimates: Estimates) -> Estimates:
            result = _sharding.vary(function(estimates), varying)
            return _sharding.keep_replicated(result, self._mesh)

        return jax.lax.cond(
            due, branch, lambda x: x, _sharding.vary(estimates, varying)
        )

    @functools.cached_property
    def _thinned(self) -> tuple[Any, dict[Block, Layer], int]:
        return self._problem.for_statistics()

    def _layers(self, wanted: Callable[[Any], bool]) -> dict[Block, Layer]:
        groups = [group for group in self._problem.groups if wanted(group.recipe)]
        return {b: self._thinned[1][b] for group in groups for b in group.blocks}

    def _pass(self) -> Pass:
        problem, (model, _, stride) = self._problem, self._thinned
        key = key_of(self._key, self._step)
        # The key's own bits are random, and a draw would be one more hash to compile.
        bits = jax.lax.optimization_barrier(jax.random.key_data(key)[0])
        phase = (bits % stride).astype(jnp.int32)
        inputs = problem.inputs(subsample.thin(problem.batch, stride, phase))
        return Pass(model, inputs, problem.estimator, key, problem.method.axes, None)

    def _average(
        self,
        estimates: Estimates,
        measured: _Measured,
        grads: Leaves,
        step: Array,
        decay: Any,
    ) -> Estimates:
        measured = measured | {
            block.name: (block.measure_gradient(grads[block.leaf], None), jnp.ones(()))
            for group in self._problem.groups
            for block in group.blocks
            if group.recipe.from_gradients
        }
        names = sorted(estimates.factors)
        fresh = [{k: measured[n][0][k] for k in estimates.factors[n]} for n in names]
        # Between the barriers, every block of one shape runs the same kernels, which
        # the compiler then builds once.
        fresh = jax.lax.optimization_barrier(fresh)
        traces = _least_traces(fresh)
        counts = jnp.stack([measured[name][1] for name in names])
        counts = jnp.where(traces > 0, counts, 0).astype(estimates.weights.dtype)
        weights = jnp.where(counts > 0, decay, 1) * estimates.weights + counts
        shares = jax.lax.optimization_barrier(jnp.unstack(counts / nonzero(weights)))
        return estimates._replace(
            factors={
                name: {
                    k: _mix(x, new[k], share)
                    for k, x in estimates.factors[name].items()
                }
                for name, new, share in zip(names, fresh, shares)
            },
            weights=weights.astype(estimates.weights.dtype),
            measured_at=jnp.where(traces > 0, step + 1, estimates.measured_at),
            skipped_statistics=estimates.skipped_statistics + jnp.isnan(traces).any(),
        )

    def _invert(self, estimates: Estimates, damping: Array, step: Array) -> Estimates:
        sharing: Mapping[str, Any] = {}
        if self._problem.method.axes:
            sharing = {"axis_name": self._problem.method.axes}
        elif self._mesh and self._mesh.size > 1 and not self._mesh.manual_axes:
            sharing = {"mesh": jax.typeof(estimates.weights).sharding.mesh}
            sharing = {"mesh": self._mesh} if sharing["mesh"].empty else sharing
        new, ok = preconditioners.invert(
            self._problem,
            estimates.factors,
            estimates.preconditioners,
            damping,
            step,
            functools.partial(linalg.map_stacked, **sharing),
        )
        failures = jnp.sum(~ok, dtype=jnp.int32)
        return estimates._replace(
            preconditioners=new,
            inverted_from=jnp.where(ok, estimates.measured_at, estimates.inverted_from),
            failed_factorizations=estimates.failed_factorizations + failures,
        )


def _least_traces(blocks: Sequence[Factors]) -> Array:
    """Returns the least trace among each block's factors, or NaN if any is not finite.

    A sum of outer products is finite if its diagonal is.
    """
    alike = collections.defaultdict(list)
    for i, factors in enumerate(blocks):
        alike[tuple((part, x.shape) for part, x in factors.items())].append(i)
    found = []
    for outline, members in alike.items():
        diagonals = (
            jnp.stack([kronecker.diagonal(blocks[i][part]) for i in members])
            for part, _ in outline
        )
        traces = jnp.stack([x.sum((1, 2)) for x in diagonals])
        found.append(jnp.where(jnp.isfinite(traces).all(0), traces.min(0), jnp.nan))
    return jnp.concatenate(found)[np.argsort(np.concatenate(list(alike.values())))]


def _mix(old: Array, new: Array, share: Array) -> Array:
    mixed = (1 - share) * old + share * new
    return jnp.where(share > 0, mixed.astype(old.dtype), old)


def _blend(
    decay: Any, average: MovingAverage, value: Any, weight: Array
) -> MovingAverage:
    """Adds `value`. With no weight, the average stays exactly as it was."""
    return average.update(value, jnp.where(weight > 0, decay, 1), weight)
