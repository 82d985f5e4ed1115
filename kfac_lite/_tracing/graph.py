"""Walks a jaxpr once, noting how values depend on each other and what parameters do."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from kfac_lite import _likelihoods
from kfac_lite._tracing import jaxprs, low_rank, maps, mixed, uses, views
from kfac_lite._tracing.jaxprs import Site, is_float, shape_of
from kfac_lite._tracing.maps import Map, Recipe
from kfac_lite._tracing.parameters import is_key
from kfac_lite._tracing.records import Mark, Node, Product, Stray, Use, ancestors
from kfac_lite._tracing.views import View

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "broadcast_in_dim": np.positive,
    "convert_element_type": np.positive,
    "div": np.divide,
    "max": np.maximum,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "pvary": np.positive,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sub": np.subtract,
}
_OPAQUE = {
    **dict.fromkeys(
        jaxprs.CUSTOM_DERIVATIVES, "is used inside a function with a custom derivative"
    ),
    "select_n": "passes through a `where` or a vmapped `cond`",
    "shard_map": "is used inside a `shard_map`",
    "while": "is used inside a `while_loop`",
}
_LINEAR = ("dot_general", "ragged_dot_general", "conv_general_dilated")
# What a kernel may pass through on its way to becoming an effective kernel.
_RESCALINGS = ("add", "sub", "mul", "div", "complex", "select_n", "max", "min", "clamp")
_DEEPEST_RECIPE = 100  # A value that takes more steps than this is no kernel.
_MAX_PRODUCTS = 4  # Bounds the work along a residual stream.


def constant_node(value: Any) -> Node:
    """Returns the node for a literal, or for an array that the loss closes over."""
    node = Node(data=np.ndim(value) > 0, recipe=Recipe(constant=value))
    if not (node.data or is_key(value) or isinstance(value, jax.core.Tracer)):
        node.constant = _number(value)
    return node


def _number(value: Any) -> complex:
    number = complex(value)
    return number if number.imag else number.real


def mark_of(eqn: JaxprEqn) -> tuple[_likelihoods.Likelihood, int] | None:
    """Returns the likelihood and the axis of its classes, if `eqn` is a mark."""
    if jaxprs.kind(eqn) != "jit" or eqn.params["name"] not in _likelihoods.BY_NAME:
        return None
    sums = [e for e in jaxprs.nested(eqn) if e.primitive.name == "reduce_sum"]
    if len(sums) != 1 or len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return None
    return _likelihoods.BY_NAME[eqn.params["name"]], sums[0].params["axes"][0]


@dataclasses.dataclass
class Graph:
    """Everything found in one jaxpr.

    Attributes:
        shapes: The shape of each parameter, and then of each low-rank kernel.
        complex_leaves: The parameters that have a complex type.
        heads: The products whose results an earlier walk saw going into attention.
        low_ranks: The low-rank kernels, by their place in `shapes`.
        penalties: Edges ``(node, parent)`` by which a function of the parameters
            alone joins the loss.
        linear: The result of every matrix product and convolution.
        attention: The result of every product between two sets of activations.
        hidden_mark: Whether a mark lies inside a call that cannot be opened.
        couplings: The sizes of the axes along which entries meet or are looked up.
    """

    shapes: list[tuple[int, ...]]
    complex_leaves: Collection[int]
    heads: Collection[Site] = ()
    low_ranks: dict[int, low_rank.LowRank] = dataclasses.field(default_factory=dict)
    uses: list[Use] = dataclasses.field(default_factory=list)
    strays: list[Stray] = dataclasses.field(default_factory=list)
    marks: list[Mark] = dataclasses.field(default_factory=list)
    penalties: set[tuple[Node, Node]] = dataclasses.field(default_factory=set)
    linear: list[Node] = dataclasses.field(default_factory=list)
    attention: list[Node] = dataclasses.field(default_factory=list)
    hidden_mark: bool = False
    couplings: list[int] = dataclasses.field(default_factory=list)

    def walk(
        self,
        closed: Any,
        inputs: Sequence[Node],
        site: Site = (),
        lengths: tuple[int, ...] = (),
    ) -> list[Node]:
        jaxpr, consts = jaxprs.unpack(closed)
        env = dict(zip(jaxpr.constvars, map(constant_node, consts)))
        env.update(zip(jaxpr.invars, inputs, strict=True))
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

        def read(var: Any) -> Node:
            return constant_node(var.val) if isinstance(var, Literal) else env[var]

        for i, eqn in enumerate(jaxpr.eqns):
            name, at, nodes = jaxprs.kind(eqn), (*site, i), [*map(read, eqn.invars)]
            self.couplings += _couplings(eqn)
            recipes = _recipes(eqn, nodes)
            if mark := mark_of(eqn):
                outputs = [self._mark(eqn, nodes[0], at, lengths, *mark)]
            elif (body := jaxprs.called(eqn)) is not None:
                outputs = self.walk(body, jaxprs.arguments(eqn, nodes), at, lengths)
            elif name in views.IDENTITIES and len(nodes) > 1:
                outputs = [x if x.view else _cast(x) for x in nodes]
            elif name == "scan":
                outputs = self._scan(eqn, nodes, at, lengths)
            elif name == "cond":
                outputs = self._cond(eqn, nodes, at, lengths)
            elif any(map(jaxprs.is_reference, (*eqn.invars, *eqn.outvars))):
                outputs = self._reference(eqn, nodes)
            elif whole := mixed.unsplit(eqn, makers):
                operands = [*map(read, whole.invars)]
                outputs = self._mixed(eqn, nodes, at, recipes, whole, operands)
            else:
                outputs = self._primitive(eqn, nodes, at, recipes)
            for node, recipe in zip(outputs, recipes):
                node.recipe = node.recipe or recipe
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def feeding_attention(self) -> set[Site]:
        """Returns the products with members whose results go straight to attention."""
        stops = {(node, parent) for node in self.linear for parent in node.parents}
        fed = ancestors((x for node in self.attention for x in node.parents), stops)
        return {use.site for use in self.uses if use.members > 1 and use.node in fed}

    def settle(self, node: Node, reason: str) -> Node:
        """Returns a plain value that depends on `node`, which may be a view."""
        result = Node([node], data=node.data)
        self._stray(node, result, reason)
        return result

    def _stray(self, node: Node, result: Node, reason: str) -> None:
        for piece in node.view or ():
            if product := self.low_ranks.get(piece.source):
                reason = "is multiplied by a parameter rather than by an input"
                halves = product.left, product.right
                self.strays += [Stray(half.leaf, result, reason) for half in halves]
            else:
                self.strays.append(Stray(piece.source, result, reason))

    def _is_low_rank(self, node: Node) -> bool:
        return any(piece.source in self.low_ranks for piece in node.view or ())

    def _low_rank(self, eqn: JaxprEqn, nodes: list[Node]) -> View | None:
        """Follows the product of two parameters, and its sum with a kernel."""
        own = [node for node in nodes if self._is_low_rank(node)]
        if not own and (found := low_rank.recognise(eqn, nodes, self.shapes)):
            self.low_ranks[len(self.shapes)] = found[0]
            self.shapes.append((found[0].size,))
            return (found[1],)
        if len(own) != 1 or jaxprs.kind(eqn) not in ("add", "sub"):
            return None
        side = nodes.index(own[0])
        kernel = nodes[1 - side]
        shapes = [shape_of(var) for var in (*eqn.invars, *eqn.outvars)]
        product = views.scaled(own[0].view or (), _sign(eqn, side))
        if kernel.view:
            # Pieces that overlap stand for a sum, and each is a use of its own.
            rest = views.scaled(kernel.view, _sign(eqn, 1 - side))
            return product + rest if len(set(shapes)) == 1 else None
        trained = {x.node for x in self.uses} | {x.node for x in self.strays}
        if shapes[side] != shapes[-1] or trained & ancestors([kernel]):
            return None
        return product

    def _mark(
        self,
        eqn: JaxprEqn,
        node: Node,
        site: Site,
        lengths: tuple[int, ...],
        likelihood: _likelihoods.Likelihood,
        axis: int,
    ) -> Node:
        predictions = self.settle(node, "is itself a prediction")
        result = Node([predictions], data=node.data)
        classes = shape_of(eqn.invars[0])[axis]
        shape = (*lengths, *shape_of(eqn.outvars[0]), classes)
        dtype = eqn.invars[0].aval.dtype  # type: ignore[attr-defined]
        self.couplings.append(classes)
        self.marks.append(
            Mark(site, likelihood, axis, shape, dtype, predictions, result)
        )
        return result

    def _scan(
        self, eqn: JaxprEqn, nodes: list[Node], site: Site, lengths: tuple[int, ...]
    ) -> list[Node]:
        consts, carries = jaxprs.scan_arity(eqn)
        length, data = eqn.params["length"], any(node.data for node in nodes)
        reason = "is carried through a `scan`"
        inner = [_across(node) for node in nodes[:consts]]
        for node in nodes[consts : consts + carries]:
            inner.append(Node([self.settle(node, reason)], data=data))
        for node in nodes[consts + carries :]:
            view = node.view and views.scanned(node.view, site, length)
            inner.append(Node(view=view) if view else self.settle(node, reason))
            inner[-1].altered = node.altered
            inner[-1].recipe = node.recipe and Recipe(
                scan=site, operands=(node.recipe,)
            )
            if node.mapped and (view := views.scanned(node.mapped[1], site, length)):
                inner[-1].mapped = node.mapped[0], view
        body = self.walk(eqn.params["jaxpr"], inner, site, (*lengths, length))
        outputs = [self.settle(node, reason) for node in body]
        for carry, output in zip(inner[consts : consts + carries], outputs):
            carry.parents.append(output)
        return outputs

    def _cond(
        self, eqn: JaxprEqn, nodes: list[Node], site: Site, lengths: tuple[int, ...]
    ) -> list[Node]:
        branches = [
            self.walk(branch, [*map(_across, nodes[1:])], (*site, i), lengths)
            for i, branch in enumerate(eqn.params["branches"])
        ]
        return [
            Node(
                [self.settle(node, "is returned from a `cond`") for node in options],
                data=any(node.data for node in (nodes[0], *options)),
            )
            for options in zip(*branches)
        ]

    def _reference(self, eqn: JaxprEqn, nodes: list[Node]) -> list[Node]:
        """A mutable array comes to depend on all that is ever written to it."""
        self.hidden_mark |= any(map(mark_of, jaxprs.nested(eqn)))
        values = [self.settle(x, "is stored in a mutable array") for x in nodes]
        data = any(node.data for node in nodes)
        for var, node in zip(eqn.invars, nodes):
            if jaxprs.is_reference(var):
                node.parents += values
                node.data = data
        return [
            Node(list(values), data=data, mutable=jaxprs.is_reference(var))
            for var in eqn.outvars
        ]

    def _mixed(
        self,
        eqn: JaxprEqn,
        parts: list[Node],
        site: Site,
        recipes: list[Recipe],
        whole: JaxprEqn,
        nodes: list[Node],
    ) -> list[Node]:
        """`eqn` joins the `parts` of what the operation `whole` makes of `nodes`."""
        found = _follow(whole, nodes, [node.view for node in nodes])
        if view := found[0] if found else _complex(whole, nodes):
            return [Node(view=view)]
        (result,) = self._primitive(eqn, parts, site, recipes)
        mapped = self._mapped(whole, nodes, recipes)
        result.mapped, result.constant = next(iter(mapped), None), _fold(whole, nodes)
        return [result]

    def _primitive(
        self, eqn: JaxprEqn, nodes: list[Node], site: Site, recipes: list[Recipe]
    ) -> list[Node]:
        name, data = jaxprs.kind(eqn), any(node.data for node in nodes)
        self.hidden_mark |= any(map(mark_of, jaxprs.nested(eqn)))
        if name == "stop_gradient" or not any(map(is_float, eqn.outvars)):
            return [Node(data=data, constant=_fold(eqn, nodes)) for _ in eqn.outvars]
        if found := _follow(eqn, nodes, [node.view for node in nodes]):
            return [Node(view=view) for view in found]
        if view := self._low_rank(eqn, nodes) or _complex(eqn, nodes):
            return [Node(view=view)]
        if name != "dot_general" or all(node.view for node in nodes):
            # A product of parameters that meets no input here is an ordinary value.
            nodes = [self.settle(x, "") if self._is_low_rank(x) else x for x in nodes]

        result = Node(list(nodes), data=data, constant=_fold(eqn, nodes))
        size = math.prod(shape_of(eqn.outvars[0]))
        for var, node in zip(eqn.invars, nodes):
            lone_number = not node.data and math.prod(shape_of(var)) == 1
            if data and lone_number and (size == 1 or name in ("add", "sub")):
                self.penalties.add((result, node))
            if math.prod(shape_of(var)) == size and name not in _LINEAR:
                result.altered |= node.altered

        if _is_attention(eqn, nodes):
            self.attention.append(result)
        found_uses = self._recognise(eqn, nodes, site, result)
        if name in _LINEAR:
            self.linear.append(result)
            self._start_product(eqn, nodes, found_uses, result)
        elif len(eqn.outvars) == 1:
            _carry_products(eqn, nodes, found_uses, result)
        outputs = [result]
        if len(eqn.outvars) != 1:
            outputs = [Node([result] * is_float(x), data=data) for x in eqn.outvars]
        for output, mapped in zip(outputs, self._mapped(eqn, nodes, recipes)):
            output.mapped = mapped
        return outputs

    def _mapped(
        self, eqn: JaxprEqn, nodes: list[Node], recipes: list[Recipe]
    ) -> list[tuple[Map, View]]:
        """Follows values that could be effective kernels through `eqn`."""
        name, known = jaxprs.kind(eqn), [node.mapped for node in nodes if node.mapped]
        inputs = [node.mapped and node.mapped[1] for node in nodes]
        if len(known) == 1 and (found := _follow(eqn, nodes, inputs)):
            return [(known[0][0], view) for view in found]
        entrywise = name in _RESCALINGS
        if name in jaxprs.CUSTOM_DERIVATIVES:  # Such as a straight-through estimator.
            entrywise = not any(x.primitive.name in _LINEAR for x in jaxprs.nested(eqn))
        pieces = [x for i in range(len(nodes)) for x in _signed(eqn, nodes, i)]
        if not (entrywise and pieces and recipes):
            return []
        kernels = (x.source for x in pieces if len(self.shapes[x.source]) > 1)
        sizes = {i: math.prod(self.shapes[i]) for i in kernels}
        view = maps.followed(pieces, shape_of(eqn.outvars[0]), sizes)
        return [(Map(recipes[0], view), view)] if view else []

    def _makes_complex(self, through: Map) -> bool:
        """Whether a map's result has two numbers for each one of its parameter's."""
        eqn, (piece, *others) = through.recipe.eqn, through.view
        is_complex = eqn and jaxprs.is_complex(eqn.outvars[through.recipe.index])
        paired = (
            views.complex_pair([piece, *others]) or piece.source in self.complex_leaves
        )
        return bool(is_complex and not paired)

    def _recognise(
        self, eqn: JaxprEqn, nodes: list[Node], site: Site, result: Node
    ) -> list[Use]:
        name, found = jaxprs.kind(eqn), []
        kernel = _effective_kernel(eqn, nodes)
        for operand, node in enumerate(nodes):
            through, view = None, node.view
            if node is kernel and node.mapped:
                through, view = node.mapped
            if not view:
                continue
            if through and self._makes_complex(through):
                self.strays += [
                    Stray(
                        x.source, result, "is real, and is rescaled by complex numbers"
                    )
                    for x in view
                ]
                continue
            if name not in uses.RECOGNISERS:
                default = f"passes through `{name}`, which is not a layer"
                self._stray(node, result, _OPAQUE.get(name, default))
                continue
            call = uses.Call(
                site, eqn, nodes, operand, result, self.shapes, site in self.heads
            )
            try:
                each = [uses.RECOGNISERS[name](call, piece) for piece in view]
                for use in uses.join_parts(each):
                    use.map = through
                    product = self.low_ranks.get(use.piece.source)
                    found += product.uses(use) if product else [use]
            except uses.NotALayer as error:
                self._stray(node, result, str(error))
        for use in found:
            unrepeated = all(stride for _, stride in use.piece.flat)
            if use.kind == "scale_and_shift" and unrepeated:
                result.altered |= {use.piece.source}
            if use.kind == "embedding" and _selects_matrices(use):
                result.altered |= {use.piece.source}
        self.uses += found
        return found

    def _start_product(
        self, eqn: JaxprEqn, nodes: list[Node], found: list[Use], result: Node
    ) -> None:
        if found and (found[0].ragged or found[0].partner):
            return  # A bias would be shared by all the experts, or by both halves.
        if found:
            output = views.whole(0, shape_of(eqn.outvars[0]))
            result.products = (Product(tuple(found), output, (result,)),)
            return
        reason = "is masked, rescaled or selected before it is used as a kernel"
        self.strays += [
            Stray(leaf, result, reason) for node in nodes for leaf in node.altered
        ]


def _across(node: Node) -> Node:
    """Returns `node` as seen inside a loop or branch, where no bias can follow it."""
    if node.view or node.mutable:
        return node
    return dataclasses.replace(node, parents=[node], products=())


def _cast(node: Node) -> Node:
    """Returns the same value after a barrier or a transfer, where a bias may follow."""
    result = _across(node)
    result.products = tuple(
        dataclasses.replace(product, path=(*product.path, result))
        for product in node.products
    )
    return result


def _recipes(eqn: JaxprEqn, nodes: Sequence[Node]) -> list[Recipe]:
    """Returns a recipe for each output, or none if they cannot be computed again."""
    operands = tuple(node.recipe for node in nodes if node.recipe)
    if len(operands) < len(nodes) or any(node.mutable for node in nodes):
        return []
    depth = 1 + max((x.depth for x in operands), default=0)
    outputs = range(len(eqn.outvars) if depth < _DEEPEST_RECIPE else 0)
    return [Recipe(i, eqn=eqn, operands=operands, depth=depth) for i in outputs]


def _signed(eqn: JaxprEqn, nodes: Sequence[Node], operand: int) -> View:
    """Returns what an operand follows, with the factor that `eqn` gives it."""
    node = nodes[operand]
    imaginary = jaxprs.kind(eqn) == "complex" and operand == 1
    view = node.view or (node.mapped[1] if node.mapped else ())
    return views.scaled(view, 1j if imaginary else _sign(eqn, operand))


def _complex(eqn: JaxprEqn, nodes: Sequence[Node]) -> View | None:
    """Follows ``re + 1j * im``, as two pieces that overlap."""
    if jaxprs.kind(eqn) not in ("add", "sub", "complex"):
        return None
    if not all(node.view for node in nodes):
        return None
    return views.complex_pair(_signed(eqn, nodes, 0) + _signed(eqn, nodes, 1))


def _effective_kernel(eqn: JaxprEqn, nodes: Sequence[Node]) -> Node | None:
    """Returns the operand of a product that is a map of a parameter, if one is."""
    if jaxprs.kind(eqn) not in _LINEAR or any(node.view for node in nodes):
        return None
    mapped = [node for node in nodes[:2] if node.mapped]
    mapped = [node for node in mapped if not node.data] or mapped
    return mapped[0] if len(mapped) == 1 else None


def _is_attention(eqn: JaxprEqn, nodes: Sequence[Node]) -> bool:
    """Whether `eqn` multiplies two stacks of activations, as queries are by keys."""
    if jaxprs.kind(eqn) in jaxprs.CUSTOM_DERIVATIVES:  # Such as a fused kernel.
        names = [x.primitive.name for x in jaxprs.nested(eqn)]
        return len(nodes) > 2 and any(x.startswith("dot_") for x in names)
    if jaxprs.kind(eqn) != "dot_general" or any(x.view or x.mapped for x in nodes):
        return False
    contracted, batched = eqn.params["dimension_numbers"]
    free = min(len(shape_of(x)) for x in eqn.invars) - len(contracted[0] + batched[0])
    return free > 0 and len(batched[0]) > 0 and all(node.data for node in nodes)


def _selects_matrices(use: Use) -> bool:
    return sum(use.outputs.shape[i] > 1 for i in use.outputs.features) > 1


def _fold(eqn: JaxprEqn, nodes: Sequence[Node]) -> complex | None:
    values, name = [node.constant for node in nodes], jaxprs.kind(eqn)
    if name not in _FOLDS or None in values:
        return None
    with np.errstate(all="ignore"):
        value = _number(_FOLDS[name](*values))
    return value if is_float(eqn.outvars[0]) or value.real.is_integer() else None


def _follow(
    eqn: JaxprEqn, nodes: Sequence[Node], inputs: Sequence[View | None]
) -> list[View] | None:
    """Applies `eqn` to views, if it rearranges them or combines one with a constant."""
    name = jaxprs.kind(eqn)
    if not any(inputs):
        return None
    if name == "dynamic_slice" and inputs[0]:
        shape, starts = shape_of(eqn.outvars[0]), [node.constant for node in nodes[1:]]
        limits = np.subtract(shape_of(eqn.invars[0]), shape)
        if None in starts:
            return None
        corner = np.clip(np.array(starts, int), 0, limits).tolist()
        view = views.window(inputs[0], corner, shape)
        return [view] if view else None
    if name not in ("add", "sub", "mul", "div"):
        return views.rearrange(eqn, inputs)
    own = 0 if inputs[0] else 1
    view, constant = inputs[own], nodes[1 - own].constant
    if not view or not constant or (name == "div" and own == 1):
        return None
    view = views.broadcast(view, shape_of(eqn.invars[own]), shape_of(eqn.outvars[0]))
    if name in ("mul", "div"):
        return [views.scaled(view, constant if name == "mul" else 1 / constant)]
    return [views.scaled(view, _sign(eqn, own), shifted=True)]


def _sign(eqn: JaxprEqn, operand: int) -> float:
    return -1.0 if jaxprs.kind(eqn) == "sub" and operand == 1 else 1.0


def _carry_products(
    eqn: JaxprEqn, nodes: Sequence[Node], found: Sequence[Use], result: Node
) -> None:
    """Follows layer outputs through `eqn`, and offers them what it adds as a bias."""
    adds, carried = jaxprs.kind(eqn) in ("add", "sub"), []
    for i, node in reversed(list(enumerate(nodes))):
        for product in node.products:
            view: View | None = (product.piece,)
            if not adds:
                inputs = [view if j == i else None for j in range(len(nodes))]
                followed = _follow(eqn, nodes, inputs)
                view = followed[0] if followed else None
            elif shape_of(eqn.invars[i]) == shape_of(eqn.outvars[0]):
                view = views.scaled((product.piece,), _sign(eqn, i))
            else:
                view = None
            if view and len(view) == 1:
                carried.append(Product(product.uses, view[0], product.path))
    pair = views.complex_pair([use.piece for use in found])
    offers = [[use] for use in found]
    if pair and found[0].operand == found[1].operand:
        offers = [sorted(found, key=lambda use: use.piece is pair[1])]
    for additions in offers if adds else ():
        sign = _sign(eqn, additions[0].operand)
        options = (
            (use, uses.as_bias(additions, sign, use, product))
            for product in carried
            for use in product.uses
            if use.bias is None
        )
        for use, bias in options:
            if bias:
                use.bias = bias
                break
    result.products = tuple(
        dataclasses.replace(product, path=(*product.path, result))
        for product in carried[:_MAX_PRODUCTS]
        if any(use.bias is None for use in product.uses)
    )


def _couplings(eqn: JaxprEqn) -> tuple[int, ...]:
    name, params = jaxprs.kind(eqn), eqn.params
    if name == "scan":
        return (params["length"],)
    if name == "ragged_dot_general":
        axes = params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "conv_general_dilated":
        axes = params["dimension_numbers"].lhs_spec[1:]
    elif name == "gather":
        axes = params["dimension_numbers"].start_index_map
    elif name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    elif name.startswith("cum"):
        axes = [params["axis"]]
    else:
        return ()
    return tuple(shape_of(eqn.invars[0])[i] for i in axes)
