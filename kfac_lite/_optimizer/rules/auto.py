"""`step_rule="auto"`: the default, and the only rule that a release may change.

docs/mathematics.md states it, and docs/benchmarks.md says what each choice is worth.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._blocks.tnt import FoldedTnt
from kfac_lite._optimizer.rules.base import (
    Measured,
    Preconditioner,
    Rule,
    RuleState,
)
from kfac_lite._optimizer.rules.orthogonal import Orthogonal
from kfac_lite._optimizer.rules.polar import Polar
from kfac_lite._optimizer.rules.rms import Rms
from kfac_lite._tracing.layers import Layer

# What the damping of both factors is multiplied by.
_HEAVY_DAMPING = 5
# The same for a plain layer under `Rms`: for A and for G, at first and in the end.
_ANNEALING = (8, 0.25), (32, 1)
_ANNEALING_STEPS = 50
# The multiple for a factor with as many rows as columns. Fewer raise it, up to a limit.
_SCARCE_DAMPING, _SCARCEST_DAMPING = 20, 80
_TABLE_MULTIPLE = 4
# A head with this many outputs is taken for a vocabulary's. Its words differ so much in
# frequency that damping would stall the rare ones, so it takes Adam's step.
_VOCABULARY = 1024
# A plain network with this many outputs, such as an autoencoder, learns much from each
# example. Orthogonalising its steps would only cost time.
_MANY_OUTPUTS = 128
# Other plain networks need only this many Newton-Schulz iterations.
_PLAIN_ITERATIONS = 3
_NARROWEST = 1 / 8
# A convolution with fewer inputs than this takes a longer step, up to a limit.
_FEW_INPUTS, _LONGEST = 81, 3
# A `tnt` weight with this many axes is taken for a convolution's kernel.
_FOLDED_AXES = 4


@dataclasses.dataclass(frozen=True)
class Auto(Rule):
    """`Orthogonal` for hidden layers and `Rms` for output layers, with exceptions.

    Most layers have noisy gradients, and train best under heavy damping. In a plain
    layer that is not orthogonalised, damping starts heavy and becomes light. The choice
    never looks at the shape of a layer's input, so it does not depend on spelling or on
    the batch.

    Attributes:
        inner: The rule that gives the direction, but for its orthogonalisation.
        damping_multiple: What the user's damping is multiplied by.
        anneals: Whether that multiple falls with the steps instead.
    """

    splits_factors = always_quick = True

    inner: Rule
    damping_multiple: float = 1
    anneals: bool = False

    @classmethod
    def adapt(cls, block: Block) -> Block:
        if block.kind != "tnt" or len(block.dims) < _FOLDED_AXES:
            return block
        fields = dataclasses.fields(block)
        return FoldedTnt(*(getattr(block, field.name) for field in fields))

    @classmethod
    def choose(cls, block: Block, layer: Layer, estimator: str) -> Rule | None:
        if block.entrywise or not layer.uses:
            inner = Polar.choose(block, layer, estimator)
            return inner and cls(
                inner.powers, inner, orthogonalization=inner.orthogonalization
            )
        assert block.kernel is not None
        _, inputs, outputs = block.kernel.shape
        wide = block.kind == "dense" and outputs >= max(_VOCABULARY, 2 * inputs)
        if wide and layer.normalised and not layer.hidden:
            return None
        # The empirical Fisher's G is not fit to whiten by, but `Polar` can use it.
        evening = Polar if estimator == "empirical" else Orthogonal
        inner = (evening if _is_evened(layer) else Rms).choose(block, layer, estimator)
        assert inner is not None
        how, plain = inner.orthogonalization, _is_plain(layer)
        if how and plain:
            how = how._replace(iterations=_PLAIN_ITERATIONS)
        multiple = _hidden_multiple(block, evened=bool(how)) if layer.hidden else 1
        rule = cls(inner.powers, inner, orthogonalization=how, step_multiple=multiple)
        if plain and estimator == "empirical":
            return rule
        if plain and not how:
            return dataclasses.replace(rule, anneals=True)
        return dataclasses.replace(rule, damping_multiple=_HEAVY_DAMPING)

    @classmethod
    def adam_multiple(cls, layer: Layer) -> float:
        # A table's rows are activations, which move further in a step than a weight.
        looked_up = all(use.node.data and not use.transposed for use in layer.uses)
        is_table = layer.kind == "embedding" and looked_up
        return _TABLE_MULTIPLE if is_table and layer.normalised and layer.hidden else 1

    @property
    def whitens(self) -> bool:
        return self.inner.whitens

    @property
    def label(self) -> str:
        return self.inner.label

    def refresh(
        self, state: RuleState, measured: Measured, damping: Array
    ) -> tuple[dict[str, Array], RuleState]:
        multiples: dict[str, Any] = dict.fromkeys("AG", self.damping_multiple)
        for name, (first, last) in zip("AG", _ANNEALING if self.anneals else ()):
            time = measured.step.astype(damping.dtype) / _ANNEALING_STEPS
            multiples[name] = jnp.maximum(first / (1 + time), last)
        dampings = {}
        for name, scarcity in measured.scarcity.items():
            # A factor made from too few rows has small eigenvalues that are only noise.
            least = jnp.minimum(_SCARCE_DAMPING * scarcity**4, _SCARCEST_DAMPING)
            dampings[name] = damping * jnp.maximum(multiples.get(name, 1), least)
        return dampings, state

    def apply(
        self,
        state: RuleState,
        preconditioner: Preconditioner,
        momentum: Array,
        magnitude: Array,
    ) -> tuple[Array, RuleState]:
        return self.inner.apply(state, preconditioner, momentum, magnitude)

    def finish(self, preconditioner: Preconditioner, x: Array) -> Array:
        return self.inner.finish(preconditioner, x)


def _hidden_multiple(block: Block, evened: bool) -> float:
    """Returns what the step of a hidden layer is multiplied by."""
    if block.kind == "conv":
        # Weights start at about 1 / √inputs, so the usual step turns a stem too little.
        return min(max(_FEW_INPUTS / block.inputs, 1) ** 0.5, _LONGEST)
    if block.kind == "dense":
        narrowing = min(max(block.dims[1] / block.inputs, _NARROWEST), 1)
        return narrowing**0.5 if evened else narrowing
    return 1


def _is_plain(layer: Layer) -> bool:
    return not layer.normalised and layer.kind != "conv"


def _is_evened(layer: Layer) -> bool:
    """Returns whether a layer's step is orthogonalised."""
    few_outputs = 0 < layer.model_outputs < _MANY_OUTPUTS
    return layer.hidden and (few_outputs or not _is_plain(layer))
