"""Convolutions: dense layers on patches (Grosse and Martens, 2016)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import accumulators
from kfac_lite._blocks import dense
from kfac_lite._blocks.dense import Dense, RowFunction
from kfac_lite._tracing import convolution
from kfac_lite._tracing.jaxprs import shape_of
from kfac_lite._tracing.records import Use


class Conv(Dense):
    """One block a group. A patch is ordered as ``(*window, channel)``."""

    kind = "conv"

    def sum_rows(self, function: RowFunction, use: Use, other: Array, g: Array) -> Any:
        rows_of, lines, entries = self._by_lines(use, other, g)

        def mean_over_lines(chunk: tuple[Array, Array]) -> Any:
            a, g = rows_of(*chunk)
            sums = function(a, g, None)
            return jax.tree.map(lambda x: x / chunk[0].shape[0], sums)

        chunk_size = max(dense.ENTRIES_AT_ONCE // entries, 1)
        means = accumulators.mean_over_chunks(mean_over_lines, lines, chunk_size)
        return jax.tree.map(lambda mean: mean * lines[0].shape[0], means)

    def rows(self, use: Use, other: Array, g: Array) -> tuple[Array, Array]:
        rows_of, lines, _ = self._by_lines(use, other, g)
        a, g = rows_of(*lines)
        return self.augmented(use, a), g.astype(self.dtype)

    def _by_lines(
        self, use: Use, x: Array, g: Array
    ) -> tuple[Any, tuple[Array, Array], int]:
        """Returns a function from some lines to their rows, the lines, and their size.

        A line is one position on the first spatial axis of one example. It is given as
        its number and its cotangents.
        """
        params = use.eqn.params
        image_spec, kernel_spec, output_spec = params["dimension_numbers"]
        x = convolution.padded(
            use.eqn, x.transpose(convolution.image_order(image_spec))
        )
        g = g.transpose(convolution.image_order(output_spec))
        window = [shape_of(use.eqn.invars[1])[i] for i in kernel_spec[2:]]
        # For each spatial axis, where each position's window reads.
        reads = [
            stride * np.arange(positions)[:, None] + dilation * np.arange(size)
            for positions, size, stride, dilation in zip(
                g.shape[1:], window, params["window_strides"], params["rhs_dilation"]
            )
        ]
        if not window:
            x, g, reads = x[:, None], g[:, None], [np.zeros((1, 1), int)]

        def rows_of(lines: Array, g: Array) -> tuple[Array, Array]:
            example, position = jnp.divmod(lines, len(reads[0]))
            a = x.at[example[:, None], jnp.asarray(reads[0])[position]].get(mode="clip")
            for i, read in enumerate(reads[1:]):
                a = jnp.moveaxis(
                    jnp.take(a, read, 2 * i + 2, mode="clip"), 2 * i + 2, i + 1
                )
            a = _by_group(a, use.groups // use.members, len(reads))
            return self.as_own_rows(use, a, _by_group(g, use.groups, 0))

        g = jax.lax.collapse(g, 0, 2)
        entries = math.prod(g.shape[1:-1]) * math.prod(window) * x.shape[-1]
        return rows_of, (jnp.arange(g.shape[0]), g), entries


def _by_group(x: Array, groups: int, window_axes: int) -> Array:
    """Maps ``(*rows, *window, channels)`` to ``(groups, rows, features)``."""
    rows = math.prod(x.shape[: x.ndim - 1 - window_axes])
    x = x.reshape(rows, -1, groups, x.shape[-1] // groups)
    return jnp.moveaxis(x, 2, 0).reshape(groups, rows, -1)
