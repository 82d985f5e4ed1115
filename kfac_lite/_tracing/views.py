"""Follows an array through the operations that only rearrange it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from kfac_lite._tracing import digits, jaxprs
from kfac_lite._tracing.digits import Axis
from kfac_lite._tracing.jaxprs import Site, shape_of


@dataclasses.dataclass(frozen=True)
class Piece:
    """A box within a value whose entries are a strided selection from one source.

    Attributes:
        source: The index of the parameter.
        offset: Where the box's first entry lies in the flattened source.
        axes: How each axis of the box moves through the source.
        corner: Where the box starts in the value. A concatenation has several.
        scans: The axes that enclosing scans have taken off, outermost first.
        scale: A constant that the entries were multiplied by.
        shifted: Whether a constant was added, as in ``1 + scale``.
    """

    source: int
    offset: int
    axes: tuple[Axis, ...]
    corner: tuple[int, ...]
    scans: tuple[tuple[Site, Axis], ...] = ()
    scale: complex = 1.0
    shifted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(digits.size, self.axes))

    @property
    def flat(self) -> Axis:
        return digits.merge(*self.axes)

    def pick(self, order: Sequence[int]) -> "Piece":
        """Reorders the axes, dropping those left out."""
        return dataclasses.replace(
            self,
            axes=tuple(self.axes[i] for i in order),
            corner=tuple(self.corner[i] for i in order),
        )


View = tuple[Piece, ...]

# Each piece is measured by itself, so many would be slow to compile.
_MOST_COPIES = 64


class _Inexpressible(Exception):
    """The result is a rearrangement, but not one that strides can describe."""


def whole(source: int, shape: Sequence[int]) -> Piece:
    return Piece(source, 0, digits.contiguous(shape), (0,) * len(shape))


def scaled(view: View, scale: complex, shifted: bool = False) -> View:
    return tuple(
        dataclasses.replace(p, scale=p.scale * scale, shifted=p.shifted or shifted)
        for p in view
    )


def complex_pair(pieces: Sequence[Piece]) -> tuple[Piece, Piece] | None:
    """Returns the real and the imaginary part, if these pieces are ``re + 1j * im``."""
    if len(pieces) != 2:
        return None
    for real, imag in (pieces, pieces[::-1]):
        aligned = (real.shape, real.corner) == (imag.shape, imag.corner)
        distinct = (real.source, real.offset) != (imag.source, imag.offset)
        if aligned and distinct and imag.scale == 1j * real.scale:
            return real, imag
    return None


def broadcast(
    view: View,
    before: Sequence[int],
    after: Sequence[int],
    dimensions: Sequence[int] | None = None,
) -> View:
    """Broadcasts as `broadcast_in_dim` does or, by default, as an elementwise op."""

    def one(piece: Piece) -> Piece:
        axes, corner = [digits.merge([(n, 0)]) for n in after], [0] * len(after)
        for old, new in enumerate(
            range(len(before)) if dimensions is None else dimensions
        ):
            if before[old] == after[new]:
                axes[new], corner[new] = piece.axes[old], piece.corner[old]
        return dataclasses.replace(piece, axes=tuple(axes), corner=tuple(corner))

    return tuple(map(one, view))


def window(view: View, start: Sequence[int], shape: Sequence[int]) -> View | None:
    """Returns a box of the view, or None if strides cannot express it."""
    try:
        return _slice(view, start, shape, [1] * len(shape))
    except _Inexpressible:
        return None


def scanned(view: View, site: Site, length: int) -> View | None:
    """Returns what the body of a scan sees of a view that it runs along."""
    if any(piece.shape[0] != length for piece in view):
        return None
    return tuple(
        dataclasses.replace(
            p.pick(range(1, len(p.axes))), scans=(*p.scans, (site, p.axes[0]))
        )
        for p in view
    )


def rearrange(eqn: JaxprEqn, inputs: Sequence[View | None]) -> list[View] | None:
    """Returns a view for each output if `eqn` only rearranges views, or else None."""
    views = [view for view in inputs if view]
    rule = _RULES.get(jaxprs.kind(eqn))
    if rule is None or len(views) < len(inputs):
        return None
    if not all(math.prod(shape_of(var)) for var in eqn.outvars):
        return None
    try:
        return rule(eqn, *views)
    except _Inexpressible:
        return None


def _slice(
    view: View, start: Sequence[int], shape: Sequence[int], steps: Sequence[int]
) -> View:
    pieces = []
    for piece in view:
        offset, axes, corner = piece.offset, [], []
        for axis, at, first, count, step in zip(
            piece.axes, piece.corner, start, shape, steps
        ):
            if (first, count, step) == (at, digits.size(axis), 1):
                axes.append(axis)  # Its size may be symbolic.
                corner.append(0)
                continue
            first, count, step = int(first), int(count), int(step)
            low = max(0, -((first - at) // step))
            high = min(count, -((first - at - digits.size(axis)) // step))
            if high <= low:
                break
            part = digits.cut(axis, first + low * step - at, high - low, step)
            if part is None:
                raise _Inexpressible
            offset += part[0]
            axes.append(part[1])
            corner.append(low)
        else:
            pieces.append(
                dataclasses.replace(
                    piece, offset=offset, axes=tuple(axes), corner=tuple(corner)
                )
            )
    return tuple(pieces)


def _reshape(view: View, before: Sequence[int], after: Sequence[int]) -> View:
    def place(shape: Sequence[int], corner: Sequence[int], box: Sequence[int]) -> Piece:
        return _slice((whole(0, shape),), corner, box, [1] * len(box))[0]

    def one(piece: Piece) -> Piece:
        corner, box = (0,) * len(after), after
        if piece.shape != tuple(before):
            # A part survives if the entries that it covers still form a box.
            old = place(before, piece.corner, piece.shape)
            last = old.offset + sum((n - 1) * stride for n, stride in old.flat)
            corner = tuple(map(int, np.unravel_index(old.offset, after)))
            box = [
                int(i) - j + 1 for i, j in zip(np.unravel_index(last, after), corner)
            ]
            if min(box, default=1) < 1 or place(after, corner, box).flat != old.flat:
                raise _Inexpressible
        if (axes := digits.regroup(piece.flat, box)) is None:
            raise _Inexpressible
        return dataclasses.replace(piece, axes=axes, corner=corner)

    return tuple(map(one, view))


def _reshape_rule(eqn: JaxprEqn, view: View) -> list[View]:
    before = shape_of(eqn.invars[0])
    if eqn.primitive.name == "reshape" and (order := eqn.params["dimensions"]):
        view, before = (
            tuple(p.pick(order) for p in view),
            tuple(before[i] for i in order),
        )
    return [_reshape(view, before, shape_of(eqn.outvars[0]))]


def _transpose_rule(eqn: JaxprEqn, view: View) -> list[View]:
    return [tuple(piece.pick(eqn.params["permutation"]) for piece in view)]


def _broadcast_rule(eqn: JaxprEqn, view: View) -> list[View]:
    shapes = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    return [broadcast(view, *shapes, eqn.params["broadcast_dimensions"])]


def _slice_rule(eqn: JaxprEqn, view: View) -> list[View]:
    shape = shape_of(eqn.outvars[0])
    steps = eqn.params["strides"] or [1] * len(shape)
    return [_slice(view, eqn.params["start_indices"], shape, steps)]


def _split_rule(eqn: JaxprEqn, view: View) -> list[View]:
    axis, shape = eqn.params["axis"], list(shape_of(eqn.invars[0]))
    start, parts = [0] * len(shape), []
    for var, n in zip(eqn.outvars, eqn.params.get("sizes") or itertools.repeat(1)):
        shape[axis] = int(n)
        part = _slice(view, start, shape, [1] * len(shape))
        parts.append(_reshape(part, shape, shape_of(var)))
        start[axis] += int(n)
    return parts


def _concatenate_rule(eqn: JaxprEqn, *views: View) -> list[View]:
    stack = eqn.primitive.name == "stack"
    axis, start, pieces = eqn.params["axis" if stack else "dimension"], 0, []
    for var, view in zip(eqn.invars, views):
        shape = before = shape_of(var)
        if stack:
            shape = (*before[:axis], 1, *before[axis:])
        for piece in _reshape(view, before, shape):
            corner = list(piece.corner)
            corner[axis] += start
            pieces.append(dataclasses.replace(piece, corner=tuple(corner)))
        start += shape[axis]
    return [tuple(pieces)]


def _tile_rule(eqn: JaxprEqn, view: View) -> list[View]:
    """Along an axis of size 1 this is a broadcast. Elsewhere each copy is a piece."""
    before, repeats = shape_of(eqn.invars[0]), eqn.params["reps"]
    spread = [count if n == 1 else n for n, count in zip(before, repeats)]
    starts = [range(0, n * count, m) for n, m, count in zip(before, spread, repeats)]
    if math.prod(map(len, starts)) > _MOST_COPIES:
        raise _Inexpressible
    return [
        tuple(
            dataclasses.replace(piece, corner=tuple(map(sum, zip(piece.corner, start))))
            for start in itertools.product(*starts)
            for piece in broadcast(view, before, spread)
        )
    ]


def _reverse_rule(eqn: JaxprEqn, view: View) -> list[View]:
    def one(piece: Piece) -> Piece:
        offset, axes, corner = piece.offset, list(piece.axes), list(piece.corner)
        for i in eqn.params["dimensions"]:
            offset += sum((n - 1) * stride for n, stride in axes[i])
            axes[i] = tuple((n, -stride) for n, stride in axes[i])
            corner[i] = shape_of(eqn.invars[0])[i] - corner[i] - piece.shape[i]
        return dataclasses.replace(
            piece, offset=offset, axes=tuple(axes), corner=tuple(corner)
        )

    return [tuple(map(one, view))]


IDENTITIES = frozenset(
    (
        "CheckpointName",
        "CheckpointNameFwd",
        "convert_element_type",
        "copy",
        "device_put",
        "layout_constraint",
        "name",
        "optimization_barrier",
        "pvary",
        "reduce_precision",
        "reshard",
        "sharding_constraint",
    )
)

_RULES: dict[str, Callable[..., list[View]]] = {
    **dict.fromkeys(IDENTITIES, lambda eqn, *views: list(views)),
    "broadcast_in_dim": _broadcast_rule,
    "concatenate": _concatenate_rule,
    "neg": lambda eqn, view: [scaled(view, -1.0)],
    "reshape": _reshape_rule,
    "rev": _reverse_rule,
    "slice": _slice_rule,
    "split": _split_rule,
    "squeeze": _reshape_rule,
    "stack": _concatenate_rule,
    "tile": _tile_rule,
    "transpose": _transpose_rule,
    "unstack": _split_rule,
}
