"""Follows a kernel written as a product of two parameters, as LoRA's ``W + A @ B`` is.

The product counts as a parameter of its own until it meets an input. That use is then
read as ``(x @ A) @ B``, which is two dense layers.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from kfac_lite._tracing import digits, layout, views
from kfac_lite._tracing.jaxprs import shape_of
from kfac_lite._tracing.layout import Layout
from kfac_lite._tracing.records import Node, Use
from kfac_lite._tracing.uses import NotALayer
from kfac_lite._tracing.views import Piece


@dataclasses.dataclass(frozen=True)
class LowRank:
    """The stack of products ``scale * left @ right``."""

    left: Layout
    right: Layout
    scale: complex

    @property
    def size(self) -> int:
        return self.left.shape[0] * self.left.shape[1] * self.right.shape[2]

    def uses(self, use: Use) -> list[Use]:
        """Turns a use of the product into one of each half."""
        shape = (*self.left.shape[:2], self.right.shape[2])
        whole = layout.make(use.piece.source, self.size, 0, *digits.contiguous(shape))
        assert whole is not None
        halves: Sequence[Layout | None] = self.left, self.right
        if use.layout != whole:
            halves = layout.transposed(self.right), layout.transposed(self.left)
        first, second = halves
        is_kernel = use.kind == "dense" and not use.ragged
        if not (
            is_kernel
            and first
            and second
            and use.layout in (whole, layout.transposed(whole))
        ):
            raise NotALayer("is multiplied by a parameter rather than by an input")
        scale = use.piece.scale * self.scale
        return [
            dataclasses.replace(
                use,
                piece=dataclasses.replace(use.piece, source=own.leaf, scale=scale),
                layout=own,
                partner=other,
                follows_partner=own is second,
            )
            for own, other in ((first, second), (second, first))
        ]


def recognise(
    eqn: JaxprEqn, nodes: Sequence[Node], shapes: Sequence[tuple[int, ...]]
) -> tuple[LowRank, Piece] | None:
    """Returns the product of two parameters, and its result as a view of a new one."""
    if eqn.primitive.name != "dot_general" or any(
        len(x.view or ()) != 1 for x in nodes
    ):
        return None
    pieces = [node.view[0] for node in nodes if node.view]
    contracted, batched = eqn.params["dimension_numbers"]
    scans = [[site for site, _ in piece.scans] for piece in pieces]
    if scans[0] != scans[1] or pieces[0].source == pieces[1].source:
        return None
    halves = []
    for side, (piece, var) in enumerate(zip(pieces, eqn.invars)):
        named = (*contracted[side], *batched[side])
        free = [i for i in range(len(piece.axes)) if i not in named]
        roles = (contracted[side], free) if side else (free, contracted[side])
        stack = [axis for _, axis in piece.scans] + [
            piece.axes[i] for i in batched[side]
        ]
        axes = [digits.merge(*(piece.axes[i] for i in role)) for role in roles]
        size = math.prod(shapes[piece.source])
        half = layout.make(
            piece.source, size, piece.offset, digits.merge(*stack), *axes
        )
        if half is None or piece.shifted or piece.shape != shape_of(var):
            return None
        halves.append(half)

    lengths = [digits.size(axis) for _, axis in pieces[0].scans]
    view: views.View | None = (
        views.whole(len(shapes), (*lengths, *shape_of(eqn.outvars[0]))),
    )
    for site, length in zip(scans[0], lengths):
        view = view and views.scanned(view, site, length)
    assert view
    return LowRank(halves[0], halves[1], pieces[0].scale * pieces[1].scale), view[0]
