"""The marked terms of a loss: their weights, and the estimators' cotangents."""

import itertools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding
from kfac_lite._tracing import interpreter
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.records import Mark
from kfac_lite.linalg._common import choose

ESTIMATORS = ("auto", "sampled", "per_class", "exact", "empirical")
MAX_EXACT_PASSES = 8192


def resolve(estimator: str, model: Model) -> str:
    """Returns the estimator to use on this model, if the one asked for can work."""
    choose("estimator", estimator, ESTIMATORS)
    if estimator == "auto":
        return "sampled" if model.marks else "empirical"
    if estimator != "empirical":
        model.require_marks(f'`estimator="{estimator}"`', ', or use "empirical"')
    count = passes(estimator, model) if estimator == "exact" else 1
    if not jax.export.is_symbolic_dim(count) and count > MAX_EXACT_PASSES:
        raise ValueError(
            f'`estimator="exact"` takes a backward pass for each of the {count:,} '
            f"logits in this batch, and the limit is {MAX_EXACT_PASSES:,}. Use a "
            'smaller batch, or "per_class" or "sampled".'
        )
    return estimator


def passes(estimator: str, model: Model) -> int:
    """Counts the backward passes."""
    if estimator in ("sampled", "empirical"):
        return 1
    return sum(math.prod(_enumerated(estimator, mark)) for mark in model.marks)


def share(loss: Array, axes: Sequence[Hashable]) -> Array:
    """Returns the derivative of the loss of all devices with respect to this one's."""
    averaged = _sharding.checked(axes) - _sharding.varying(loss)
    devices = math.prod(jax.lax.axis_size(x) for x in axes if x not in averaged)
    return jnp.full_like(loss, 1 / devices)


def blank_probes(marks: Sequence[Mark], axes: Sequence[Hashable]) -> list[Array]:
    zeros = [jnp.zeros(mark.shape[:-1], mark.dtype) for mark in marks]
    return _sharding.vary(zeros, _sharding.checked(axes))


def root_weights(
    model: Model,
    marks: Sequence[Mark],
    inputs: Sequence[Array],
    axes: Sequence[Hashable],
) -> list[Array]:
    """Returns the square root of each prediction's weight in the loss."""

    def loss_of(probes: list[Array], perturbed: dict[int, Array]) -> Array:
        values = [perturbed.get(i, x) for i, x in enumerate(inputs)]
        return interpreter.run(model, values, {}, dict(zip(marks, probes)))[0]

    # JAX 0.10 cannot differentiate past a mutable array that only constants enter.
    perturbed = {}
    if model.has_references:
        perturbed = {
            i: x
            for i, x in enumerate(inputs)
            if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        }
    loss, pull = jax.vjp(loss_of, blank_probes(marks, axes), perturbed)
    weights, _ = pull(share(loss, axes))
    return [jnp.sqrt(jnp.maximum(widen(w), 0))[..., None] for w in weights]


def widen(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def weigh(root_weight: Array, x: Array) -> Array:
    """Multiplies, ignoring whatever a masked prediction holds."""
    return jnp.where(root_weight == 0, 0, root_weight * x)


def cotangents(
    estimator: str,
    marks: Sequence[Mark],
    predictions: list[Array],
    roots: list[Array],
    key: Array,
    number: Array | int,
) -> list[Array]:
    """Returns what pass `number` sends back from the predictions.

    Summed over passes, their outer products are, or estimate, the loss's Hessian.
    """
    key, found = jax.random.fold_in(key, number), []
    shapes = [_enumerated(estimator, mark) for mark in marks]
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    for i, (mark, z, shape, start) in enumerate(
        zip(marks, predictions, shapes, starts)
    ):
        own_key, wide = jax.random.fold_in(key, i), widen(z)
        if estimator == "sampled":
            x = mark.likelihood.sample(wide, own_key)
        else:
            chosen = jnp.arange(math.prod(shape)).reshape(shape) == number - start
            signs = jax.random.rademacher(own_key, (*z.shape[:-1], 1), wide.dtype)
            x = mark.likelihood.root(wide, chosen * signs)
        found.append(weigh(roots[i], x).astype(z.dtype))
    return found


def _enumerated(estimator: str, mark: Mark) -> tuple[int, ...]:
    """Returns the trailing axes of the predictions that get a pass for each entry."""
    if estimator == "exact":
        return mark.shape
    return (mark.outputs, 1) if mark.likelihood.elementwise else mark.shape[-1:]
