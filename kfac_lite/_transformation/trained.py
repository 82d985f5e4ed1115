"""Which of a model's parameters an optimizer trains, and the trace of their loss."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _blocks, _sharding
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import parameters
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves, PyTree
from kfac_lite.parallel._collectives import bound_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """The parameters that the optimizer was given, among all those of the loss.

    Attributes:
        owned: The position of each of them, in their own order.
        shapes, names: Those of the ones that are not empty, by position.
        dtype: The real type of the numbers that concern the whole model.
    """

    owned: tuple[int, ...]
    shapes: dict[int, tuple[int, ...]]
    names: dict[int, str]
    dtype: Any

    @classmethod
    def of(cls, own: PyTree, call: Call | None) -> "Trained":
        params = call.params if call else own
        owned = parameters.locate(own, params)
        shapes = parameters.shapes(params, set(owned))
        leaves, names = jax.tree.leaves(params), parameters.names(params)
        types = (_blocks.wide_dtype(leaves[i]) for i in shapes)
        dtype = jnp.finfo(jnp.result_type("float32", *types)).dtype
        return cls(owned, shapes, {i: names[i] for i in shapes}, dtype)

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

    def trace(self, call: Call, axes: Sequence[Hashable], empirical: bool) -> Model:
        """Traces the loss. `init` may run outside the mapped axes that it names."""
        bound = bound_axes(axes)
        return tracing.trace(
            call.loss,
            _sharding.vary(call.params, _sharding.checked(bound)),
            call.batch,
            empirical=empirical,
            owned=set(self.owned),
            axis_env=[(axis, 1) for axis in axes if axis not in bound] or None,
        )
