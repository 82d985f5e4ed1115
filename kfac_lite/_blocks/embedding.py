"""Embeddings: dense layers on one-hot rows, so that A is diagonal."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Factor, Factors
from kfac_lite._blocks.dense import Dense, RowFunction
from kfac_lite._tracing.jaxprs import shape_of
from kfac_lite._tracing.records import Use


class Embedding(Dense):
    """A row's input is its word's number, and its factors need no one-hot rows."""

    kind = "embedding"
    entrywise = True

    @property
    def sides(self) -> tuple[Factor, ...]:
        a, g = super().sides
        return a._replace(diagonal=True), g

    def sum_rows(self, function: RowFunction, use: Use, other: Any, g: Array) -> Any:
        if use.kind == "dense":  # The table also serves as a head.
            return super().sum_rows(function, use, other, g)
        # The same lookup in a table of word numbers gets every spelling right.
        params, table = use.eqn.params, shape_of(use.eqn.invars[0])
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        is_word = [
            i in numbers.start_index_map and size == 1 for i, size in enumerate(sizes)
        ]
        words = [n if word else 1 for n, word in zip(table, is_word)]
        groups = [
            n if i in numbers.operand_batching_dims else 1 for i, n in enumerate(table)
        ]
        numbering = jnp.arange(math.prod(words)).reshape(words)
        found = jax.lax.gather(
            jnp.broadcast_to(numbering, jnp.broadcast_shapes(words, groups)),
            other,
            numbers,
            [1] * len(table),
            mode=params["mode"],
            fill_value=-1,
        )
        rows = dataclasses.replace(use.outputs, shape=found.shape)
        return function(rows(found)[..., 0], use.outputs(g), None)

    def augmented(self, use: Use, a: Array) -> Array:
        one_hot = a if use.kind == "dense" else jax.nn.one_hot(a, self.inputs)
        return super().augmented(use, one_hot)

    def _input_moment(
        self, use: Use, a: Array, precision: jax.lax.PrecisionLike
    ) -> Factors:
        if use.kind == "dense":
            return super()._input_moment(use, a, precision)
        return {"A": self._sum_by_word(use, a, jnp.ones(a.shape, self.dtype))}

    def _pair_squares(
        self,
        use: Use,
        a: Array,
        squares: Callable[[Array, str], Array],
        g_squares: Array,
        precision: jax.lax.PrecisionLike,
    ) -> Array:
        if use.kind == "dense":
            return super()._pair_squares(use, a, squares, g_squares, precision)
        return self._sum_by_word(use, a, g_squares)

    def _sum_by_word(self, use: Use, words: Array, values: Array) -> Array:
        total = jax.vmap(lambda v, i: jax.ops.segment_sum(v, i, self.dims[0]))
        return total(values, words) * abs(use.piece.scale) ** 2
