"""The rows of a batch's Jacobian, held as each layer's inputs and cotangents.

A *residual* is one entry of the predictions, scaled by a root of the loss's Hessian.
Its gradient in a layer is ``Σ a gᵀ``, over the few places at which its example uses the
layer. One backward pass gives g for one residual of every example at once.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _sharding
from kfac_lite._blocks.base import Block
from kfac_lite._curvature import likelihood
from kfac_lite._gauss_newton import independence, owners, repeats
from kfac_lite._gauss_newton.independence import Independence, Sources
from kfac_lite._tracing import interpreter
from kfac_lite._tracing.interpreter import Watch
from kfac_lite._tracing.jaxprs import Site, shape_of
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.records import Mark, Use
from kfac_lite.linalg._common import places_by_key

# A mark whose predictions all interact gets a backward pass for each, up to this many.
_MOST_PASSES_ALONE = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Places:
    """Where each residual uses a layer.

    Attributes:
        arrays: Each is ``(residuals, places, ...)``, with zeros to fill it up.
        rows: Maps one place's arrays to a and g, as ``(stack, rows, n)``. None means
            that the only array is the parameter's gradient itself.
    """

    arrays: tuple[Array, ...]
    rows: Any = dataclasses.field(metadata={"static": True})


class _Piece(NamedTuple):
    """Some places in any order, with the number of each one's residual or else -1."""

    block: Block
    rows: Callable[..., Any] | None
    arrays: tuple[Array, ...]
    residuals: np.ndarray


@dataclasses.dataclass(frozen=True)
class Structure:
    """What is known of the Jacobian before any number is.

    Attributes:
        found: For each mark of the predictions, whose rows are whose.
        common: As `independence.common_operands` returns them.
        layers: The blocks in which each residual's gradient can be told apart.
        plain: The other parameters that the residuals depend on.
    """

    model: Model
    found: list[Independence]
    common: dict[tuple[Site, int], Sources]
    layers: dict[Block, Layer]
    plain: list[int]

    @classmethod
    def of(cls, model: Model, blocks: Mapping[Block, Layer], call: Call) -> "Structure":
        examples = max(math.prod(mark.shape[:1]) for mark in model.marks)
        common = independence.common_operands(
            model.jaxpr, len(jax.tree.leaves(call.params)), examples
        )
        found = [
            _best_guess(model, x, blocks, common, call.batch.examples)
            for x in model.marks
        ]
        plain = set().union(*(_mixed_leaves(x, blocks) for x in found))
        for prior in model.priors:
            alone = np.zeros([1] * (len(prior.shape) - 1), int)
            plain |= Independence.of(model.jaxpr, prior, alone, ()).inputs
        while (
            more := {i for x in blocks if plain & {*x.leaves} for i in x.leaves} - plain
        ):
            plain |= more
        layers = {x: layer for x, layer in blocks.items() if x.leaf not in plain}
        owned = {leaf for block in blocks for leaf in block.leaves}
        return cls(model, found, common, layers, sorted(plain & owned))

    @property
    def marks(self) -> tuple[Mark, ...]:
        return (*self.model.marks, *self.model.priors)

    @property
    def residuals(self) -> int:
        return sum(math.prod(mark.shape) for mark in self.marks)

    @functools.cached_property
    def sums(self) -> dict[Watch, Any]:
        """The sums over all examples, which the places leave out."""
        return {
            Watch(k, hold=True): x.aval
            for each in self.found
            for k, x in each.sums.items()
        }

    @functools.cached_property
    def first_sites(self) -> dict[Site, Site]:
        return repeats.first_sites(self.model.jaxpr)

    def places(
        self, inputs: Sequence[Array], roots: Sequence[Array], axes: Sequence[Hashable]
    ) -> dict[Block, list[Places]]:
        """Runs the backward passes. `roots` are as in `likelihood.root_weights`."""
        alike, start = collections.defaultdict(list), 0
        for found, root in zip(self.found, roots):
            for x in _Passes(self, found, inputs, axes).pieces(root):
                numbers = np.where(x.residuals < 0, -1, x.residuals + start)
                alike[x.block, x.rows].append((numbers, *x.arrays))
            start += math.prod(found.mark.shape)
        places = collections.defaultdict(list)
        for (block, rows), pieces in alike.items():
            residuals, *arrays = zip(*pieces)
            table = places_by_key(np.concatenate(residuals), self.residuals)
            taken = tuple(_take(jnp.concatenate(x), table) for x in arrays)
            places[block].append(Places(taken, rows))
        return places

    def moved_by_sums(
        self, inputs: Sequence[Array], roots: Sequence[Array], axes: Sequence[Hashable]
    ) -> Callable[[Array], list[Array]]:
        """Returns how the residuals change with the `sums`, joined in a vector."""
        zeros = [_zeros(x.shape, x.dtype, axes) for x in self.sums.values()]

        def predict(probes: list[Array]) -> list[Array]:
            given = dict(zip(self.sums, probes))
            return [
                interpreter.watch(self.model, inputs, x, given)[0] for x in self.marks
            ]

        predictions, backward = jax.vjp(predict, zeros)
        _, forward = jax.vjp(backward, jax.tree.map(jnp.zeros_like, predictions))

        def push(change: Array) -> list[Array]:
            (tangents,) = forward(
                (_sharding.vary(unflatten(change, zeros), _sharding.checked(axes)),)
            )
            return [
                likelihood.weigh(
                    root, mark.likelihood.root_transpose(likelihood.widen(z), x)
                )
                for mark, root, z, x in zip(self.marks, roots, predictions, tangents)
            ]

        return push


