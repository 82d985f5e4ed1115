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
from kfac_lite._curvature import likelihood, reduce
from kfac_lite._tracing import interpreter, subsample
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
        examples: How many this device has.
        reduces: Whether a shared weight has one row an example: see `reduce`.
        thinning: If it is given, a convolution takes its patches from fewer images.
    """

    model: Model
    inputs: Sequence[Array]
    estimator: str
    key: Array
    axes: tuple[Hashable, ...]
    precision: jax.lax.PrecisionLike
    examples: int
    reduces: bool = False
    thinning: subsample.Thinning | None = None

    def factors(
        self, blocks: Mapping[Block, Layer]
    ) -> dict[str, tuple[Factors, Array]]:
        """Returns each block's factors and their weight, by its name."""

        def tap(block: Block, use: Use, sums: Factors) -> Tap:
            return Tap(
                lambda other, g, _: block.measure(use, other, g, self.precision),
                block.sums_of(use, sums),
            )

        zeros = {block.name: block.zeros() for block in blocks}
        sums = self._sum(blocks, zeros, tap, reduce.factors)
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

        def from_examples(block: Dense, sums: Any) -> Array:
            return block.share * reduce.eigenvalues(sums, bases[block.name])

        zeros = {b.name: jnp.zeros((b.stack, *b.dims), b.dtype) for b in blocks}
        return self._sum(blocks, zeros, tap, from_examples)

    def _sum(
        self,
        blocks: Mapping[Block, Layer],
        zeros: _Sums,
        make_tap: Callable[[Block, Use, Any], Tap],
        from_examples: Callable[[Any, Any], Any],
    ) -> _Sums:
        """Sums over all backward passes. Layers that no mark reaches get their own."""
        total: _Sums = {}
        for unmarked in (False, True):
            own = {b: x for b, x in blocks.items() if x.unmarked == unmarked}
            if not own:
                continue
            start = {block.name: zeros[block.name] for block in own}
            empirical = unmarked or self.estimator == "empirical"
            outputs, backward = self._linearise(
                own, start, make_tap, from_examples, empirical
            )
            if empirical:
                cotangent = likelihood.share(outputs, self.axes)
                if unmarked:
                    # Beside a Fisher, this has the scale of one if the loss is a mean.
                    cotangent *= parallel.sum(self.examples, self.axes) ** 0.5
                total |= backward(cotangent)
            else:
                total |= self._sum_passes(outputs, backward, start)
        return parallel.sum(total, self.axes)

    def _sum_passes(
        self, predictions: list[Array], backward: Callable[[Any], _Sums], zeros: _Sums
    ) -> _Sums:
        marks = self.model.marks
        roots = likelihood.root_weights(self.model, marks, self.inputs, self.axes)
        key = parallel.device_key(self.key, self.axes)
        draw = functools.partial(likelihood.cotangents, self.estimator, marks)

        def one(number: Array | int) -> _Sums:
            arguments = predictions, roots, key, number
            return backward(_sharding.automatic(draw, *arguments, like=predictions))

        count = likelihood.passes(self.estimator, self.model)
        if count == 1:
            return one(0)
        zeros = _sharding.vary(zeros, _sharding.checked(self.axes))
        return jax.lax.fori_loop(
            0, count, lambda i, total: jax.tree.map(jnp.add, total, one(i)), zeros
        )

    def _linearise(
        self,
        blocks: Mapping[Block, Layer],
        zeros: _Sums,
        make_tap: Callable[[Block, Use, Any], Tap],
        from_examples: Callable[[Any, Any], Any],
        empirical: bool,
    ) -> tuple[Any, Callable[[Any], _Sums]]:
        """Returns the loss or the predictions, and a map from cotangents to sums."""
        checked = _sharding.checked(self.axes)
        marks = () if empirical else self.model.marks
        untapped = [block for block, layer in blocks.items() if not layer.uses]
        reduced: list[Any] = [
            block
            for block in blocks
            if self.reduces and block.kind in ("dense", "conv")
        ]
        zeros = zeros | {
            block.name: reduce.zeros(block, self.examples) for block in reduced
        }

        def tap(block: Any, use: Use, sums: Any) -> Tap:
            own = functools.partial(reduce.measure, block, use, self.examples)
            # The backward rule outlives this trace, so it must not close over `sums`.
            inner, sums, extra = (
                make_tap(block, use, sums)
                if block not in reduced
                else Tap(lambda other, g, _: own(other, g), sums[use.term])
            )
            # The rows of one half of a low-rank kernel pass through the other half.
            partner = use.partner and use.partner.take(self.inputs[use.partner.leaf])

            def measure(other: Any, g: Array, context: Any) -> Any:
                other = other if use.partner is None else (other, context[1])
                if self.thinning and use.kind == "conv":
                    thinning = dataclasses.replace(self.thinning, seed=context[2][0])
                    other, g = _fewer_images(thinning, use, other, g)
                found = _sharding.automatic(inner, other, g, context[0])
                return _sharding.vary(found, checked)

            seed = None
            if self.thinning and use.kind == "conv":
                seed = jnp.broadcast_to(self.thinning.seed, (block.stack,))
            return Tap(measure, sums, (extra, partner, seed))

        def forward(sums: _Sums, own: dict[int, Array]) -> Any:
            taps = {
                use: tap(block, use, sums[block.name])
                for block, layer in blocks.items()
                for use in layer.uses
            }
            inputs = [own.get(i, x) for i, x in enumerate(self.inputs)]
            probes = dict(zip(marks, likelihood.blank_probes(marks, self.axes)))
            loss, predictions = interpreter.run(self.model, inputs, taps, probes)
            return loss if empirical else predictions

        own = {block.leaf: self.inputs[block.leaf] for block in untapped}
        outputs, pull = jax.vjp(forward, _sharding.vary(zeros, checked), own)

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
            for block in reduced:
                sums[block.name] = from_examples(block, sums[block.name])
            return _sharding.vary(sums, checked)

        return outputs, backward


def _fewer_images(
    thinning: subsample.Thinning, use: Use, x: Array, g: Array
) -> tuple[Array, Array]:
    """A convolution's patches cost many times what its own product does."""
    (x_axis, *_), _, (g_axis, *_) = use.eqn.params["dimension_numbers"]
    stride = subsample.longest_stride(
        use.outputs.count, g.shape[g_axis], g, thinning.axes
    )
    return thinning.array(x, stride, x_axis), thinning.array(
        g, stride, g_axis
    ) * stride**0.5
