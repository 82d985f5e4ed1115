"""The plan: a static table of each parameter's block, its rule and its factors."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _blocks, _sharding
from kfac_lite._blocks.base import Block, Factor
from kfac_lite._curvature import likelihood
from kfac_lite._optimizer.options import Options
from kfac_lite._optimizer.rules.base import Rule
from kfac_lite._tracing import layers as layering
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import parameters
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite.linalg._common import end_to_end
from kfac_lite.parallel._collectives import bound_axes

# Arrays by their position among the leaves of all the model's parameters.
Leaves = dict[int, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A layer that gets a preconditioner.

    Attributes:
        ekfac: Whether that is an eigenbasis with measured eigenvalues.
        rough: Whether an accelerator may apply it in bfloat16. That is so for the roots
            of the default rule, whose condition number is at most 100.
    """

    block: Block
    layer: Layer
    rule: Rule
    ekfac: bool
    rough: bool

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def factors(self) -> list[Factor]:
        """The factors that the rule uses, which are the only ones stored."""
        return [x for x, power in zip(self.block.factors, self.rule.powers) if power]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What the optimizer does with each parameter.

    Attributes:
        model: The traced loss, if there is one.
        owned: The position of each leaf that the optimizer was given, in their order.
        shapes: The shapes of the owned leaves that are not empty.
        blocks: Every block, with the layer that it was made for.
        entries: The blocks that get a preconditioner.
        adam: The names of the leaves that take Adam's step.
        model_size: The number of the model's parameters, frozen ones included.
    """

    options: Options
    model: Model | None
    estimator: str
    owned: tuple[int, ...]
    shapes: dict[int, tuple[int, ...]]
    blocks: dict[Block, Layer]
    entries: tuple[Entry, ...]
    adam: dict[int, str]
    model_size: int

    @functools.cached_property
    def dtype(self) -> Any:
        """The type of the numbers that concern the whole model."""
        return jnp.result_type(jnp.float32, *(block.dtype for block in self.blocks))

    @functools.cached_property
    def by_name(self) -> list[Entry]:
        """The entries in the order in which the state's vectors list them."""
        return sorted(self.entries, key=lambda entry: entry.name)

    @functools.cached_property
    def places(self) -> dict[Entry | int, range]:
        """Where each entry's matrices, and each of Adam's leaves, lie in the state.

        Its vectors list them by name, whatever the order in which they are stacked.
        """
        counts: dict[Entry | int, int] = {x: x.block.stack for x in self.by_name}
        counts |= dict.fromkeys(sorted(self.adam, key=self.adam.__getitem__), 1)
        spans = end_to_end(list(counts.values()))
        return {key: range(x.start, x.stop) for key, x in zip(counts, spans)}

    @functools.cached_property
    def adam_multiples(self) -> dict[int, float]:
        """What the rule multiplies each of Adam's steps by."""
        layers = self.blocks.values()
        return {x.leaf: self.options.rule.adam_multiple(x) for x in layers}

    def passes(self, entry: Entry) -> int:
        """Returns how many backward passes count each of a layer's rows."""
        if self.model is None or entry.layer.unmarked:
            return 1
        return likelihood.passes(self.estimator, self.model)

    def leaves(self, tree: PyTree) -> Leaves:
        """Returns the leaves of a tree like the owned parameters, by position."""
        return dict(zip(self.owned, jax.tree.leaves(tree), strict=True))

    def tree(self, leaves: Mapping[int, Array], like: PyTree) -> PyTree:
        """Undoes `leaves`, in the structure and the types of `like`."""
        return jax.tree.unflatten(
            jax.tree.structure(like),
            (
                leaves[i].astype(jnp.result_type(x)) if i in leaves else x
                for i, x in self.leaves(like).items()
            ),
        )

    def warn_of_fallbacks(self) -> None:
        lines = [
            f"  '{block.name}' {layer.reason}."
            for block, layer in self.blocks.items()
            if layer.reason and block.kind == "tnt"
        ]
        if lines:
            lines.insert(0, "These matrices get `tnt` blocks in place of K-FAC's:")
        if self.model and self.model.hides_mark and self.options.estimator == "auto":
            lines.append(f"The empirical Fisher is in use: {self.model.unmarked}.")
        if lines:
            lines.append("`kfac_lite.describe` lists every parameter.")
            warnings.warn("\n".join(lines), stacklevel=4)


def make(options: Options, own: PyTree, params: PyTree, batch: Packed) -> Plan:
    """Plans for the parameters `own`, which are some or all of the model's `params`."""
    owned = parameters.locate(own, params)
    shapes = parameters.shapes(params, set(owned))
    model, estimator = None, "empirical"
    layers: Sequence[Layer]
    if options.loss and shapes:
        model = trace(options, params, batch, owned)
        if options.rule.natural:
            other = "`kfac`" if options.step_rule == "adaptive" else '"rms"'
            model.require_marks(options.spelled_rule, f", or use {other}")
        estimator, layers = likelihood.resolve(options.estimator, model), model.layers
    else:
        layers = [layering.fallback(i, shape, None) for i, shape in shapes.items()]

    limit = None if options.budgeted else _blocks.factor_limit(options.max_factor_size)
    built = _blocks.build(layers, params, limit)
    blocks = {options.rule.adapt(block): layer for block, layer in built.items()}
    entries = _entries(options, estimator, blocks)
    covered = {leaf for entry in entries for leaf in entry.block.leaves}
    names = parameters.names(params)
    adam = {i: names[i] for i in shapes if i not in covered}
    size = sum(getattr(x, "size", 1) for x in jax.tree.leaves(params))
    return Plan(options, model, estimator, owned, shapes, blocks, entries, adam, size)


def trace(
    options: Options, params: PyTree, batch: Packed, owned: Sequence[int]
) -> Model:
    """Traces the loss. `init` may run outside the mapped axes that the loss names."""
    assert options.loss is not None
    bound = bound_axes(options.axes)
    unbound = [(axis, 1) for axis in options.axes if axis not in bound]
    return tracing.trace(
        options.loss,
        _sharding.vary(params, _sharding.checked(bound)),
        batch,
        empirical=options.estimator == "empirical",
        owned=set(owned),
        axis_env=unbound or None,
    )


def _entries(
    options: Options, estimator: str, blocks: Mapping[Block, Layer]
) -> tuple[Entry, ...]:
    """Leaves out the blocks that have no rule, and any that share a leaf with those.

    Adam's step is taken by a whole leaf or by none of it.
    """
    chosen = {x: _entry(options, estimator, x, layer) for x, layer in blocks.items()}
    while True:
        adam = {i for block, entry in chosen.items() if not entry for i in block.leaves}
        mixed = [x for x, entry in chosen.items() if entry and adam & set(x.leaves)]
        if not mixed:
            return tuple(filter(None, chosen.values()))
        chosen |= dict.fromkeys(mixed)


def _entry(
    options: Options, estimator: str, block: Block, layer: Layer
) -> Entry | None:
    estimator = "empirical" if layer.unmarked else estimator
    rule = options.rule.choose(block, layer, estimator)
    if rule is None:
        return None
    ekfac = options.inverse == "ekfac" and block.kernel is not None
    if ekfac and estimator == "empirical" and not rule.natural:
        # Measured eigenvalues cannot be split into A's and G's, so both take the root.
        rule = dataclasses.replace(rule, powers=(-0.5, -0.5))
    rough = rule.always_quick and rule.whitens and options.inverse == "quick"
    return Entry(block, layer, rule, ekfac, rough and block.dtype == jnp.float32)
