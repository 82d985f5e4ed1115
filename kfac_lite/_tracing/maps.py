"""Follows a kernel that is rescaled or masked on its way to its product.

The product's operand is then the *effective kernel*: a function, the *map*, of a
parameter whose entries it follows one for one. The layer's factors are those of the
effective kernel, and the map's derivative carries them back to the parameter.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from kfac_lite._tracing import digits, jaxprs, layout, views
from kfac_lite._tracing.jaxprs import Site
from kfac_lite._tracing.views import Piece, View


@dataclasses.dataclass(eq=False, repr=False)
class Recipe:
    """How to compute one value of the model again, without the rest of the model.

    It is the model's input `index`, or a `constant`, or output `index` of `eqn`, or
    one turn's slice of what the `scan` at that site runs along.
    """

    index: int = 0
    constant: Any = None
    eqn: JaxprEqn | None = None
    scan: Site | None = None
    operands: tuple["Recipe", ...] = ()
    depth: int = 0

    @functools.cached_property
    def key(self) -> int:
        """Is equal where a model that is applied twice computes one value twice."""
        own: Hashable = self.scan is None
        if self.eqn:
            own = jaxprs.kind(self.eqn), str(self.eqn.params)
        elif self.constant is not None:
            known = not isinstance(self.constant, jax.core.Tracer)
            own = jaxprs.digest(self.constant) if known else id(self.constant)
        return hash((own, self.index, *(x.key for x in self.operands)))

    def compute(self, inputs: Sequence[Any], turns: Mapping[Site, Array]) -> Array:
        """`turns` says which turn each scan is at. Any other is at its first."""

        @functools.cache
        def value(recipe: Recipe) -> Any:
            operands = [*map(value, recipe.operands)]
            if recipe.eqn:
                return jaxprs.bind(recipe.eqn, operands)[recipe.index]
            if recipe.scan is not None:
                return jnp.asarray(operands[0])[turns.get(recipe.scan, 0)]
            return inputs[recipe.index] if recipe.constant is None else recipe.constant

        return value(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """An effective kernel, and where its entries lie among the parameters.

    Attributes:
        view: One piece for each parameter that it follows. The two parts of a complex
            kernel have the scales 1 and 1j.
    """

    recipe: Recipe
    view: View

    def __call__(
        self, inputs: Sequence[Any], leaves: Sequence[int]
    ) -> dict[int, Array]:
        """Returns the effective kernel, laid out as these of its parameters are."""
        pieces = [piece for piece in self.view if piece.source in leaves]
        sites, axes = zip(*pieces[0].scans) if pieces[0].scans else ((), ())

        def at(*turns: Array) -> Array:
            if len(turns) == len(sites):
                return self.recipe.compute(inputs, dict(zip(sites, turns)))
            each = jnp.arange(digits.size(axes[len(turns)]))
            return jax.vmap(functools.partial(at, *turns))(each)

        kernel = at()
        parts = [kernel.real, kernel.imag] if len(pieces) == 2 else [kernel]
        found: dict[int, Array] = {}
        for piece, part in zip(pieces, parts):
            i, like = piece.source, inputs[piece.source]
            place = layout.make(i, like.size, piece.offset, _all_axes(piece))
            assert place is not None
            part = part.astype(jnp.promote_types(part.dtype, like.dtype))
            found[i] = place.add(part, found.get(i), like.shape)
        return found


def followed(
    pieces: Sequence[Piece], shape: tuple[int, ...], sizes: Mapping[int, int]
) -> View:
    """Returns those of an entrywise operation's pieces that its result follows.

    Args:
        shape: The result's.
        sizes: The size of each parameter that could be a kernel.
    """
    whole = {
        dataclasses.replace(piece, scale=1.0, shifted=False): piece
        for piece in pieces
        if piece.source in sizes
        and piece.shape == shape
        and layout.make(
            piece.source, sizes[piece.source], piece.offset, _all_axes(piece)
        )
    }
    if pair := views.complex_pair(list(whole.values())):
        view = tuple(
            dataclasses.replace(piece, scale=scale, shifted=False)
            for piece, scale in zip(pair, (1.0, 1j))
        )
    else:
        view = tuple(whole)
    counts = dict.fromkeys(sizes, 0)
    for piece in view:
        counts[piece.source] += digits.size(_all_axes(piece))
    return tuple(x for x in view if counts[x.source] == sizes[x.source])


def _all_axes(piece: Piece) -> digits.Axis:
    return digits.merge(*(axis for _, axis in piece.scans), *piece.axes)
