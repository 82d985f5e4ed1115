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

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from kfac_lite import _custom_likelihood
from kfac_lite._likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN

__all__ = [
    "custom",
    "huber_loss",
    "l2_loss",
    "log_cosh",
    "safe_softmax_cross_entropy",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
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
    """`optax.squared_error`, marked as a Gaussian likelihood of variance 1/2.

    Unlike Optax's it also takes complex numbers, and gives their squared distance.
    """
    given = [x for x in (predictions, targets) if x is not None]
    if any(map(jnp.iscomplexobj, given)):
        real, imag = (squared_error(*map(part, given)) for part in (jnp.real, jnp.imag))
        return real + imag
    loss = optax.squared_error(predictions, targets)
    # Marking the residual keeps the curvature right where the targets are learned.
    residual = predictions if targets is None else jnp.subtract(predictions, targets)
    return loss + 2 * GAUSSIAN.mark(jnp.asarray(residual))


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`optax.l2_loss`, marked as a Gaussian likelihood of variance 1."""
    return 0.5 * squared_error(jnp.asarray(predictions), targets)


def huber_loss(
    predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: ArrayLike = 1.0
) -> Array:
    """`optax.huber_loss`, marked. It has no curvature where it is linear."""
    residual = predictions if targets is None else jnp.subtract(predictions, targets)
    return custom(
        functools.partial(optax.huber_loss, delta=delta),
        residual,
        metric=lambda x: jnp.abs(x) <= delta,
    )


def log_cosh(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`optax.log_cosh`, marked."""
    residual = predictions if targets is None else jnp.subtract(predictions, targets)
    return custom(optax.log_cosh, residual, metric=lambda x: 1 - jnp.tanh(x) ** 2)


def sigmoid_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = 2.0,
) -> Array:
    """`optax.sigmoid_focal_loss`, marked."""
    fn = functools.partial(optax.sigmoid_focal_loss, alpha=alpha, gamma=gamma)
    return custom(fn, *jnp.broadcast_arrays(logits, labels))


def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`optax.safe_softmax_cross_entropy`, marked as a categorical likelihood."""
    loss = optax.safe_softmax_cross_entropy(logits, labels)
    logits, labels = jnp.broadcast_arrays(logits, labels)
    total = jax.lax.stop_gradient(labels.astype(loss.dtype).sum(-1))
    return loss + total * _mark_classes(logits, -1, None)


def custom(
    fn: Callable[..., Any],
    predictions: Any,
    *targets: Any,
    metric: Callable[..., Any] | None = None,
) -> Array:
    """Returns ``fn(predictions, *targets)``, marked, for any likelihood.

    The curvature is the Hessian of `fn` in one prediction, without its negative part.
    For a vector of n entries that takes n products and an eigendecomposition, so for
    many classes prefer `softmax_cross_entropy` or a diagonal `metric`.

    Args:
        fn: Returns one loss for each entry of `predictions`, or one for each vector
            along their last axis. Each may depend only on its own prediction. Reduce
            the result afterwards, in any way.
        predictions: An array, or a tree of them such as ``(mean, log_variance)``.
        *targets: Passed on to `fn` and `metric`. They count as constants.
        metric: Gives the curvature in place of the Hessian, such as the Fisher
            information. It takes the arguments of `fn`, and returns a diagonal shaped
            like `predictions`, or a matrix for each loss. The rows of that matrix are
            in the order of the tree's leaves.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kfac_lite import estimate_curvature
        >>> def poisson(log_rate, counts):
        ...     return jnp.exp(log_rate) - counts * log_rate
        >>> def loss_fn(w, x):
        ...     return custom(poisson, x @ w, jnp.ones(2)).sum()
        >>> w = jnp.log(jnp.array([4.0]))
        >>> estimate_curvature(loss_fn, w, jnp.ones((2, 1)), "exact").trace().round()
        Array(8., dtype=float32)
    """
    loss = fn(predictions, *targets)
    if not isinstance(loss, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"`fn` must return an array of losses; got {type(loss).__name__}."
        )
    mark = _custom_likelihood.mark(fn, predictions, targets, metric, loss.shape)
    return jnp.asarray(loss) + mark.astype(loss.dtype)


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
