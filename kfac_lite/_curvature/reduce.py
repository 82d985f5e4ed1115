"""K-FAC-reduce (Eschenhagen et al., 2023): one row an example, for a shared weight.

An example's inputs are averaged over the positions that share the weight, and its
cotangents are summed, before their outer products are taken.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors, second_moment
from kfac_lite._blocks.dense import Dense
from kfac_lite._tracing.records import Use
from kfac_lite.linalg._common import abs_square


def zeros(block: Dense, examples: int) -> list[Factors]:
    """Returns, for each of the block's terms, each example's sums over no rows."""
    sizes = {"a": block.dims[0], "g": block.dims[1], "rows": 1}
    return [
        {
            k: jnp.zeros((block.stack, examples, n), block.dtype)
            for k, n in sizes.items()
        }
        for _ in range(block.terms)
    ]


def measure(block: Dense, use: Use, examples: int, other: Any, g: Array) -> Factors:
    """Returns each example's sums over the rows of one call."""

    def total(a: Array, g: Array, mask: Array | None) -> Factors:
        """Sums the last axis but one, which runs over an example's rows."""
        rows = {"a": block.augmented(use, a), "g": g.astype(block.dtype)}
        rows["rows"] = jnp.ones_like(rows["g"][..., :1])
        return {k: by_example(x).sum(-2) for k, x in rows.items()}

    if use.kind == "conv":
        image_spec, _, output_spec = use.eqn.params["dimension_numbers"]
        axes, sizes = (image_spec[0], output_spec[0]), [g.shape[output_spec[0]]]
    else:
        sizes = [use.outputs.shape[i] for i in use.outputs.others]
    axis = _example_axis(block, use, sizes, examples)

    def by_example(x: Array) -> Array:
        if use.kind == "conv":
            return x
        x = x.reshape(len(x), math.prod(sizes[:axis]), examples, -1, x.shape[-1])
        return x.sum(1)

    if use.kind != "conv":
        return block.sum_rows(total, use, other, g)

    def one_image(x: Array, g: Array) -> Factors:
        return block.sum_rows(total, use, *map(jnp.expand_dims, (x, g), axes))

    sums = jax.vmap(one_image, axes, 1)(other, g)
    return {
        k: x.reshape(len(x), examples, -1, x.shape[-1]).sum(2) for k, x in sums.items()
    }


def factors(block: Dense, terms: Sequence[Factors]) -> list[Factors]:
    """Returns one backward pass's sums, in the form that `Dense.measure` has."""
    found = []
    for a, g in map(_rows, terms):
        sums = {
            factor.name: second_moment(rows, factor, block.dtype, "highest")
            for rows, factor in zip((a, g), block.factors)
        }
        if block.bias and block.factors[0].full:
            sums |= {"A": sums["A"][:, :-1, :-1], kronecker.BIAS: sums["A"][:, -1]}
        found.append(sums | {"rows": jnp.full(block.stack, a.shape[1], block.dtype)})
    return found


def eigenvalues(terms: Sequence[Factors], bases: Mapping[str, Array]) -> Array:
    """Returns the squares of the examples' gradients in these eigenbases, summed."""

    def squares(x: Array, name: str) -> Array:
        x = linalg.kron_multiply([None, bases.get(name)], x.conj(), transpose=True)
        return abs_square(x).astype(x.dtype)

    parts = (
        jnp.einsum(
            "sri,sro->sio", squares(a, "A"), squares(g, "G"), precision="highest"
        )
        for a, g in map(_rows, terms)
    )
    return jnp.asarray(sum(parts))


def _rows(sums: Factors) -> tuple[Array, Array]:
    return sums["a"] / jnp.maximum(sums["rows"].real, 1), sums["g"]


def _example_axis(block: Dense, use: Use, sizes: Sequence[int], examples: int) -> int:
    """Returns which axis of the rows runs over the examples, or starts with them."""
    if examples in sizes and not use.ragged:
        return sizes.index(examples)
    if sizes and sizes[0] % examples == 0 and not use.ragged:
        return 0
    raise ValueError(
        f'`weight_sharing="reduce"` cannot tell which of the {examples} examples each '
        f"row of '{block.name}' belongs to: its rows have shape {tuple(sizes)}. Use "
        '"expand", or give the batch\'s largest array its examples as its first axis.'
    )
