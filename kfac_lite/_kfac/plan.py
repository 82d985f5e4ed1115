"""The plan: a static table of each parameter's block, its direction and its stack."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from kfac_lite import _blocks
from kfac_lite._blocks.base import Block, Factor
from kfac_lite._curvature import likelihood
from kfac_lite._kfac import budget, stacks
from kfac_lite._kfac.options import Options
from kfac_lite._kfac.stacks import Direction, Stack
from kfac_lite._tracing.layers import Layer, fallback
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import PyTree
from kfac_lite._transformation.state import spell
from kfac_lite._transformation.trained import Trained


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(Trained):
    """What the optimizer does with each parameter.

    Attributes:
        model: The traced loss, if there is one.
        layers: Every block's layer, by the block's name.
        directions: The blocks that get a preconditioner, in the order of their names.
        adam: The names of the leaves that take Adam's step, in the same order.
    """

    options: Options
    model: Model | None
    estimator: str
    layers: dict[str, Layer]
    directions: dict[Block, Direction]
    stacks: tuple[Stack, ...]
    adam: dict[int, str]

    @functools.cached_property
    def position(self) -> dict[Block, int]:
        """Where each block is in those of the state's vectors that list the layers."""
        return {block: i for i, block in enumerate(self.directions)}

    @property
    def preconditioned(self) -> dict[int, str]:
        """The names of the leaves that do not take Adam's step."""
        return {i: name for i, name in self.names.items() if i not in self.adam}

    def factors(self, block: Block) -> list[Factor]:
        """Returns the factors that a block's direction uses. No others are stored."""
        powers = self.directions[block].powers
        return [factor for factor, power in zip(block.factors, powers) if power]

    def rounding(self, block: Block) -> float:
        """Returns how far storing its inverses can move their eigenvalues, beside 1."""
        dtype = Stack((block,), self.directions[block]).stored_dtype
        return 0 if dtype == block.dtype else float(jnp.finfo(dtype).eps) / 4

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
            warnings.warn("\n".join(lines), stacklevel=6)


def make(options: Options, own: PyTree, call: Call | None) -> Plan:
    """Plans for the parameters `own`, which are some or all of those in `call`."""
    params, trained, rule = (
        call.params if call else own,
        Trained.of(own, call),
        options.rule,
    )
    model, estimator = None, "empirical"
    layers: Sequence[Layer] = [fallback(*x, None) for x in trained.shapes.items()]
    if call:
        model = trained.trace(call, options.axes, options.estimator == "empirical")
        if rule.natural:
            model.require_marks(spell(options.name), ", or use `kfac`'s default rule")
        estimator, layers = likelihood.resolve(options.estimator, model), model.layers

    splits = rule.budgeted and options.inverse != "ekfac"
    limit = None if splits else _blocks.factor_limit(options.max_factor_size)
    blocks = _blocks.build(layers, params, limit, as_matrices=rule.budgeted)
    directions = _directions(options, estimator, blocks)
    covered = {leaf for block in directions for leaf in block.leaves}
    others = sorted(trained.shapes.keys() - covered, key=trained.names.__getitem__)
    if splits:
        leaves = jax.tree.leaves(params)
        room = budget.room([leaves[i] for i in trained.shapes])
        directions = budget.split(directions, room, options.max_factor_size)
        arranged = budget.arrange(directions, room)
    else:
        arranged = stacks.arrange(directions, stacks.overhead())
    return Plan(
        **vars(trained),
        options=options,
        model=model,
        estimator=estimator,
        layers={block.name: layer for block, layer in blocks.items()},
        directions=directions,
        stacks=arranged,
        adam={i: trained.names[i] for i in others},
    )


def _directions(
    options: Options, estimator: str, blocks: Mapping[Block, Layer]
) -> dict[Block, Direction]:
    """Leaves out the blocks that take Adam's step, and any that share a leaf with them.

    Adam's step is taken by a whole leaf or by none of it.
    """
    chosen = {}
    for block in sorted(blocks, key=lambda block: block.name):
        own = "empirical" if blocks[block].unmarked else estimator
        if direction := options.rule.direction(block, blocks[block], own):
            if options.inverse == "ekfac" and block.kernel is not None:
                direction = direction._replace(ekfac=True)
            if direction.ekfac and own == "empirical" and not options.rule.natural:
                # Measured eigenvalues cannot be split into A's and G's, so both factors
                # take the root.
                power = -0.25 if direction.whitened else -0.5
                direction = direction._replace(powers=(power, power))
            chosen[block] = direction
    while True:
        adam = {i for block in blocks if block not in chosen for i in block.leaves}
        kept = {x: chosen[x] for x in chosen if adam.isdisjoint(x.leaves)}
        if len(kept) == len(chosen):
            return kept
        chosen = kept
