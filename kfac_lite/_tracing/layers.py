"""Decides, from all the uses of each parameter, which block can be proved right."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from kfac_lite._tracing import jaxprs, layout
from kfac_lite._tracing.graph import Graph
from kfac_lite._tracing.layout import Layout
from kfac_lite._tracing.maps import Map
from kfac_lite._tracing.records import Bias, Node, Use, ancestors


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
        predicts_words: Whether it is an output layer that widens to an output for each
            row of one of the model's tables, as a language model's head does.
        network: For a hidden layer, a number that it shares with every hidden layer
            that its activations meet. Otherwise -1.
    """

    kind: str
    leaf: int
    kernel: Layout | None = None
    bias: Layout | None = None
    uses: tuple[Use, ...] = ()
    reason: str | None = None
    hidden: bool = False
    unmarked: bool = False
    predicts_words: bool = False
    network: int = -1

    @property
    def map(self) -> Map | None:
        """What turns the parameter into the effective kernel, if they differ."""
        return self.uses[0].map if self.uses else None


def fallback(leaf: int, shape: Sequence[int], reason: str | None) -> Layer:
    axes = sum(n > 1 for n in shape)
    is_matrix = axes > 1 or (axes == 1 and len(shape) == 2)
    return Layer("tnt" if is_matrix else "diagonal", leaf, reason=reason)


def resolve(
    graph: Graph,
    outputs: Sequence[Node],
    shapes: dict[int, tuple[int, ...]],
    idle: str,
    penalties: bool = True,
) -> list[Layer]:
    """Returns the layers that cover the parameters in `shapes`, in their order.

    Args:
        graph: What the model does.
        outputs: The values that matter. Uses that do not lead to them are ignored.
        shapes: The parameters, by index.
        idle: The reason to give for a parameter with no use that matters.
        penalties: Whether `outputs` may hold penalties, which are ignored too.
    """
    cut = graph.penalties if penalties else set()
    live = ancestors(outputs, cut)
    uses, reasons = _uses_that_count(graph, outputs, live, cut)
    pooled = {leaf: _pool(uses[leaf]) for leaf in shapes}
    # A table that also serves as a head is an embedding.
    kinds = {i: sorted({x.kind for x in uses[i] if not x.transposed}) for i in shapes}
    kernels = [x for i in shapes if kinds[i] != ["scale_and_shift"] for x in pooled[i]]
    places = collections.defaultdict(list)
    for part in (part for kernel in kernels for part in kernel.parts):
        places[part.leaf].append(part)

    for leaf in (leaf for leaf in shapes if leaf not in reasons):
        if not kinds[leaf] and not places[leaf]:
            reasons[leaf] = idle
        elif len(kinds[leaf]) > 1:
            found = ", ".join(kinds[leaf])
            reasons[leaf] = f"is tied between layers of different kinds ({found})"
        elif places[leaf] and (
            kinds[leaf] == ["scale_and_shift"] or not layout.tile(places[leaf])
        ):
            reasons[leaf] = "is used only in part, or in arrangements that disagree"
    for kernel in kernels:  # The two parts of a complex kernel fall back together.
        leaves = [part.leaf for part in kernel.parts]
        if failed := [reasons[leaf] for leaf in leaves if leaf in reasons]:
            reasons = dict.fromkeys(leaves, failed[0]) | reasons

    inner = ancestors(x for node in graph.linear if node in live for x in node.parents)
    words = {use.layout.shape[1] for use in graph.uses if use.kind == "embedding"}
    networks = _networks(inner, (x for leaf in shapes for x in uses[leaf]))
    layers: list[Layer] = []
    for leaf, shape in shapes.items():
        if leaf in reasons:
            layers.append(fallback(leaf, shape, reasons[leaf]))
        elif kinds[leaf] == ["scale_and_shift"]:
            layers.append(Layer("scale_and_shift", leaf, uses=tuple(uses[leaf])))
        else:
            for kernel, group in pooled[leaf].items():
                hidden = any(use.node in inner for use in group)
                _, inputs, width = kernel.shape
                predicts = not hidden and width in words and width > inputs
                layers.append(
                    Layer(
                        kinds[leaf][0],
                        leaf,
                        kernel,
                        uses=tuple(group),
                        hidden=hidden,
                        predicts_words=predicts,
                        network=max(networks.get(use.node, -1) for use in group),
                    )
                )
    return _fold_biases(graph, layers, live)


