"""Twins of Optax's losses that also tell K-FAC which likelihood they are.

Signatures, values and gradients are Optax's. Reduce the results in any way: each
prediction's weight in the Fisher is the derivative of the final loss with respect to
its term, or zero where that is negative.

Examples:
    >>> import jax.numpy as jnp
    >>> logits, labels = jnp.zeros((1, 2)), jnp.array([0])
    >>> softmax_cross_entropy_with_integer_labels(logits, labels).round(3)
    Array([0.693...], dtype=float32)
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from kfac_lite._likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN

__all__ = [
    "l2_loss",
    "sigmoid_binary_cross_entropy",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
]

_Axes = int | tuple[int, ...]


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: _Axes | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`optax.softmax_cross_entropy`, marked as a categorical likelihood."""
    loss = optax.softmax_cross_entropy(logits, labels, axis, where)
    logits, labels = jnp.broadcast_arrays(logits, labels)
    where = _align(where, logits, axis)
    # The Hessian grows with the labels' total, which need not be 1.
    total = jax.lax.stop_gradient(labels.astype(loss.dtype).sum(axis, where=where))
    return loss + total * _mark_classes(logits, axis, where)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: _Axes = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`optax.softmax_cross_entropy_with_integer_labels`, marked as categorical."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis, where)
    logits = jnp.asarray(logits)
    return loss + _mark_classes(logits, axis, _align(where, logits, axis))


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`optax.sigmoid_binary_cross_entropy`, marked as a Bernoulli likelihood."""
    loss = optax.sigmoid_binary_cross_entropy(logits, labels)
    return loss + BERNOULLI.mark(jnp.asarray(logits))


def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`optax.squared_error`, marked as a Gaussian likelihood of variance 1/2."""
    loss = optax.squared_error(predictions, targets)
    # Marking the residual keeps the curvature right where the targets are learned.
    residual = predictions if targets is None else jnp.subtract(predictions, targets)
    return loss + 2 * GAUSSIAN.mark(jnp.asarray(residual))


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`optax.l2_loss`, marked as a Gaussian likelihood of variance 1."""
    return 0.5 * squared_error(jnp.asarray(predictions), targets)


def _align(where: ArrayLike | None, logits: Array, axis: _Axes | None) -> Array | None:
    """Gives a mask over predictions the axes of the classes, as Optax does."""
    if where is None:
        return None
    where = jnp.asarray(where)
    if where.ndim == logits.ndim or axis is None:
        return where
    return jnp.expand_dims(where, axis)


def _mark_classes(logits: Array, axis: _Axes | None, where: Array | None) -> Array:
    if where is not None:
        logits = jnp.where(where, logits, -jnp.inf)
    if axis is None:
        axis = tuple(range(logits.ndim))
    axes = axis if isinstance(axis, tuple) else (axis,)
    logits = jnp.moveaxis(logits, axes, range(-len(axes), 0))
    return CATEGORICAL.mark(jax.lax.collapse(logits, logits.ndim - len(axes)))
