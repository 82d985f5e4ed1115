"""The plan: a static table of each parameter's block, its direction and its factors."""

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
from kfac_lite._optimizer.options import EXACT, Options, spell_rule
from kfac_lite._optimizer.plan import budget
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.groups import Group, Leaves, Treatment
from kfac_lite._tracing import layers as layering
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import parameters
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import PyTree
from kfac_lite.parallel._collectives import bound_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What the optimizer does with each parameter.

    Attributes:
        model: The traced loss, if there is one.
        owned: The position of each leaf that the optimizer was given, in their order.
        shapes: The shapes of the owned leaves that are not empty.
        layers: Every block's layer, by the block's name.
        treatments: The blocks that get a preconditioner, in the order of their names.
        adam: The names of the leaves that take Adam's step, in the same order.
        dtype: The type of the numbers that concern the whole model.
    """

    options: Options
    model: Model | None
    estimator: str
    owned: tuple[int, ...]
    shapes: dict[int, tuple[int, ...]]
    layers: dict[str, Layer]
    treatments: dict[Block, Treatment]
    adam: dict[int, str]
    dtype: Any

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        return groups.group(self.treatments)

    @functools.cached_property
    def position(self) -> dict[Block, int]:
        """Where each block is in those of the state's vectors that list the layers."""
        return {block: i for i, block in enumerate(self.treatments)}

    def factors(self, block: Block) -> list[Factor]:
        """Returns the factors that a block's direction uses. No others are stored."""
        powers = self.treatments[block].direction.powers
        return [factor for factor, power in zip(block.factors, powers) if power]

    def leaves(self, tree: PyTree) -> Leaves:
        """Returns a tree's leaves by position, without the empty ones."""
        every = dict(zip(self.owned, jax.tree.leaves(tree), strict=True))
        return {i: every[i] for i in self.shapes}

    def tree(self, leaves: Mapping[int, Array], like: PyTree) -> PyTree:
        """Undoes `leaves`, in the structure and the types of `like`."""
        given, treedef = jax.tree.flatten(like)
        found = (
            leaves[i].astype(jnp.result_type(x)) if i in leaves else x
            for i, x in zip(self.owned, given)
        )
        return jax.tree.unflatten(treedef, found)

    def warn_of_fallbacks(self) -> None:
        lines = [
            f"  '{name}' {layer.reason}."
            for name, layer in self.layers.items()
            if layer.reason and layer.kind == "tnt"
        ]
        if lines:
            lines.insert(0, "These matrices get `tnt` blocks in place of K-FAC's:")
        if self.model and self.model.hides_mark and self.options.estimator == "auto":
            lines.append(f"The empirical Fisher is in use: {self.model.unmarked}.")
        if lines:
            lines.append("`kfac_lite.describe` lists every parameter.")
            warnings.warn("\n".join(lines), stacklevel=5)


def make(options: Options, own: PyTree, call: Call | None) -> Plan:
    """Plans for the parameters `own`, which are some or all of those in `call`."""
    params = call.params if call else own
    owned = parameters.locate(own, params)
    shapes = parameters.shapes(params, set(owned))
    model, estimator = None, "empirical"
    layers: Sequence[Layer] = [layering.fallback(*x, None) for x in shapes.items()]
    if call:
        model = trace(options, call, owned)
        if options.natural:
            other = "`kfac`" if options.step_rule in EXACT else '"rms"'
            model.require_marks(spell_rule(options.step_rule), f", or use {other}")
        estimator, layers = likelihood.resolve(options.estimator, model), model.layers

    limit = None if options.budgeted else _blocks.factor_limit(options.max_factor_size)
    blocks = _blocks.build(layers, params, limit, as_matrices=options.default)
    treatments = _treatments(options, estimator, blocks)
    leaves, names = jax.tree.leaves(params), parameters.names(params)
    covered = {leaf for block in treatments for leaf in block.leaves}
    adam = {i: names[i] for i in sorted(shapes.keys() - covered, key=names.__getitem__)}
    if options.budgeted:
        treatments = budget.fit(treatments, {i: leaves[i] for i in shapes}, adam)
    by_name = {block.name: layer for block, layer in blocks.items()}
    dtype = jnp.finfo(jnp.result_type("float32", *(x.dtype for x in blocks))).dtype
    return Plan(
        options, model, estimator, owned, shapes, by_name, treatments, adam, dtype
    )


def trace(options: Options, call: Call, owned: Sequence[int]) -> Model:
    """Traces the loss. `init` may run outside the mapped axes that the loss names."""
    bound = bound_axes(options.axes)
    unbound = [(axis, 1) for axis in options.axes if axis not in bound]
    return tracing.trace(
        call.loss,
        _sharding.vary(call.params, _sharding.checked(bound)),
        call.batch,
        empirical=options.estimator == "empirical",
        owned=set(owned),
        axis_env=unbound or None,
    )


def _treatments(
    options: Options, estimator: str, blocks: Mapping[Block, Layer]
) -> dict[Block, Treatment]:
    """Leaves out the blocks that take Adam's step, and any that share a leaf with them.

    Adam's step is taken by a whole leaf or by none of it.
    """
    chosen = {}
    for block in sorted(blocks, key=lambda block: block.name):
        own = "empirical" if blocks[block].unmarked else estimator
        if direction := options.rule.choose(block, blocks[block], own):
            ekfac = options.inverse == "ekfac" and block.kernel is not None
            if ekfac and own == "empirical" and not options.natural:
                # Measured eigenvalues cannot be split into A's and G's, so both factors
                # take the root.
                power = -0.25 if direction.whitened else -0.5
                direction = direction._replace(powers=(power, power))
            chosen[block] = Treatment(direction, ekfac)
    while True:
        adam = {i for block in blocks if block not in chosen for i in block.leaves}
        kept = {x: chosen[x] for x in chosen if adam.isdisjoint(x.leaves)}
        if len(kept) == len(chosen):
            return kept
        chosen = kept
