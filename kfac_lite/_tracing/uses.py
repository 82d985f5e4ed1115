"""Recognises a layer in the one primitive that applies its parameter."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn

from kfac_lite._tracing import digits, layout, views
from kfac_lite._tracing.digits import Axis
from kfac_lite._tracing.jaxprs import Site, shape_of
from kfac_lite._tracing.records import Bias, Node, Product, Rows, Use
from kfac_lite._tracing.views import Piece


class NotALayer(Exception):
    """Its text says why, to follow "the parameter"."""


@dataclasses.dataclass(frozen=True)
class Call:
    """An equation, one of whose operands is a view of parameters.

    Attributes:
        shapes: Those of the parameters, and then of the low-rank kernels.
        attention: Whether the result is known to go into attention.
    """

    site: Site
    eqn: JaxprEqn
    inputs: Sequence[Node]
    operand: int
    result: Node
    shapes: Sequence[tuple[int, ...]]
    attention: bool

    def use(
        self,
        kind: str,
        piece: Piece,
        axes: Sequence[Axis],
        outputs: Rows,
        inputs: Rows | None = None,
    ) -> Use:
        """Records a use whose `axes` are its groups, then those of one kernel."""
        stack = digits.merge(*(axis for _, axis in piece.scans), axes[0])
        size = math.prod(self.shapes[piece.source])
        found = layout.make(piece.source, size, piece.offset, stack, *axes[1:])
        if found is None:
            raise NotALayer("is repeated or scattered before it is used")
        if piece.shifted and kind != "scale_and_shift":
            raise NotALayer("has a constant added before it is used")
        return Use(
            kind,
            self.site,
            self.eqn,
            self.operand,
            piece,
            found,
            digits.size(axes[0]),
            inputs,
            outputs,
            self.result,
        )

    def members(self, piece: Piece, outputs: Axis, kernel_axes: int) -> int:
        """Returns how many separate layers a kernel's `outputs` run over.

        An ensemble or a mixture of experts puts its members on the first axis of a
        weight that has one axis more than a kernel needs. Attention's projections may
        look the same, and are told apart by where their result goes.
        """
        shape = self.shapes[piece.source][len(piece.scans) :]
        if self.attention or len(shape) <= kernel_axes:
            return 1
        count, size = shape[0], digits.size(outputs)
        split = size % count == 0 and digits.regroup(outputs, (count, size // count))
        return count if split and split[0] == digits.contiguous(shape)[0] else 1


def _join(piece: Piece, axes: Sequence[int]) -> Axis:
    return digits.merge(*(piece.axes[i] for i in axes))


def _is_broadcast(axis: Axis) -> bool:
    return any(stride == 0 for _, stride in axis)


def _dense(call: Call, piece: Piece) -> Use:
    own, other = call.operand, 1 - call.operand
    contracted, batched = call.eqn.params["dimension_numbers"]
    free = [
        [i for i in range(len(shape_of(var))) if i not in (*inner, *batch)]
        for var, inner, batch in zip(call.eqn.invars, contracted, batched)
    ]
    rival = call.inputs[other].view
    # A parameter broadcast over the batch, such as a learned query, is the input.
    if rival and not _is_broadcast(_join(rival[0], free[other])):
        raise NotALayer("is multiplied by a parameter rather than by an input")
    batch = range(len(batched[own]))
    stack = [i for i in batch if not _is_broadcast(piece.axes[batched[own][i]])]
    first = len(batch) + (len(free[0]) if own else 0)
    features = range(first, first + len(free[own]))
    members = 1
    if len(features) > 1:
        members = call.members(piece, piece.axes[free[own][0]], len(stack) + 2)
    # A first output axis that runs over members belongs to the stack.
    own_axes = int(members == piece.shape[free[own][0]] > 1) if features else 0

    def rows(var: object, places: dict[int, int], *named: Sequence[int]) -> Rows:
        corner, shape = [0] * len(shape_of(var)), list(shape_of(var))
        for axis, mine in places.items():
            corner[axis], shape[axis] = piece.corner[mine], piece.shape[mine]
        return Rows(tuple(corner), tuple(shape), *map(tuple, named))

    inputs = rows(
        call.eqn.invars[other],
        dict(
            zip(
                (*batched[other], *contracted[other]), (*batched[own], *contracted[own])
            )
        ),
        [batched[other][i] for i in stack],
        contracted[other],
        [batched[other][i] for i in batch if i not in stack],
    )
    outputs = rows(
        call.eqn.outvars[0],
        dict(zip((*batch, *features), (*batched[own], *free[own]))),
        [*stack, *features[:own_axes]],
        features[own_axes:],
    )
    groups = [batched[own][i] for i in stack] + free[own][:own_axes]
    roles = groups, contracted[own], free[own][own_axes:]
    use = call.use("dense", piece, [_join(piece, r) for r in roles], outputs, inputs)
    use.members = members if own_axes else 1
    return use


def _ragged(call: Call, piece: Piece) -> Use:
    """A mixture of experts: `jax.lax.ragged_dot`, with a kernel for each group."""
    numbers = call.eqn.params["ragged_dot_dimension_numbers"]
    (inner, own_inner), batched = numbers.dot_dimension_numbers
    x, kernels, y = map(shape_of, (*call.eqn.invars[:2], call.eqn.outvars[0]))
    usual = call.operand == 1 and len(numbers.rhs_group_dimensions) == len(inner) == 1
    if not usual or (len(x), len(kernels)) != (2, 3) or any(batched):
        raise NotALayer("enters a ragged product, but not as a stack of experts")
    if any(
        piece.shape[i] != kernels[i]
        for i in (*numbers.rhs_group_dimensions, *own_inner)
    ):
        raise NotALayer("is only a part of a ragged product's experts")
    (free,) = {0, 1, 2} - {*numbers.rhs_group_dimensions, *own_inner}
    roles = numbers.rhs_group_dimensions, own_inner, (free,)
    inputs = Rows((0, 0), x, (), tuple(inner))
    outputs = Rows((0, piece.corner[free]), (y[0], piece.shape[free]), (), (1,))
    return call.use("dense", piece, [_join(piece, r) for r in roles], outputs, inputs)


def _conv(call: Call, piece: Piece) -> Use:
    params = call.eqn.params
    if call.operand == 0 or params["batch_group_count"] != 1:
        raise NotALayer("enters a convolution, but not as an ordinary kernel")
    if piece.shape != shape_of(call.eqn.invars[1]):
        raise NotALayer("is only a part of a convolution's kernel")
    _, (out, channel, *window), (_, features, *_) = params["dimension_numbers"]
    groups, members = params["feature_group_count"], 1
    if groups == 1:
        groups = members = call.members(piece, piece.axes[out], len(piece.axes))
    split = digits.regroup(piece.axes[out], (groups, piece.shape[out] // groups))
    if split is None:
        raise NotALayer("is repeated or scattered before it is used")
    shape = shape_of(call.eqn.outvars[0])
    outputs = Rows((0,) * len(shape), shape, (), (features,))
    axes = (split[0], _join(piece, (*window, channel)), split[1])
    use = call.use("conv", piece, axes, outputs)
    use.members = members
    return use


def _embedding(call: Call, piece: Piece) -> Use:
    numbers, sizes = (
        call.eqn.params["dimension_numbers"],
        call.eqn.params["slice_sizes"],
    )
    table = shape_of(call.eqn.invars[0])
    stack = numbers.operand_batching_dims
    words = [i for i in numbers.start_index_map if sizes[i] == 1]
    width = [i for i in range(len(table)) if i not in (*words, *stack)]
    if piece.shape != table or not words or any(sizes[i] != table[i] for i in width):
        raise NotALayer("is indexed, but not by whole rows")
    shape = shape_of(call.eqn.outvars[0])
    batch = [i for i in range(len(shape)) if i not in numbers.offset_dims]
    stacked = tuple(batch[i] for i in numbers.start_indices_batching_dims)
    outputs = Rows((0,) * len(shape), shape, stacked, tuple(numbers.offset_dims))
    axes = [_join(piece, role) for role in (stack, sorted(words), width)]
    return call.use("embedding", piece, axes, outputs)


def _elementwise(call: Call, piece: Piece) -> Use:
    rival = call.inputs[1 - call.operand].view or ()
    if any(each.source == piece.source for each in rival):
        raise NotALayer("is combined with itself")
    before, after = (
        shape_of(call.eqn.invars[call.operand]),
        shape_of(call.eqn.outvars[0]),
    )
    (piece,) = views.broadcast((piece,), before, after)
    entries = tuple(digit for digit in piece.flat if digit[1])
    outputs = Rows(piece.corner, piece.shape, (), ())
    return call.use("scale_and_shift", piece, ((), entries), outputs)


RECOGNISERS: dict[str, Callable[[Call, Piece], Use]] = {
    "dot_general": _dense,
    "ragged_dot_general": _ragged,
    "conv_general_dilated": _conv,
    "gather": _embedding,
    **dict.fromkeys(("add", "sub", "mul", "div"), _elementwise),
}


def join_parts(found: Sequence[Use]) -> list[Use]:
    """Makes one use of the real and the imaginary part of a complex kernel."""
    pair = views.complex_pair([use.piece for use in found])
    if pair is None or found[0].kind == "scale_and_shift":
        return list(found)
    real, imag = found if found[0].piece is pair[0] else found[::-1]
    real.layout = dataclasses.replace(real.layout, imag=imag.layout)
    return [real]


def as_bias(
    additions: Sequence[Use], sign: float, use: Use, product: Product
) -> Bias | None:
    """Returns what is added as the bias of `use`, if it has one entry for each output.

    `additions` holds one use, or a complex bias's real and imaginary part.
    """
    real, *imag = places = [_bias_layout(x, use, product) for x in additions]
    if real is None or None in places:
        return None
    place = dataclasses.replace(real, imag=imag[0] if imag else None)
    scale = sign * additions[0].piece.scale / product.piece.scale
    return Bias(tuple(additions), place, scale, product.path)


def _bias_layout(addition: Use, use: Use, product: Product) -> layout.Layout | None:
    bias, rows = addition.piece, use.outputs
    if bias.shifted or addition.scans != use.scans:
        return None
    output = views.whole(0, shape_of(use.eqn.outvars[0]))
    want = views.window((output,), rows.corner, rows.shape)
    got = views.window((product.piece,), bias.corner, bias.shape)
    if not got or not want or got[0].offset != want[0].offset:
        return None

    # Undo the rearrangements: say where the bias goes along the layer's own axes.
    pairs = digits.pair(got[0].flat, bias.flat)
    if pairs is None:
        return None
    # Symbolic strides cannot be compared, but each is a multiple of the shorter ones.
    strides = [stride for _, stride, _ in pairs if stride != 0]
    pairs.sort(key=lambda digit: -sum(digit[1] % x == 0 for x in strides))
    if digits.merge((n, stride) for n, stride, _ in pairs) != want[0].flat:
        return None
    axes = digits.regroup(tuple((n, stride) for n, _, stride in pairs), rows.shape)
    if axes is None or any(stride for i in rows.others for _, stride in axes[i]):
        return None
    scans = (axis for _, axis in bias.scans)
    flat = digits.merge(*scans, *(axes[i] for i in rows.stack + rows.features))
    stack, _, outputs = use.layout.shape
    found = layout.make(bias.source, addition.layout.leaf_size, bias.offset, flat)
    if found is None or math.prod(found.shape) != stack * outputs:
        return None
    return dataclasses.replace(found, shape=(stack, 1, outputs))
