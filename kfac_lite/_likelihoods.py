"""The likelihoods that a loss can be marked with, and the mark itself.

A mark is a named `jax.jit` that maps each prediction to zero. Added to the
per-example loss it changes nothing, but it shows in the jaxpr where the predictions
are, and the cotangent that reaches it is each prediction's weight in the final loss.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """A distribution over labels, with its natural parameters on the last axis.

    Attributes:
        name: The name of its mark.
        root: Maps predictions and a vector ``u`` to ``B u``, where ``B Bᵀ`` is the
            Hessian of the loss in the predictions.
        root_transpose: The same with ``Bᵀ``.
        sample: Maps predictions and a key to the gradient under a drawn label.
        elementwise: Whether the last axis is one that `mark` added, of size 1.
    """

    name: str
    root: Callable[[Array, Array], Array]
    root_transpose: Callable[[Array, Array], Array]
    sample: Callable[[Array, Array], Array]
    elementwise: bool

    def mark(self, predictions: Array) -> Array:
        """Returns a zero for each prediction."""
        classes = predictions[..., None] if self.elementwise else predictions
        return _named_zeros(self.name)(classes)


@functools.cache  # Or each eager call of a loss would compile its mark again.
def _named_zeros(name: str) -> Callable[[Array], Array]:
    # Under vmap, this sum is how the tracer finds the axis of the classes again.
    def zeros(z: Array) -> Array:
        nothing = jax.lax.slice_in_dim(jax.lax.stop_gradient(z), 0, 0, axis=-1)
        return jax.lax.reduce_sum(nothing, (z.ndim - 1,))

    zeros.__name__ = name
    return jax.jit(zeros)


def _probabilities(z: Array) -> Array:
    """Softmax, but zero for a prediction whose every class is masked."""
    return jax.nn.softmax(z, where=~jnp.isneginf(z))


def _categorical_root(z: Array, u: Array) -> Array:
    p = _probabilities(z)
    u = jnp.sqrt(p) * u
    return u - p * u.sum(-1, keepdims=True)


def _categorical_root_transpose(z: Array, v: Array) -> Array:
    p = _probabilities(z)
    return jnp.sqrt(p) * (v - (p * v).sum(-1, keepdims=True))


def _categorical_sample(z: Array, key: Array) -> Array:
    # One uniform number a prediction, where the Gumbel trick needs one a class.
    p = _probabilities(z)
    total = jnp.cumsum(p, -1)
    point = jax.random.uniform(key, (*z.shape[:-1], 1), z.dtype) * total[..., -1:]
    label = jnp.argmax((total > point) & (p > 0), -1, keepdims=True)
    return p - ((jnp.arange(z.shape[-1]) == label) & (p > 0))


def _bernoulli_root(z: Array, u: Array) -> Array:
    return jnp.sqrt(jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)) * u


def _bernoulli_sample(z: Array, key: Array) -> Array:
    p = jax.nn.sigmoid(z)
    return p - jax.random.bernoulli(key, p)


CATEGORICAL = Likelihood(
    "kfac_lite_categorical",
    _categorical_root,
    _categorical_root_transpose,
    _categorical_sample,
    elementwise=False,
)
BERNOULLI = Likelihood(
    "kfac_lite_bernoulli",
    _bernoulli_root,
    _bernoulli_root,
    _bernoulli_sample,
    elementwise=True,
)
GAUSSIAN = Likelihood(
    "kfac_lite_gaussian",
    lambda z, u: u,
    lambda z, u: u,
    lambda z, key: jax.random.normal(key, z.shape, z.dtype),
    elementwise=True,
)
BY_NAME = {each.name: each for each in (CATEGORICAL, BERNOULLI, GAUSSIAN)}
