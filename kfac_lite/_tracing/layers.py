"""Decides, from all the uses of each parameter, which block can be proved right."""

import collections
import dataclasses
from collections.abc import Sequence

from kfac_lite._tracing import layout
from kfac_lite._tracing.graph import Graph
from kfac_lite._tracing.layout import Layout
from kfac_lite._tracing.records import Node, Use, ancestors


@dataclasses.dataclass(frozen=True)
class Layer:
    """The parameters of one block, and the places where they act.

    Attributes:
        kind: The kind of block.
        leaf: The index of the kernel, or of the only parameter.
        kernel: Where the kernel lies, or None if the block is the whole parameter.
        bias: Where the folded bias lies.
        uses: Empty for a fallback.
        reason: Why it is a fallback.
        unmarked: Whether it reaches only unmarked terms of a loss that has marked ones.
        hidden: Whether another product lies between this kernel and the loss.
        normalised: Whether the model has a normalisation between two products.
        before_norm: Whether such a normalisation lies between this kernel and the loss.
        model_outputs: The width of the widest dense output layer that is trained, or 0.
    """

    kind: str
    leaf: int
    kernel: Layout | None = None
    bias: Layout | None = None
    uses: tuple[Use, ...] = ()
    reason: str | None = None
    hidden: bool = False
    normalised: bool = False
    before_norm: bool = False
    model_outputs: int = 0
    unmarked: bool = False


def fallback(leaf: int, shape: Sequence[int], reason: str | None) -> Layer:
    axes = sum(n > 1 for n in shape)
    is_matrix = axes > 1 or (axes == 1 and len(shape) == 2)
    return Layer("tnt" if is_matrix else "diagonal", leaf, reason=reason)


def resolve(
    graph: Graph, live: set[Node], shapes: dict[int, tuple[int, ...]], idle: str
) -> list[Layer]:
    """Returns the layers that cover the parameters in `shapes`, in their order.

    Args:
        graph: What the model does.
        live: The values that matter. Uses that yield any other are ignored.
        shapes: The parameters, by index.
        idle: The reason to give for a parameter with no use that matters.
    """
    uses = collections.defaultdict(list)
    for use in graph.uses:
        if use.node in live:
            uses[use.piece.source].append(use)
    reasons = {s.leaf: s.reason for s in reversed(graph.strays) if s.node in live}
    inner = ancestors(x for node in graph.linear if node in live for x in node.parents)
    before_root = ancestors(node for node in graph.roots if node in inner)
    normalised = not before_root.isdisjoint(graph.linear)

    last = (x for each in uses.values() for x in each if x.node not in inner)
    outputs = max((x.layout.shape[-1] for x in last if x.kind == "dense"), default=0)
    layers: list[Layer] = []
    for leaf, shape in shapes.items():
        pooled = _pool(uses[leaf])
        # A table that also serves as a head is an embedding.
        kinds = sorted({use.kind for use in uses[leaf] if not use.transposed})
        if leaf in reasons or not kinds:
            layers.append(fallback(leaf, shape, reasons.get(leaf, idle)))
        elif len(kinds) > 1:
            reason = f"is tied between layers of different kinds ({', '.join(kinds)})"
            layers.append(fallback(leaf, shape, reason))
        elif kinds == ["scale_and_shift"]:
            layers.append(Layer(kinds[0], leaf, uses=tuple(uses[leaf])))
        elif layout.tile(list(pooled)):
            for kernel, group in pooled.items():
                layers.append(
                    Layer(
                        kinds[0],
                        leaf,
                        kernel,
                        uses=tuple(group),
                        hidden=any(use.node in inner for use in group),
                        normalised=normalised,
                        before_norm=all(use.node in before_root for use in group),
                        model_outputs=outputs,
                    )
                )
        else:
            reason = "is used only in part, or in arrangements that disagree"
            layers.append(fallback(leaf, shape, reason))
    return _fold_biases(layers, live)


def _pool(uses: list[Use]) -> dict[Layout, list[Use]]:
    """Sorts one parameter's uses by their kernel, which they may apply transposed.

    That happens to a tied embedding, and under `jax.grad` inside the loss. The rows of
    such uses make a Kronecker product of their own.
    """
    pooled: dict[Layout, list[Use]] = {}
    for use in sorted(uses, key=lambda use: use.kind == "dense"):
        kernel = use.layout
        if use.kind == "dense" and not use.ragged and kernel not in pooled:
            mirror = layout.transposed(kernel)
            if mirror in pooled and pooled[mirror][0].kind != "conv":
                kernel, use.transposed, use.term = mirror, True, 1
        pooled.setdefault(kernel, []).append(use)
    return pooled


def _fold_biases(layers: list[Layer], live: set[Node]) -> list[Layer]:
    readers = collections.Counter(parent for node in live for parent in node.parents)
    offers = collections.defaultdict(list)
    for i, layer in enumerate(layers):
        # An output that is also read without its bias has another gradient.
        biases = [
            use.bias
            for use in layer.uses
            if use.bias and all(readers[node] == 1 for node in use.bias.path)
        ]
        # The rows of a derivative have no bias, which is to say an input of 0 for it.
        expected = layer.uses
        if layer.kind == "dense" and any(use.transposed for use in layer.uses):
            expected = tuple(use for use in layer.uses if use.bias)
            biases = [] if any(use.transposed for use in expected) else biases
        if len(biases) == len(expected) and len({b.layout for b in biases}) == 1:
            offers[biases[0].layout.leaf].append((i, biases))

    result: list[Layer | None] = list(layers)
    for j, layer in enumerate(layers):
        takers = offers[layer.leaf]
        if layer.kind != "scale_and_shift" or not takers:
            continue
        additions = {bias.addition for _, biases in takers for bias in biases}
        places = [biases[0].layout for _, biases in takers]
        if additions == set(layer.uses) and layout.tile(places):
            result[j] = None
            for (i, _), place in zip(takers, places):
                result[i] = dataclasses.replace(layers[i], bias=place)
    return [layer for layer in result if layer]
