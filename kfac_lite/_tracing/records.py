"""What a walk over a jaxpr writes down."""

import dataclasses
import math
from collections.abc import Collection, Iterable

from jax import Array
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from kfac_lite._likelihoods import Likelihood
from kfac_lite._tracing.jaxprs import Site
from kfac_lite._tracing.layout import Layout
from kfac_lite._tracing.maps import Map, Recipe
from kfac_lite._tracing.views import Piece, View


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A value in the model.

    Attributes:
        parents: The values that a gradient flows back to.
        data: Whether it depends on the batch, or on an array closed over.
        view: The parameters that it only rearranges, if that is all it does.
        constant: Its every entry, where that is known.
        products: The layer outputs that a bias added here would be added to.
        altered: The matrices that it is an entrywise function or a selection of.
        recipe: How to compute it again, unless it depends on a scan's carry.
        mapped: If it could be an effective kernel, its map, and the view that it would
            be if that map were the identity.
        mutable: Whether it is a `jax.Ref`, whose parents grow with each write.
    """

    parents: list["Node"] = dataclasses.field(default_factory=list)
    data: bool = False
    view: View | None = None
    constant: complex | None = None
    products: tuple["Product", ...] = ()
    altered: frozenset[int] = frozenset()
    recipe: Recipe | None = None
    mapped: tuple[Map, View] | None = None
    mutable: bool = False


@dataclasses.dataclass(frozen=True)
class Rows:
    """Reads a box of an array as ``(stack, rows, features)``.

    Rows run over the `outer` axes, and then over the rest in their order.
    """

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    stack: tuple[int, ...]
    features: tuple[int, ...]
    outer: tuple[int, ...] = ()

    @property
    def others(self) -> tuple[int, ...]:
        named = self.stack + self.features + self.outer
        return self.outer + tuple(i for i in range(len(self.shape)) if i not in named)

    @property
    def count(self) -> int:
        return math.prod(self.shape[i] for i in self.others)

    def __call__(self, x: Array) -> Array:
        x = x[tuple(slice(i, i + n) for i, n in zip(self.corner, self.shape))]
        parts = (self.stack, self.others, self.features)
        shape = [math.prod(self.shape[i] for i in part) for part in parts]
        return x.transpose(sum(parts, ())).reshape(shape)


@dataclasses.dataclass(eq=False, repr=False)
class Use:
    """One place where a parameter acts as a layer.

    Attributes:
        kind: The kind of block that this use calls for.
        site: Where the equation is.
        eqn: The equation.
        operand: Which of its operands holds the parameter.
        piece: The part of that operand in question.
        layout: The kernel as ``(stack, inputs, outputs)``; ``(stack, entries)`` for
            an elementwise use. The stack runs over scans, then over `groups`.
        groups: How many of the stack's kernels the equation applies at once.
        inputs: How to read the other operand, for a dense layer.
        outputs: How to read the result.
        node: The result.
        bias: The bias that could be folded in.
        transposed: Whether `layout` is the transpose of the layer's kernel.
        partner: The other half, if the kernel is one half of a product of two.
        follows_partner: Whether the input passes through that half first.
        term: Which of the layer's Kronecker products its rows belong to.
        members: How many of the `groups` read each input, as an ensemble's members do.
        map: What the parameter passes through first, if the operand is not a view.
    """

    kind: str
    site: Site
    eqn: JaxprEqn
    operand: int
    piece: Piece
    layout: Layout
    groups: int
    inputs: Rows | None
    outputs: Rows
    node: Node
    bias: "Bias | None" = None
    transposed: bool = False
    partner: Layout | None = None
    follows_partner: bool = False
    term: int = 0
    members: int = 1
    map: Map | None = None

    @property
    def ragged(self) -> bool:
        """Whether each row goes to one kernel of the stack, as to an expert."""
        return self.eqn.primitive.name == "ragged_dot_general"

    @property
    def scans(self) -> tuple[Site, ...]:
        """The scans that give this use another slice of a stack at each turn."""
        return tuple(site for site, _ in self.piece.scans)


@dataclasses.dataclass(frozen=True)
class Product:
    """A layer's output, rearranged, and the values that it has passed through."""

    uses: tuple[Use, ...]
    piece: Piece
    path: tuple[Node, ...]


@dataclasses.dataclass(frozen=True)
class Bias:
    """A parameter added to a layer's output: one more input, fixed at `scale`."""

    additions: tuple[Use, ...]
    layout: Layout
    scale: complex
    path: tuple[Node, ...]


@dataclasses.dataclass(frozen=True)
class Stray:
    """A use of a parameter that is no layer. It counts if `node` affects the loss."""

    leaf: int
    node: Node
    reason: str


@dataclasses.dataclass(eq=False, repr=False)
class Mark:
    """One call of a function from `kfac_lite.losses`.

    Attributes:
        shape: That of its predictions, with enclosing scans first and classes last.
        outputs: For an entrywise likelihood, how many predictions an example has along
            their last axis. That is 1 where the last axis is the examples' own.
    """

    site: Site
    likelihood: Likelihood
    class_axis: int
    shape: tuple[int, ...]
    dtype: DTypeLike
    predictions: Node
    node: Node
    outputs: int = 1


def ancestors(
    roots: Iterable[Node], cut: Collection[tuple[Node, Node]] = ()
) -> set[Node]:
    """Returns the values that a gradient reaches from `roots` without `cut` edges."""
    seen = set(roots)
    todo = list(seen)
    while todo:
        node = todo.pop()
        for parent in node.parents:
            if parent not in seen and (node, parent) not in cut:
                seen.add(parent)
                todo.append(parent)
    return seen
