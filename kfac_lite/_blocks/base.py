"""The interface that every kind of block has."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kfac_lite._blocks import kronecker
from kfac_lite._tracing.layout import Layout
from kfac_lite._tracing.records import Use
from kfac_lite.linalg._common import abs_square

# By name, each in the shape that its `Factor` gives.
Factors = dict[str, Array]


class Factor(NamedTuple):
    """One side of a Kronecker product.

    Attributes:
        width: If it is kept as diagonal blocks, their width. The last may end in zeros.
    """

    name: str
    size: int
    diagonal: bool
    width: int | None = None

    @property
    def full(self) -> bool:
        return not self.diagonal and self.width is None

    @property
    def pieces(self) -> int:
        return -(-self.size // (self.width or self.size))

    def shape(self, stack: int) -> tuple[int, ...]:
        if self.width:
            return stack, self.pieces, self.width, self.width
        return (stack, self.size) if self.diagonal else (stack, self.size, self.size)


@dataclasses.dataclass(frozen=True)
class Block:
    """A stack of Kronecker products, and the parameters that they act on.

    A kind states its `sides` and how to measure them: with `measure` at each use
    of a layer, or with `measure_gradient` where no layer was found.

    Attributes:
        name: Unique in a model.
        leaf: The index of the kernel, or of the only parameter.
        shape: That parameter's shape.
        kernel: Where the kernel lies, or None if the block is the whole parameter.
        bias: Where the folded bias lies.
        limit: A wider factor is kept diagonal. None means that there is no limit.
        dtype: That of the factors.
        terms: For a kernel, how many Kronecker products are measured and merged.
        widths: For each factor that is split, the width of its blocks.
    """

    kind: ClassVar[str]
    # Whether a step is better taken entry by entry where its size is prescribed.
    entrywise: ClassVar[bool] = False

    name: str
    leaf: int
    shape: tuple[int, ...]
    kernel: Layout | None
    bias: Layout | None
    limit: int | None
    dtype: DTypeLike
    terms: int = 1
    widths: tuple[int | None, ...] = ()

    @property
    def sides(self) -> tuple[Factor, ...]:
        """The factors before any is split."""
        raise NotImplementedError

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(
            side._replace(diagonal=True) if width == 1 else side._replace(width=width)
            for side, width in itertools.zip_longest(self.sides, self.widths)
        )

    @property
    def share(self) -> float:
        """What a sum of squared cotangents is multiplied by, to give the curvature.

        The square of a complex cotangent counts both directions of the complex plane.
        """
        return 0.5 if self.is_complex else 1.0

    def is_wide(self, size: int) -> bool:
        return self.limit is not None and size > self.limit

    def stored_shapes(self, factors: Sequence[Factor]) -> dict[str, tuple[int, ...]]:
        """Returns the arrays that hold these factors: see `kronecker.BIAS`."""
        shapes = {factor.name: factor.shape(self.stack) for factor in factors}
        if self.bias and self.factors[0].full:
            stack, size, _ = shapes["A"]
            shapes |= {"A": (stack, size - 1, size - 1), kronecker.BIAS: (stack, size)}
        return shapes

    @property
    def leaves(self) -> tuple[int, ...]:
        """The indices of the parameters that it covers, in whole or in part."""
        parts = (part.leaf for place in self.places for part in place.parts)
        return tuple(dict.fromkeys((self.leaf, *parts)))

    @property
    def places(self) -> list[Layout]:
        """Where the kernel lies, or else the whole parameter, and then any bias."""
        size = math.prod(self.shape)
        whole = Layout(self.leaf, size, 0, ((size, 1),), (1, *self.dims))
        return [self.kernel or whole, *filter(None, [self.bias])]

    @property
    def is_complex(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.complexfloating)

    @property
    def stack(self) -> int:
        return self.kernel.shape[0] if self.kernel else 1

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(factor.size for factor in self.factors)

    @property
    def inputs(self) -> int:
        """The fan-in. Where no layer was found, the last axis is taken for outputs."""
        return self.kernel.shape[1] if self.kernel else math.prod(self.shape[:-1])

    @property
    def size(self) -> int:
        return self.stack * math.prod(self.dims)

    def take(
        self,
        leaves: Mapping[int, Array],
        lay_out: Callable[[Array], Array] = jnp.asarray,
    ) -> Array:
        """Returns the block's entries of a gradient, as ``(stack, *dims)``."""
        parts = [lay_out(place.read(leaves)) for place in self.places]
        return jnp.concatenate(parts, axis=1, dtype=self.dtype)

    def split(self, x: Array) -> Iterator[tuple[Layout, Array]]:
        """Yields the kernel's part of the block's matrices, and the bias's."""
        parts = (x[:, : self.inputs], x[:, self.inputs :]) if self.bias else [x]
        return zip(self.places, parts)

    def put(
        self, x: Array, leaves: dict[int, Array], shapes: Mapping[int, Sequence[int]]
    ) -> None:
        """Undoes `take`, writing into `leaves`."""
        for place, part in self.split(x):
            place.write(part, leaves, shapes)

    def zeros(self) -> Factors:
        """Returns the sums over no rows."""
        shapes = self.stored_shapes(self.factors)
        return {name: jnp.zeros(shape, self.dtype) for name, shape in shapes.items()}

    def sums_of(self, use: Use, sums: Factors) -> Factors:
        """Selects the part of the sums that `use` adds to."""
        return sums

    def measure(
        self, use: Use, other: Array, g: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        """Returns one call's sums, from its other operand and its cotangent."""
        raise NotImplementedError

    def measure_gradient(
        self, gradient: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        """Returns the sums for one gradient of the parameter, as `jax.grad` has it."""
        raise NotImplementedError

    def finish(self, sums: Factors) -> tuple[Factors, Array]:
        """Returns the factors, and their weight in an average over batches."""
        return sums, jnp.ones((), self.dtype)


def second_moment(
    rows: Array, factor: Factor, dtype: Any, precision: jax.lax.PrecisionLike
) -> Array:
    """Sums those outer products of ``(stack, rows, n)`` that `factor` keeps.

    The first row of each product is conjugated, so that a complex factor is Hermitian.
    The sums have `dtype`. Products of bfloat16 numbers are exact in float32, so such
    rows are multiplied as they are.
    """
    if factor.diagonal or (rows.dtype, dtype) != (jnp.bfloat16, jnp.float32):
        rows = rows.astype(dtype)
    if factor.diagonal:
        return abs_square(rows).sum(1).astype(dtype)
    spec = "sri,srj->sij"
    if factor.width:
        padding = [(0, 0), (0, 0), (0, -rows.shape[2] % factor.width)]
        rows = jnp.pad(rows, padding).reshape(
            *rows.shape[:2], factor.pieces, factor.width
        )
        spec = "srpi,srpj->spij"
    return jnp.einsum(
        spec, rows.conj(), rows, precision=precision, preferred_element_type=dtype
    )
