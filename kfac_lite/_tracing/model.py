"""Traces a user's loss into a `Model`."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_lite._tracing import jaxprs, layers, parameters, views
from kfac_lite._tracing.graph import Graph
from kfac_lite._tracing.jaxprs import Site
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.loss import Loss
from kfac_lite._tracing.maps import Recipe
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite._tracing.records import Mark, Node, ancestors


@dataclasses.dataclass(frozen=True)
class Model:
    """A traced loss, with its layers and its likelihoods.

    Attributes:
        jaxpr: Maps the parameters' leaves and then the batch's arrays to the loss.
        layers: They cover each owned parameter exactly once.
        marks: The marked terms that make up the Fisher.
        priors: Marked terms of the parameters alone, which count as penalties.
        unmarked: Why there are no marks, if there are none.
        hides_mark: Whether that is because one could not be followed.
        couplings: See `Graph`.
    """

    jaxpr: Any
    layers: tuple[Layer, ...]
    marks: tuple[Mark, ...]
    priors: tuple[Mark, ...]
    unmarked: str
    hides_mark: bool
    couplings: tuple[int, ...]

    @property
    def has_references(self) -> bool:
        """Whether the loss uses a mutable array, a `jax.Ref`."""
        outer = jaxprs.unpack(self.jaxpr)[0].eqns
        every = (x for eqn in outer for x in (eqn, *jaxprs.nested(eqn)))
        return any(jaxprs.is_reference(var) for eqn in every for var in eqn.outvars)

    def require_marks(self, needed_by: str, otherwise: str = "") -> None:
        if not self.marks:
            raise ValueError(
                f"{needed_by} needs a marked loss, but {self.unmarked}{otherwise}."
            )


def trace(
    loss_fn: Loss,
    params: PyTree,
    batch: Packed,
    *,
    empirical: bool = False,
    owned: Collection[int] | None = None,
    axis_env: Sequence[tuple[Any, int]] | None = None,
) -> Model:
    """Traces `loss_fn`, for which shapes are enough.

    Args:
        loss_fn: The user's.
        params: Every parameter.
        batch: One batch.
        empirical: Whether layers count by reaching the loss, not its marked terms.
        owned: The indices of the parameters that need blocks, if not all do.
        axis_env: Mapped axes that the loss may name but that are not bound here.
    """
    leaves, treedef = jax.tree.flatten(params)
    shapes = parameters.shapes(params, owned)

    def flat_loss(leaves: list[Any], arrays: tuple[Any, ...]) -> jax.Array:
        return loss_fn(jax.tree.unflatten(treedef, leaves), batch.unpack(arrays))

    with jax.disable_jit(False):  # A mark is a jit.
        jaxpr = jax.make_jaxpr(flat_loss, axis_env=axis_env)(leaves, batch.arrays)

    graph, loss = _walk(jaxpr, leaves, shapes, ())
    if heads := graph.feeding_attention():
        graph, loss = _walk(jaxpr, leaves, shapes, heads)

    reached = ancestors([loss])
    found = [m for m in graph.marks if m.node in reached and 0 not in m.shape]
    marks = [mark for mark in found if mark.node.data or not loss.data]
    unmarked = (
        "`loss_fn` uses no function from `kfac_lite.losses` on its predictions. Take "
        "the loss from there instead of from optax"
    )
    if graph.hidden_mark:
        marks = []
        unmarked = (
            "`loss_fn` calls `kfac_lite.losses` inside a `shard_map`, a `while_loop` "
            "or a custom derivative, where it cannot be followed. Move the call out"
        )
    for mark in marks:
        mark.outputs = _outputs(graph, mark, batch.examples)
    if marks and not empirical:
        found_layers = _resolve_marked(graph, marks, loss, shapes)
    else:
        idle = "is not applied to the batch"
        found_layers = layers.resolve(graph, [loss], shapes, idle)
    return Model(
        jaxpr,
        tuple(found_layers),
        tuple(marks),
        tuple(mark for mark in found if mark not in marks),
        unmarked,
        bool(graph.hidden_mark),
        tuple(graph.couplings),
    )


def _walk(
    jaxpr: Any, leaves: Sequence[Any], shapes: dict[int, Any], heads: Collection[Site]
) -> tuple[Graph, Node]:
    """Returns the graph, and the loss's node."""
    complex_leaves = {i for i in shapes if jnp.iscomplexobj(leaves[i])}
    graph = Graph(
        [shapes.get(i, ()) for i in range(len(leaves))], complex_leaves, heads
    )
    inputs = [
        Node(
            data=i >= len(leaves),
            view=(views.whole(i, shapes[i]),) if i in shapes else None,
            recipe=Recipe(i),
        )
        for i in range(len(jaxpr.in_avals))
    ]
    (output,) = graph.walk(jaxpr, inputs)
    return graph, graph.settle(output, "is itself the loss")


def _outputs(graph: Graph, mark: Mark, examples: int) -> int:
    """Returns the size of the predictions' last axis, or 1 if it runs over examples."""
    *others, last = mark.shape[:-1] or (1,)
    if others:
        return 1 if last == examples and examples not in others else last
    # A layer has a row for each example, which it has not for each output.
    reached = ancestors([mark.predictions])
    kernels = (
        x for x in graph.uses if x.kind != "scale_and_shift" and x.node in reached
    )
    return 1 if any(use.outputs.count % last == 0 for use in kernels) else last


def _resolve_marked(
    graph: Graph, marks: Sequence[Mark], loss: Node, shapes: dict[int, Any]
) -> list[Layer]:
    """Finds the layers of the marked terms, and then those that only others reach."""
    predictions = [mark.predictions for mark in marks]

    def reached(live: set[Node]) -> set[int]:
        applied = (use.layout for use in graph.uses if use.node in live)
        strays = {stray.leaf for stray in graph.strays if stray.node in live}
        return strays | {part.leaf for place in applied for part in place.parts}

    others = reached(ancestors([loss], graph.penalties))
    others -= reached(ancestors(predictions))
    own, rest = (
        {i: x for i, x in shapes.items() if (i in others) == k} for k in (0, 1)
    )
    idle = "reaches no loss from `kfac_lite.losses`"
    found = layers.resolve(graph, predictions, own, idle, penalties=False)
    found += [
        dataclasses.replace(layer, unmarked=True)
        for layer in layers.resolve(graph, [loss], rest, idle)
    ]
    return sorted(found, key=lambda layer: layer.leaf)
