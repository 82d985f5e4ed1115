"""Measures the factors on one batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _blocks, _sharding, parallel
from kfac_lite._blocks.base import Block, Factors
from kfac_lite._curvature import likelihood
from kfac_lite._curvature.statistics import Pass
from kfac_lite._kfac.plan import Plan
from kfac_lite._tracing import subsample
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves


class Measurement(NamedTuple):
    """One layer's factors on one batch.

    Attributes:
        weight: Their weight in a moving average.
        example_rows: How many rows of `example_batch` they rest on, if that was it.
    """

    factors: Factors
    weight: Array
    example_rows: Array


class Statistics:
    """The measurements that one step can make."""

    def __init__(
        self, plan: Plan, call: Call | None, from_example: bool = False
    ) -> None:
        self._plan, self._from_example = plan, from_example
        # The model runs with the shardings that it was traced with.
        self._typed = _sharding.explicit_again(call)

    def factors(
        self, call: Any, gradient: Leaves, key: Array
    ) -> dict[str, Measurement]:
        """`call` holds the arrays of the one that this object was made with."""
        plan, found = self._plan, {}
        # Without a layer to tap, a step of fixed size uses the given gradient.
        blocks = [
            x
            for x in plan.directions
            if plan.layers[x.name].uses or plan.options.rule.natural
        ]
        tapped = self._measure(Pass.factors, blocks, call, key) if blocks else {}
        for block in plan.directions:
            if block.name in tapped:
                factors, weight = tapped[block.name]
                rows = weight / self._copies(plan.layers[block.name])
            else:
                factors = block.measure_gradient(gradient[block.leaf].conj(), None)
                weight = rows = jnp.ones(())
            rows = self._from_example * rows.real
            found[block.name] = Measurement(factors, weight.real, rows)
        return found

    def eigenvalues(self, call: Any, bases: Mapping[str, Factors], key: Array) -> Any:
        """Returns the curvature along these eigenvectors, by layer."""
        blocks = [block for block in self._plan.directions if block.name in bases]
        return self._measure(Pass.eigenvalues, blocks, call, key, bases)

    def _copies(self, layer: Layer) -> int:
        """Returns how often a measurement counts each of the example's rows."""
        plan = self._plan
        assert plan.model is not None
        passes = 1 if layer.unmarked else likelihood.passes(plan.estimator, plan.model)
        return passes * parallel.sum(1, plan.options.axes)

    def _measure(
        self, method: Callable[..., Any], blocks: Sequence[Block], *given: Any
    ) -> Any:
        options, axes = self._plan.options, self._plan.options.axes

        def measure(call: Call, key: Array, *rest: Any) -> Any:
            model, stride = self._subsample(call)
            # The key's bits are random, and a draw would be one more hash to compile.
            bits = jax.lax.optimization_barrier(jax.random.key_data(key)[0])
            thinning = subsample.Thinning(bits, axes) if self._thins else None
            batch = thinning.batch(call.batch, stride) if thinning else call.batch
            params = _sharding.vary(call.params, _sharding.checked(axes))
            measuring = Pass(
                model,
                [*jax.tree.leaves(params), *batch.arrays],
                self._plan.estimator,
                key,
                axes,
                "highest" if options.rule.natural else None,
                batch.examples,
                thinning=thinning,
            )
            built = _blocks.build(model.layers, call.params, None)
            layers = {block.name: layer for block, layer in built.items()}
            return method(measuring, {x: layers[x.name] for x in blocks}, *rest)

        return self._typed(measure)(*given)

    @functools.cached_property
    def _thins(self) -> bool:
        """Thinning would change a summed loss's scale, and spoil an exact estimate."""
        noisy = self._plan.estimator in ("sampled", "empirical")
        return noisy and not self._plan.options.rule.natural

    def _subsample(self, call: Call) -> tuple[Model, int]:
        """Returns the model to measure, and how many examples each one stands for."""
        plan = self._plan
        assert plan.model is not None
        if not self._thins:
            return plan.model, 1
        empirical = plan.options.estimator == "empirical"
        return subsample.choose(
            plan.model,
            call.batch,
            lambda batch: plan.trace(call.on(batch), plan.options.axes, empirical),
            plan.options.axes,
        )
