"""K-FAC's metric, ``A ⊗ G``, in which a network's dense layers may be damped.

A layer's inputs are strongly correlated, and so are its cotangents. Damped by the
identity, a step keeps to the few directions that they favour, and is slow to fit the
rest. The metric only whitens both, so the Jacobian keeps its form.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._gauss_newton import jacobian
from kfac_lite._gauss_newton.gram import Part
from kfac_lite._gauss_newton.rows import Rows, size
from kfac_lite.linalg._common import (
    add_diagonal,
    end_to_end,
    join,
    matmul,
    nonzero,
    pad,
)

# A layer is left as it is unless the system is this many times as wide as its factors.
# Otherwise the metric would cost about as much as the solve itself.
_WIDTH_RATIO = 8
# The metric pays where a residual runs the layers several times, as a derivative does.
# A plain regression gains nothing by it, and extrapolates worse.
_FEWEST_PLACES = 2


class Request(NamedTuple):
    """Which leaves may be whitened, and how much.

    Attributes:
        identity: The share of a factor that is the identity. The rest is measured on
            this batch, and scaled to a mean eigenvalue of 1.
    """

    leaves: Collection[int] = ()
    identity: Any = 1


class Whitening(NamedTuple):
    """A matrix P, with ``P Pᵀ = (A ⊗ G)⁻¹`` in some layers and the identity elsewhere.

    Attributes:
        places: Where the entries of those layers' matrices are in a vector.
        roots: For all the As and all the Gs, R with ``RᵀR`` for the factor's inverse.
        inverses: The inverse of each ``Rᵀ``.
        trace: About the largest trace that P could give to those layers' ``JᵀJ``.
    """

    places: Array | None = None
    roots: Sequence[Array] = ()
    inverses: Sequence[Array] = ()
    trace: Any = 0

    def gradient(self, x: Array) -> Array:
        """Returns ``Pᵀ x``."""
        return self._multiply(self.roots, x)

    def step(self, x: Array) -> Array:
        """Returns ``P x``."""
        return self._multiply([root.mT for root in self.roots], x)

    def undo_step(self, x: Array) -> Array:
        """Returns ``P⁻¹ x``."""
        return self._multiply(self.inverses, x)

    def _multiply(self, sides: Sequence[Array], x: Array) -> Array:
        if self.places is None:
            return x
        new = kronecker.multiply(sides, _take(x, self.places))
        return x.at[self.places].set(new, mode="drop")


def whiten(
    source: Rows, parts: list[Part], scales: Array, request: Request
) -> tuple[list[Part], Whitening]:
    """Returns the parts of ``J P``, and P.

    A layer is whitened only while all its `scales` are 1. Otherwise P would move an
    entry that is frozen, or distort the curvature of a prior.
    """
    widest = min(source.count, size(source.like)) // _WIDTH_RATIO
    chosen = {i: x for i, x in enumerate(parts) if _suits(x, request, widest)}
    if all(x.places < _FEWEST_PLACES for x in chosen.values()):
        return parts, Whitening()
    blocks, rows = zip(*((x.block, x.rows()) for x in chosen.values()))
    padded = [max(max(x.dims) for x in blocks)] * 2
    places = _places(source, chosen.values(), padded)

    sums = [_moment(a, g) for a, g in rows] + [_moment(g, a) for a, g in rows]
    sizes = np.repeat([x.shape[1] for x in sums], [len(x) for x in sums])
    factors = join([pad(x, padded) for x in sums])
    traces = kronecker.trace(factors)
    free = jnp.tile((_take(scales - 1, places) == 0).all((1, 2)), 2) & (traces > 0)
    identity = jnp.where(free, request.identity, 1)
    factors *= kronecker.each((1 - identity) * sizes / nonzero(traces), factors)
    factors = add_diagonal(factors, identity)
    whole = linalg.inverse_cholesky(factors)
    roots, inverses = (jnp.split(x, 2) for x in (whole, matmul(whole, factors)))

    parts = parts[:]
    for i, both, span in zip(chosen, rows, end_to_end([x.stack for x in blocks])):
        arrays = tuple(_whitened(x, root[span]) for x, root in zip(both, roots))
        sources = [jacobian.Places(arrays, jacobian.one_row)]
        parts[i] = dataclasses.replace(parts[i], sources=sources)
    return parts, Whitening(places, roots, inverses, (traces / identity**2).sum() / 2)


def _suits(part: Part, request: Request, widest: int) -> bool:
    block = part.block
    return (
        block.kind == "dense"
        and all(i in request.leaves for i in block.leaves)
        and not (part.pull or block.is_complex)
        and max(block.dims) <= widest
    )


def _places(source: Rows, parts: Collection[Part], padded: Sequence[int]) -> Array:
    """Numbers the entries of the parts' matrices. Padding is past a vector's end."""
    spans = end_to_end([*map(jacobian.real_size, source.like.values())])
    end = spans[-1].stop
    from_end = {
        i: jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape) + (span.start - end)
        for (i, x), span in zip(source.like.items(), spans)
    }
    each = (jnp.hstack([x.read(from_end) for x in part.block.places]) for part in parts)
    return join([pad(x, padded) for x in each]) + end


def _take(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="fill", fill_value=0)


def _moment(x: Array, other: Array) -> Array:
    """Sums ``|other|² x xᵀ``, so that each place counts as much as its gradient."""
    weighed = x * jnp.square(other).sum(-1, keepdims=True)
    return jnp.einsum("rspi,rspj->sij", weighed, x, precision="highest")


def _whitened(rows: Array, root: Array) -> Array:
    root = root[:, : rows.shape[-1], : rows.shape[-1]]
    return jnp.einsum("rspi,sji->rpsj", rows, root, precision="highest")