def _networks(inner: set[Node], uses: Iterable[Use]) -> dict[Node, int]:
    """Numbers the connected sets of activations, each by a parameter that it has.

    Args:
        inner: The values that lead to a product. A loss that adds two models' terms is
            none of them, and so does not connect those models.
    """
    children = collections.defaultdict(list)
    for node in inner:
        for parent in node.parents:
            children[parent].append(node)
    starts = {x.node: x.piece.source for x in uses if x.node in inner}
    # Only what depends on a layer connects two, and the batch itself does not.
    activations, todo = set(starts), list(starts)
    while todo:
        new = set(children[todo.pop()]) - activations
        activations |= new
        todo += new
    found: dict[Node, int] = {}
    for start, number in starts.items():
        todo = [start]
        while todo:
            if (node := todo.pop()) in activations and node not in found:
                found[node] = number
                todo += (*node.parents, *children[node])
    return found


def _uses_that_count(
    graph: Graph, outputs: Sequence[Node], live: set[Node], cut: set[tuple[Node, Node]]
) -> tuple[dict[int, list[Use]], dict[int, str]]:
    """Returns each parameter's uses, and why any has to fall back.

    What a parameter does inside the map of its own effective kernel does not count.
    """
    mapped = collections.defaultdict(list)
    for use in (use for use in graph.uses if use.map and use.node in live):
        for part in use.layout.parts:
            mapped[part.leaf].append(use)
    edges = {
        leaf: {(use.node, use.node.parents[use.operand]) for use in own}
        for leaf, own in mapped.items()
    }
    direct = ancestors(outputs, cut.union(*edges.values()))
    inside = {i: ancestors(x for _, x in own) - direct for i, own in edges.items()}

    def counts(leaf: int, node: Node) -> bool:
        return node in live and node not in inside.get(leaf, ())

    uses = collections.defaultdict(list)
    for use in (use for use in graph.uses if counts(use.piece.source, use.node)):
        uses[use.piece.source].append(use)
    reasons = {x.leaf: x.reason for x in graph.strays[::-1] if counts(x.leaf, x.node)}
    for leaf, own in mapped.items():
        if len({use.map and use.map.recipe.key for use in own + uses[leaf]}) > 1:
            reasons[leaf] = "is masked or rescaled differently in different uses"
    return uses, reasons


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


def _fold_biases(graph: Graph, layers: list[Layer], live: set[Node]) -> list[Layer]:
    """Gives layers their biases, where that leaves nothing else of those parameters."""
    readers = collections.Counter(parent for node in live for parent in node.parents)
    offers = {i: _biases(graph, layer, readers) for i, layer in enumerate(layers)}
    offers = {i: biases for i, biases in offers.items() if biases}
    added = {x.leaf: set(x.uses) for x in layers if x.kind == "scale_and_shift"}
    while True:
        places, additions = collections.defaultdict(list), collections.defaultdict(set)
        for biases in offers.values():
            for part in biases[0].layout.parts:
                places[part.leaf].append(part)
            for use in (use for bias in biases for use in bias.additions):
                additions[use.piece.source].add(use)
        whole = {
            leaf
            for leaf, parts in places.items()
            if additions[leaf] == added.get(leaf) and layout.tile(parts)
        }
        if len(whole) == len(places):
            break
        offers = {
            i: biases
            for i, biases in offers.items()
            if all(part.leaf in whole for part in biases[0].layout.parts)
        }
    return [
        dataclasses.replace(layer, bias=offers[i][0].layout) if i in offers else layer
        for i, layer in enumerate(layers)
        if layer.leaf not in whole
    ]


def _biases(graph: Graph, layer: Layer, readers: Mapping[Node, int]) -> list[Bias]:
    """Returns the additions of one bias to a layer's uses, if they can be folded in.

    A use without it, such as the rows of a derivative, has an input of 0 for it.
    """
    biases = [use.bias for use in layer.uses if use.bias]
    if len({bias.layout for bias in biases}) != 1 or layer.kernel is None:
        return []
    # An output that is also read without its bias has another gradient.
    private = all(readers[node] == 1 for bias in biases for node in bias.path)
    upright = not any(
        use.transposed and (use.bias or layer.kind != "dense") for use in layer.uses
    )
    # A real bias cannot share a factor with complex inputs, or with a complex kernel.
    types = {
        bool(x.imag) or x.leaf in graph.complex_leaves
        for x in (layer.kernel, biases[0].layout)
    }
    types |= {jaxprs.is_complex(use.eqn.outvars[0]) for use in layer.uses}
    types |= {True for bias in biases if bias.scale.imag}
    return biases if private and upright and len(types) == 1 else []