@dataclasses.dataclass
class _Passes:
    """One mark's backward passes, each of which takes one residual of every example."""

    _structure: Structure
    _found: Independence
    _inputs: Sequence[Array]
    _axes: Sequence[Hashable]

    def __post_init__(self) -> None:
        layers, found = self._structure.layers.items(), self._found
        self._uses = {use: x for x, layer in layers if x.kernel for use in layer.uses}
        examples = np.broadcast_to(found.examples[..., None], found.mark.shape)
        # The number of each example's residual in each pass.
        self._residuals = places_by_key(examples.ravel())

    def pieces(self, root: Array) -> Iterator[_Piece]:
        found = self._found
        uses = [x for x in self._uses if x.site in found.results]
        probes = {
            x: _zeros(y.shape, y.dtype, self._axes)
            for x, y in self._structure.sums.items()
        }
        probes |= {Watch(x.site): self._probe(x.site, x.eqn) for x in uses}
        probes |= {
            _entry(*at, eqn): self._probe(at[0], eqn, at[1])
            for at, eqn in found.entries.items()
        }

        def predict(each: list[Array]) -> Any:
            z, operands = self._watch(self._inputs, dict(zip(probes, each)))
            return z, [*operands.values()]

        z, pull, operands = jax.vjp(predict, [*probes.values()], has_aux=True)
        wide = likelihood.widen(z)

        def one(number: Array) -> list[Array]:
            chosen = jnp.zeros_like(wide) + (passes == number)
            cotangent = likelihood.weigh(root, found.mark.likelihood.root(wide, chosen))
            return pull(cotangent.astype(z.dtype))[0]

        passes, filled = np.empty(z.shape, np.int32), self._residuals >= 0
        passes.flat[self._residuals[filled]] = np.nonzero(filled)[1]
        cotangents = jax.vmap(one)(jnp.arange(self._residuals.shape[1]))
        operands = dict(zip(probes, _sharding.replicated(operands)))
        g = dict(zip(probes, _sharding.replicated(cotangents)))
        # Repeats of one product share their inputs, so their cotangents can be added.
        alike = collections.defaultdict(list)
        for use in uses:
            own = _row_owners(use, found)
            assert own is not None
            site = self._structure.first_sites.get(use.site, use.site)
            bias = use.bias and use.bias.scale
            key = site, self._uses[use], use.operand, use.piece, bias, own.tobytes()
            alike[key].append((use, own))
        for (use, own), *others in alike.values():
            at = Watch(use.site)
            total = sum((g[Watch(x.site)] for x, _ in others), g[at])
            residuals = np.where(own < 0, -1, self._residuals[own].T)
            yield self._cut(use, operands[at], total, residuals)
        yield from self._common_pieces(g)

    def _common_pieces(self, g: Mapping[Watch, Array]) -> Iterator[_Piece]:
        """Takes each residual's cotangent on through what all examples share."""
        found, layers = self._found, self._structure.layers
        sources = [self._structure.common[at] for at in found.entries]
        uses = [x for x in self._uses if any(x.site in each.sites for each in sources)]
        whole = [
            x
            for x in layers
            if not x.kernel and any(x.leaf in each.inputs for each in sources)
        ]
        if not (uses or whole):
            return
        probes = {Watch(x.site): self._probe(x.site, x.eqn) for x in uses}
        blanks = {
            Watch(site): self._probe(site, eqn)
            for (site, _), eqn in found.entries.items()
        }

        def values(each: list[Array], leaves: dict[int, Array]) -> Any:
            inputs = [leaves.get(i, x) for i, x in enumerate(self._inputs)]
            _, operands = self._watch(inputs, blanks | dict(zip(probes, each)))
            found_values = [operands[Watch(site)][i] for site, i in found.entries]
            return _sharding.replicated((found_values, [operands[x] for x in probes]))

        leaves = {x.leaf: self._inputs[x.leaf] for x in whole}
        _, pull, operands = jax.vjp(values, [*probes.values()], leaves, has_aux=True)
        each = [
            self._by_example(*at, eqn, g[_entry(*at, eqn)])
            for at, eqn in found.entries.items()
        ]
        cotangents, gradients = _sharding.replicated(jax.vmap(pull)(each))
        residuals = self._residuals.T.reshape(-1, 1)
        by_site = dict(zip(probes, zip(operands, cotangents)))
        for use in uses:
            yield self._cut(use, *by_site[Watch(use.site)], residuals)
        for block in whole:
            gradient = gradients[block.leaf].astype(block.dtype)
            yield _Piece(block, None, (gradient,), residuals.ravel())

    def _by_example(self, site: Site, operand: int, eqn: Any, g: Array) -> Array:
        """Sums a broadcast operand's cotangent, for each pass and then each example."""
        own, shape = self._found.results[site], shape_of(eqn.invars[operand])
        assert own is not None
        axes = eqn.params.get("broadcast_dimensions", range(len(shape)))
        kept = [i for i, n in zip(axes, shape) if n > 1]
        rows = [i for i, n in enumerate(own.shape) if n > 1]
        g = g.sum(
            [i + 1 for i in range(own.ndim) if i not in (*kept, *rows)], keepdims=True
        )
        g = jnp.moveaxis(g, [i + 1 for i in rows], range(len(rows))).reshape(
            own.size, len(g), *shape
        )
        g = _take(g, places_by_key(own.ravel(), len(self._residuals))).sum(1)
        return jax.lax.collapse(g.swapaxes(0, 1), 0, 2)

    def _cut(self, use: Use, operands: Any, g: Array, residuals: np.ndarray) -> _Piece:
        """Makes a place of each row in each pass, or of each image of a convolution."""
        block: Any = self._uses[use]
        other, turns = operands[1 - use.operand], self._found.turns.get(use.site, {})
        cut, rows = functools.partial(block.rows, use), one_row
        if use.kind == "conv":
            cut, rows = _by_image(block, use)
        elif use.partner:
            partner = _sharding.replicated(
                use.partner.take(self._inputs[use.partner.leaf])
            )
            own = [n if site in use.scans else 1 for site, n in turns.items()]
            partner = partner.reshape(*own, -1, *partner.shape[1:])
            other = (
                other,
                jnp.broadcast_to(partner, (*turns.values(), *partner.shape[-3:])),
            )
        for _ in turns:
            cut = jax.vmap(cut)
        stack = [i for i, site in enumerate(turns, 1) if site in use.scans]
        again = [i for i in range(1, len(turns) + 1) if i not in stack]

        def arranged(x: Array) -> Array:
            """Maps the axes ``(passes, *turns, groups, rows)`` to (places, stack)."""
            order = [0, *again, len(turns) + 2, *stack, len(turns) + 1]
            x = x.transpose(*order, *range(len(order), x.ndim))
            places = math.prod(x.shape[: len(again) + 2])
            return x.reshape(places, -1, *x.shape[len(order) :])

        arrays = tuple(map(arranged, jax.vmap(cut, (None, 0))(other, g)))
        repeated = np.tile(residuals, len(arrays[0]) // residuals.size)
        return _Piece(block, rows, arrays, repeated.ravel())

    def _probe(self, site: Site, eqn: Any, operand: int | None = None) -> Array:
        typed = eqn.outvars[0] if operand is None else eqn.invars[operand]
        turns = self._found.turns.get(site, {}).values()
        return _zeros((*turns, *shape_of(eqn.outvars[0])), typed.aval.dtype, self._axes)

    def _watch(self, inputs: Sequence[Array], probes: Mapping[Watch, Array]) -> Any:
        return interpreter.watch(
            self._structure.model, inputs, self._found.mark, probes
        )


def flatten(arrays: Sequence[Array]) -> Array:
    """Joins arrays into a vector of real numbers."""
    parts = ([x.real, x.imag] if jnp.iscomplexobj(x) else [x] for x in arrays)
    return jnp.concatenate([part.ravel() for each in parts for part in each])


def unflatten(vector: Array, like: Sequence[Any]) -> list[Array]:
    """Undoes `flatten`."""
    found = []
    for x, part in zip(like, jax.lax.split(vector, [*map(real_size, like)])):
        if jnp.iscomplexobj(x):
            part = part[: x.size] + 1j * part[x.size :]
        found.append(part.reshape(x.shape).astype(x.dtype))
    return found


def real_size(x: Any) -> int:
    return x.size * (1 + jnp.iscomplexobj(x))


def one_row(a: Array, g: Array) -> tuple[Array, Array]:
    return a[:, None], g[:, None]


def _by_image(block: Any, use: Use) -> tuple[Any, Any]:
    """Returns what cuts a convolution's call into images, and what makes one's rows."""
    (x_axis, *_), _, (g_axis, *_) = use.eqn.params["dimension_numbers"]

    def cut(x: Array, g: Array) -> tuple[Array, Array]:
        return jnp.moveaxis(x, x_axis, 0)[None], jnp.moveaxis(g, g_axis, 0)[None]

    def rows(x: Array, g: Array) -> Any:
        pair = jnp.expand_dims(x, x_axis + 1), jnp.expand_dims(g, g_axis + 1)
        found = jax.vmap(functools.partial(block.rows, use))(*pair)
        return tuple(jax.lax.collapse(y, 0, 2) for y in found)

    return cut, rows


def _entry(site: Site, operand: int, eqn: Any) -> Watch:
    return Watch(
        site, None if eqn.primitive.name == "broadcast_in_dim" else operand, hold=True
    )


def _zeros(shape: Sequence[int], dtype: Any, axes: Sequence[Hashable]) -> Array:
    return _sharding.vary(jnp.zeros(shape, dtype), _sharding.checked(axes))


def _best_guess(
    model: Model, mark: Mark, blocks: Mapping[Block, Layer], common: Any, examples: int
) -> Independence:
    """Returns the assignment to examples that leaves the fewest parameters mixed."""
    tried: list[tuple[int, Independence]] = []
    for guess in independence.guesses(mark, examples):
        if tried and guess.size == 1 and math.prod(mark.shape) > _MOST_PASSES_ALONE:
            break
        found = Independence.of(model.jaxpr, mark, guess, common)
        mixed = _mixed_leaves(found, blocks)
        tried.append((sum(x.size for x in blocks if x.leaf in mixed), found))
        if not mixed:
            break
    return min(tried, key=lambda x: x[0])[1]


def _mixed_leaves(found: Independence, blocks: Mapping[Block, Layer]) -> set[int]:
    """Returns the leaves in which the gradients of a mark's examples are not apart."""

    def is_mixed(block: Block, layer: Layer) -> bool:
        if block.kernel is None:
            return block.leaf in found.inputs
        return any(
            x.site in found.results and _row_owners(x, found) is None
            for x in layer.uses
        )

    return {leaf for x in blocks.items() if is_mixed(*x) for leaf in x[0].leaves}


def _row_owners(use: Use, found: Independence) -> np.ndarray | None:
    """Returns the example of each of a use's rows, or of a convolution's images."""
    own, rows = found.results[use.site], use.outputs
    if own is None or use.ragged:
        return None
    axes = list(rows.others)
    if use.kind == "conv":
        axes = [use.eqn.params["dimension_numbers"].out_spec[0]]
    sizes = [shape_of(use.eqn.outvars[0])[i] for i in axes]
    own = owners.moved(own, {axis: i for i, axis in enumerate(axes)}, len(axes))
    if own is None or sizes != [rows.shape[i] for i in axes]:
        return None
    return np.broadcast_to(own, sizes).ravel()


def _take(x: Array, table: np.ndarray) -> Array:
    """Returns the entries of `x` that a table lists, and zeros for its -1."""
    if np.array_equal(table.ravel(), np.arange(len(x))):
        return x.reshape(*table.shape, *x.shape[1:])
    taken = x.at[table].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    # Without the barrier, each entry of J would gather its own rows again.
    return jax.lax.optimization_barrier(taken)
