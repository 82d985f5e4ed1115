"""Turns any loss of its predictions into a Gaussian one of the same curvature.

If the loss's Hessian in one prediction z is ``B Bᵀ``, then a unit Gaussian on ``Bᵀ z``,
with B held fixed, has the same Gauss-Newton matrix. So that is what gets marked.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import linalg
from kfac_lite._likelihoods import GAUSSIAN
from kfac_lite.linalg._common import usual_promotion

# For each function that has been checked, by its jaxpr: whether it mixes predictions.
_MIXES: dict[str, bool] = {}
# A robust loss has next to no curvature far from its target. An optimizer may ask for
# at least this share of the weight that reweighted least squares would give it. All of
# that weight would slow the last steps, which are otherwise Newton's.
SECANT_SHARE = 0.1


def kfac_lite_reweights() -> Array:
    """Returns False. An optimizer asks for reweighting by replacing it with True."""
    return jnp.array(False)


REWEIGHTS = kfac_lite_reweights.__name__


class Vectors:
    """Arranges a tree of predictions as one vector for each entry of the loss."""

    def __init__(self, predictions: Any, shape: tuple[int, ...]) -> None:
        leaves, self._treedef = jax.tree.flatten(predictions)
        self.shape = shape
        self._tails = [_tail(jnp.shape(x), shape, leaves) for x in leaves]
        self.size = sum(tail[0] if tail else 1 for tail in self._tails)

    def join(self, tree: Any) -> Array:
        parts = [
            jnp.broadcast_to(x, self.shape + tail).reshape(
                *self.shape, tail[0] if tail else 1
            )
            for x, tail in zip(jax.tree.leaves(tree), self._tails)
        ]
        return jnp.concatenate(parts, axis=-1)

    def split(self, z: Array) -> Any:
        ends = itertools.accumulate(tail[0] if tail else 1 for tail in self._tails)
        parts = jnp.split(z, list(ends)[:-1], axis=-1)
        leaves = (x.reshape(self.shape + tail) for x, tail in zip(parts, self._tails))
        return jax.tree.unflatten(self._treedef, leaves)


@usual_promotion
def mark(
    fn: Callable[..., Any],
    predictions: Any,
    targets: Sequence[Any],
    metric: Callable[..., Any] | None,
    shape: tuple[int, ...],
) -> Array:
    """Returns a marked zero for each entry of a loss of this `shape`."""
    vectors = Vectors(predictions, shape)
    z = vectors.join(predictions)
    z = z.astype(jnp.promote_types(z.dtype, jnp.float32))
    fixed = jax.lax.stop_gradient(z)

    def each(z: Array) -> Array:
        return fn(vectors.split(z), *targets)

    if metric is None:
        _refuse_mixing(each, fixed)
        curvature = _hessians(each, fixed)
    else:
        curvature = _checked(metric(predictions, *targets), predictions, vectors)
    # An optimizer can ask only within a traced program, so eager calls skip the search.
    asked = jax.jit(kfac_lite_reweights)()
    if vectors.size == 1 and isinstance(asked, jax.core.Tracer):
        curvature = curvature.reshape(z.shape)
        least = SECANT_SHARE * jax.jit(functools.partial(_secants, each))(fixed)
        curvature = jnp.maximum(curvature, jnp.where(asked, least, 0))
    # A masked prediction may hold anything, and has no weight in the loss.
    curvature = jax.lax.stop_gradient(curvature).astype(z.dtype)
    curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
    # Only the derivative matters. A value would pass for a residual, which it is not.
    z -= fixed
    if curvature.shape == z.shape:
        return GAUSSIAN.mark(jnp.sqrt(jnp.maximum(curvature, 0)) * z).sum(-1)
    values, bases = linalg.eigh(curvature)
    rotated = jnp.einsum("...ij,...i->...j", bases, z, precision="highest")
    return GAUSSIAN.mark(jnp.sqrt(values) * rotated).sum(-1)


def _tail(own: tuple[int, ...], shape: tuple[int, ...], leaves: Any) -> tuple[int, ...]:
    """Returns the axis that a leaf has beyond those of the loss, if it has one."""
    shapes = [jnp.shape(x) for x in leaves]
    widest = max(shapes, key=lambda x: (len(x), np.prod(x)))
    if shape in (widest, widest[:-1]):
        # A leaf may be shared between predictions, as a learned variance often is.
        tails = [(), own[-1:]] if own == shape or widest == shape else [own[-1:], ()]
        for tail in tails[: 1 if widest == shape else 2]:
            full = shape + tail
            if len(own) <= len(full) and all(
                m in (1, n) for m, n in zip(own[::-1], full[::-1])
            ):
                return tail
    raise ValueError(
        f"`fn` returned shape {shape} for predictions of shape "
        f"{', '.join(map(str, shapes))}. It must return one loss for each entry, or "
        "one for each vector along the last axis. Reduce its result outside "
        "`losses.custom`."
    )


def _hessians(each: Callable[[Array], Array], z: Array) -> Array:
    """Returns each prediction's Hessian, as a diagonal if that is all there is.

    Predictions are independent, so one product gives a column of every Hessian.
    """
    _, product = jax.linearize(jax.grad(lambda z: each(z).sum()), z)
    if z.shape[-1] == 1:
        return product(jnp.ones_like(z))
    units = jnp.eye(z.shape[-1], dtype=z.dtype)
    return jax.vmap(lambda unit: product(jnp.zeros_like(z) + unit), out_axes=-1)(units)


def _secants(each: Callable[[Array], Array], z: Array) -> Array:
    """Returns each slope, over the distance downhill to where that slope ends.

    The distance is found to within a factor of two, by bisecting its exponent.
    """
    slope = jax.jit(jax.grad(lambda z: each(z).sum()))
    first = slope(z)
    uphill, distance = jnp.sign(first).conj(), jnp.ones_like(z.real)
    for exponent in (32, 16, 8, 4, 2, 1, 0.5):
        goes_on = (slope(z - distance * uphill) * uphill).real > 0
        distance *= jnp.where(goes_on, 2.0**exponent, 2.0**-exponent)
    # A prediction that lies on a kink would have an endless weight, and never move.
    rounding = jnp.maximum(2 * jnp.finfo(z.dtype).eps * jnp.abs(z), 2.0**-63)
    return jnp.where(distance > rounding, jnp.abs(first) / distance, 0)


def _checked(metric: Any, predictions: Any, vectors: Vectors) -> Array:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(predictions)]
    found = [jnp.shape(x) for x in jax.tree.leaves(metric)]
    matrices = (*vectors.shape, vectors.size, vectors.size)
    if len(found) == len(shapes) and all(x in ((), y) for x, y in zip(found, shapes)):
        return vectors.join(metric)
    if found == [matrices]:
        return jnp.asarray(jax.tree.leaves(metric)[0])
    raise ValueError(
        f"`metric` returned shape {', '.join(map(str, found))}. It must return a "
        f"diagonal shaped like the predictions, {', '.join(map(str, shapes))}, or a "
        f"matrix for each prediction, {matrices}."
    )


def _refuse_mixing(each: Callable[[Array], Array], z: Array) -> None:
    """Raises an error if one entry of the loss depends on another's prediction."""
    if z.size <= z.shape[-1]:
        return
    traced = jax.make_jaxpr(each)(z)
    if (key := str(traced.jaxpr)) not in _MIXES:
        _MIXES[key] = _mixes(traced, z)
    if _MIXES[key]:
        raise ValueError(
            f"`fn` returns a loss for each of {z.shape[:-1]} predictions, but they "
            "depend on one another's. If it mixes the last axis, as a softmax does, "
            "sum over that axis inside `fn`. Mix any other axis before `losses.custom`."
        )


def _mixes(traced: Any, z: Array) -> bool:
    """Runs the function on made-up numbers, as the real ones may be tracers."""
    rng = np.random.default_rng(0)

    def made_up(like: Any) -> Any:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0), like.shape)
        if jnp.issubdtype(like.dtype, jnp.floating):
            return rng.uniform(0.2, 0.8, like.shape).astype(like.dtype)
        return np.ones(like.shape, like.dtype)

    # The losses of a few predictions must have no gradient in the others.
    chosen = np.zeros(z.shape[:-1], bool)
    chosen.flat[[0, -1][: min(2, chosen.size - 1)]] = True

    def probe(constants: Any, z: Array) -> Array:
        (losses,) = jax.core.eval_jaxpr(traced.jaxpr, constants, z)
        return jnp.sum(losses, where=chosen)

    with jax.core.eval_context(), jax.debug_nans(False):
        constants = [made_up(jax.typeof(x)) for x in traced.consts]
        try:
            gradient = jax.jit(jax.grad(probe, 1))(constants, made_up(z))
        except (NameError, ValueError, TypeError):
            return False  # It names a mapped axis or a mesh, and runs only inside that.
        return bool((np.abs(np.asarray(gradient)[~chosen]) > 0).any())
