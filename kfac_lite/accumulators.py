"""Weighted averages of pytrees: over time, over chunks and over devices."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kfac_lite import parallel
from kfac_lite.tree import _check_alike, _name, _widen, leading_size, slice_leading

__all__ = ["Accumulator", "MovingAverage", "mean_over_chunks"]


class MovingAverage(NamedTuple):
    r"""A weighted exponential moving average, free of bias towards its start.

    After values $x_1, \dots, x_t$ with weights $w_i$ and decay
    $\beta$,

    $$W = \sum_i \beta^{t-i} w_i, \qquad
              \bar x = \frac1W \sum_i \beta^{t-i} w_i x_i.$$

    Attributes:
        value: $\bar x$, a pytree. Zero until something has had weight.
        weight: $W$, a scalar.

    Examples:
        >>> average = MovingAverage.zeros_like(0.0).update(4.0, decay=0.5)
        >>> float(average.value)
        4.0
        >>> float(average.update(1.0, decay=0.5).value)
        2.0
    """

    value: Any
    weight: jax.Array

    @classmethod
    def zeros_like(cls, tree: Any) -> "MovingAverage":
        """Returns an empty average of floating-point arrays or their shapes.

        The average keeps their dtypes. Half precision rounds small changes away, so
        start a slow average from float32.
        """

        def zeros(path: tuple[Any, ...], leaf: Any) -> jax.Array:
            dtype = jnp.result_type(leaf)
            if not jnp.issubdtype(dtype, jnp.inexact):
                raise TypeError(
                    f"Cannot keep an average in {dtype}, the dtype of {_name(path)}. "
                    "Start from a floating-point array."
                )
            return jnp.zeros_like(leaf, dtype)

        value = jax.tree.map_with_path(zeros, tree)
        return cls(value, _zero_weight(value))

    def update(
        self, value: Any, decay: ArrayLike, weight: ArrayLike = 1.0
    ) -> "MovingAverage":
        """Returns the average with ``value`` added, in the same dtypes.

        Args:
            value: A pytree shaped like ``self.value``.
            decay: What multiplies the earlier weights, in [0, 1]. May be traced.
            weight: The weight of ``value``. May be traced. At 0, ``value`` is ignored
                even if it is not finite.
        """
        _check_alike([self.value, value])
        decay = _scalar("decay", decay, self.weight.dtype, at_most=1)
        weight = _scalar("weight", weight, self.weight.dtype)
        total, fraction = _weigh(self.weight, decay, weight)
        return MovingAverage(_blend(self.value, value, fraction), total)


class Accumulator(NamedTuple):
    r"""The mean over chunks of unequal size, on one device or many.

    Given the means $x_i$ of chunks of $n_i$ rows, the mean of all rows is
    $\sum_i n_i x_i / \sum_i n_i$. Devices communicate only in `mean`.

    Attributes:
        total: $\sum_i n_i x_i$, a pytree in at least float32.
        weight: $\sum_i n_i$, a scalar.

    Examples:
        >>> loss = Accumulator.zeros_like(0.0).add(1.0, weight=3).add(5.0, weight=1)
        >>> float(loss.mean())
        2.0
    """

    total: Any
    weight: jax.Array

    @classmethod
    def zeros_like(cls, tree: Any) -> "Accumulator":
        """Returns an empty accumulator of arrays or their shapes."""
        total = jax.tree.map(
            lambda x: jnp.zeros_like(
                x, jnp.promote_types(jnp.result_type(x), "float32")
            ),
            tree,
        )
        return cls(total, _zero_weight(total))

    def add(self, value: Any, weight: ArrayLike = 1.0) -> "Accumulator":
        """Returns the accumulator with one more chunk.

        Args:
            value: The mean over the chunk.
            weight: The chunk's size. May be traced. At 0, ``value`` is ignored even if
                it is not finite.
        """
        _check_alike([self.total, value])
        weight = _scalar("weight", weight, self.weight.dtype)

        def add(total: jax.Array, new: jax.Array) -> jax.Array:
            term = weight * jnp.where(weight == 0, 0, _widen(new))
            return total + term.astype(total.dtype)

        return Accumulator(jax.tree.map(add, self.total, value), self.weight + weight)

    def mean(self, axis_name: Hashable | None = None) -> Any:
        """Returns the mean over all chunks on all devices of ``axis_name``.

        It is zero if nothing has had weight.
        """
        total, weight = parallel.sum(self, axis_name)
        weight = jnp.where(weight == 0, 1, weight)
        return jax.tree.map(lambda x: (x / weight).astype(x.dtype), total)


def mean_over_chunks(
    function: Callable[[Any], Any],
    batch: Any,
    chunk_size: int,
    *,
    axis_name: Hashable | None = None,
) -> Any:
    """Averages a function over a large batch, with the memory of one chunk.

    The bound holds under ``grad`` too, which computes each chunk again. A batch whose
    size is symbolic, as under `jax.export`, is one chunk.

    Args:
        function: Maps some rows of ``batch`` to a pytree of means over those rows.
            For a function of one example, pass ``lambda x: vmap(f)(x).mean(0)``.
        batch: Leaves that share their leading axis.
        chunk_size: The most rows that ``function`` gets. Need not divide the batch.
        axis_name: A mapped axis to average over as well.

    Returns:
        ``function(batch)``, up to rounding, in at least float32.

    Examples:
        >>> float(mean_over_chunks(jnp.mean, jnp.arange(5.0), chunk_size=2))
        2.0
    """
    rows = leading_size(batch)
    if rows == 0:
        raise ValueError("`batch` has no rows, so it has no mean.")
    if chunk_size < 1:
        raise ValueError(f"`chunk_size` must be at least 1, got {chunk_size}.")

    if jax.export.is_symbolic_dim(rows):
        value = function(batch)
        return (
            Accumulator.zeros_like(value).add(value, jnp.asarray(rows)).mean(axis_name)
        )

    def evaluate(start: ArrayLike, size: int) -> Any:
        return jax.checkpoint(lambda i: function(slice_leading(batch, i, size)))(start)

    def add_chunk(so_far: Accumulator, start: jax.Array) -> tuple[Accumulator, None]:
        return so_far.add(evaluate(start, chunk_size), chunk_size), None

    # The odd chunk goes first and gives the loop's carry its types.
    head = rows % chunk_size or chunk_size
    value = evaluate(0, head)
    accumulator = Accumulator.zeros_like(value).add(value, head)
    if head < rows:
        starts = jnp.arange(head, rows, chunk_size)
        accumulator, _ = jax.lax.scan(add_chunk, accumulator, starts)
    return accumulator.mean(axis_name)


def _weigh(total: jax.Array, decay: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    """Returns a moving average's new total weight, and the new value's part of it."""
    total = decay * total + weight
    return total, weight / jnp.where(total == 0, 1, total)


def _blend(average: Any, value: Any, fraction: jax.Array) -> Any:
    """Moves an average towards `value`, which a fraction of 0 ignores altogether."""
    return jax.tree.map(lambda *pair: _blend_leaf(*pair, fraction), average, value)


@jax.jit  # So it is traced and lowered once for each shape, and not for each leaf.
def _blend_leaf(old: jax.Array, new: jax.Array, fraction: jax.Array) -> jax.Array:
    mixed = (1 - fraction) * _widen(old) + fraction * _widen(new)
    return jnp.where(fraction == 0, old, mixed.astype(old.dtype))


def _zero_weight(tree: Any) -> jax.Array:
    """Returns a zero as precise as the tree's widest leaf, and at least float32."""
    wide = any(jnp.finfo(x.dtype).bits > 32 for x in jax.tree.leaves(tree))
    return jnp.zeros((), jnp.float64 if wide else jnp.float32)


def _scalar(name: str, value: Any, dtype: Any, at_most: float = jnp.inf) -> jax.Array:
    """Converts a non-negative scalar. Arrays go unread, to avoid a host sync."""
    if jnp.ndim(value):
        raise ValueError(f"`{name}` must be a scalar, got shape {jnp.shape(value)}.")
    if not isinstance(value, jax.Array) and not 0 <= value <= at_most:
        raise ValueError(f"`{name}` must be in [0, {at_most}], got {value}.")
    return jnp.asarray(value, dtype)
