"""The statistics pass: from a traced loss and a batch to each block's factors."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._blocks.base import Block, Factors
from kfac_lite._blocks.dense import Dense
from kfac_lite._curvature import likelihood
from kfac_lite._tracing import interpreter
from kfac_lite._tracing.interpreter import Tap
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.records import Use

_Sums = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pass:
    """Measures a model on one batch, summing over the devices of `axes`.

    Attributes:
        inputs: The parameters' leaves, then the batch's arrays.
        key: The same on every device.
    """

    model: Model
    inputs: Sequence[Array]
    estimator: str
    key: Array
    axes: tuple[Hashable, ...]
    precision: jax.lax.PrecisionLike

    def factors(
        self, blocks: Mapping[Block, Layer]
    ) -> dict[str, tuple[Factors, Array]]:
        """Returns each block's factors and their weight, by its name."""

        def tap(block: Block, use: Use, sums: Factors) -> Tap:
            return Tap(
                lambda other, g, _: block.measure(use, other, g, self.precision),
                block.sums_of(use, sums),
            )

        sums = self._sum(blocks, {block.name: block.zeros() for block in blocks}, tap)
        return {block.name: block.finish(sums[block.name]) for block in blocks}

    def eigenvalues(
        self, blocks: Mapping[Block, Layer], bases: Mapping[str, Factors]
    ) -> dict[str, Array]:
        """Returns the curvature along each eigenvector (George et al., 2018)."""

        def tap(block: Block, use: Use, sums: Array) -> Tap:
            assert isinstance(block, Dense)
            measure = functools.partial(
                block.measure_eigenvalues, use, precision=self.precision
            )
            return Tap(measure, sums, bases[block.name])

        zeros = {b.name: jnp.zeros((b.stack, *b.dims), b.dtype) for b in blocks}
        return self._sum(blocks, zeros, tap)

    def _sum(
        self,
        blocks: Mapping[Block, Layer],
        zeros: _Sums,
        make_tap: Callable[[Block, Use, Any], Tap],
    ) -> _Sums:
        checked = _sharding.checked(self.axes)
        zeros = _sharding.vary(zeros, checked)
        empirical = self.estimator == "empirical"
        marks = () if empirical else self.model.marks
        untapped = [block for block, layer in blocks.items() if not layer.uses]

        def portable(tap: Tap) -> Tap:
            def measure(*args: Any) -> Any:
                return _sharding.vary(_sharding.automatic(tap.measure, *args), checked)

            return tap._replace(measure=measure)

        def forward(sums: _Sums, own: dict[int, Array]) -> Any:
            taps = {
                use: portable(make_tap(block, use, sums[block.name]))
                for block, layer in blocks.items()
                for use in layer.uses
            }
            inputs = [own.get(i, x) for i, x in enumerate(self.inputs)]
            probes = dict(zip(marks, likelihood.blank_probes(marks, self.axes)))
            loss, predictions = interpreter.run(self.model, inputs, taps, probes)
            return loss if empirical else predictions

        own = {block.leaf: self.inputs[block.leaf] for block in untapped}
        outputs, pull = jax.vjp(forward, zeros, own)

        def backward(cotangents: Any) -> _Sums:
            sums, gradients = pull(cotangents)
            devices = 1
            if empirical:  # The gradient to square is that of all devices together.
                gradients = parallel.sum(gradients, self.axes)
                devices = parallel.sum(1, self.axes)
            for block in untapped:
                measure = functools.partial(
                    block.measure_gradient, precision=self.precision
                )
                found = _sharding.automatic(measure, gradients[block.leaf])
                sums[block.name] = {name: x / devices for name, x in found.items()}
            return sums

        if empirical:
            return parallel.sum(
                backward(likelihood.share(outputs, self.axes)), self.axes
            )

        roots = likelihood.root_weights(self.model, marks, self.inputs, self.axes)
        key = parallel.device_key(self.key, self.axes)
        draw = functools.partial(likelihood.cotangents, self.estimator, marks)

        def add_pass(number: Array | int, total: _Sums) -> _Sums:
            drawn = _sharding.automatic(draw, outputs, roots, key, number, like=outputs)
            return jax.tree.map(jnp.add, total, backward(drawn))

        count = likelihood.passes(self.estimator, self.model)
        if count == 1:
            return parallel.sum(add_pass(0, zeros), self.axes)
        return parallel.sum(jax.lax.fori_loop(0, count, add_pass, zeros), self.axes)
